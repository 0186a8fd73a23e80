# One MIG instance, which the hardware keeps apart from its neighbours. The plugin publishes them with --mig.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig-device
  labels:
    app.kubernetes.io/name: gpufrac
spec:
  selectors:
  - cel:
      expression: device.driver == "fractions.dra.internal"
  - cel:
      expression: has(device.attributes["fractions.dra.internal"].profile)
  config:
  - opaque:
      driver: fractions.dra.internal
      parameters:
        apiVersion: fractions.dra.internal/v1alpha1
        kind: FractionConfig
        computeMode: whole
