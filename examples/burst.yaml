# This pod is guaranteed 40Gi, and may grow to 60Gi while the memory is free. It takes 55Gi.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: burst-to-60gi
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: fraction-sm-sharing
          capacity:
            requests:
              memory: 40Gi
          selectors: # Only to make the example's pods meet. Without it, any GPU with room will do.
          - cel:
              expression: device.attributes["fractions.dra.internal"].index == 2
      config:
      - opaque:
          driver: fractions.dra.internal
          parameters:
            apiVersion: fractions.dra.internal/v1alpha1
            kind: FractionConfig
            memoryLimit: 60Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: borrower
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: burst-to-60gi
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 55Gi]
    resources:
      claims:
      - name: gpu
