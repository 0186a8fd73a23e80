# A share of a GPU's memory. Containers are time-sliced on the GPU, and one's fault does not reach the others.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: fraction-time-slicing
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
        gpu.offersTimeSlicing && gpu.computeMode in ["idle", "time-slicing"] && !has(gpu.resourceName)
        && !has(gpu.reserved))
  config:
  - opaque:
      driver: fractions.dra.internal
      parameters:
        apiVersion: fractions.dra.internal/v1alpha1
        kind: FractionConfig
        computeMode: time-slicing
