# Fixed slots on every L40S, and two GPUs left to another plugin on the nodes that are still moving over.
apiVersion: fractions.dra.internal/v1alpha1
kind: SharingPolicy
rules:
- match: {productName: NVIDIA L40S}
  modes: [sm-sharing]
  replicas: 4
  resourceName: example.com/l40s-quarter
- match:
    nodeLabels: {example.com/migration: started}
    index: [0, 1]
  exclude: true
