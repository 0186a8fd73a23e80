# A share of a GPU's memory. Tenants run at the same time through MPS, and share its faults.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: fraction-sm-sharing
  labels:
    app.kubernetes.io/name: gpufrac
spec:
  selectors:
  - cel:
      expression: device.driver == "fractions.dra.internal"
  # A GPU offers a mode where it can enforce it and its policy allows it. One with a resourceName is
  # kept for pods that ask for that resource, and a reserved one for its tier's namespaces.
  - cel:
      expression: >-
        cel.bind(gpu, device.attributes["fractions.dra.internal"],
        gpu.offersSmSharing && gpu.computeMode in ["idle", "sm-sharing"] && !has(gpu.resourceName)
        && !has(gpu.reserved))
  config:
  - opaque:
      driver: fractions.dra.internal
      parameters:
        apiVersion: fractions.dra.internal/v1alpha1
        kind: FractionConfig
        computeMode: sm-sharing
