# Beside share-a-gpu.yaml this pod does not fit. It stays Pending, and starts when the trainer leaves.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-32gi
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: fraction-time-slicing
          capacity:
            requests:
              memory: 32Gi
          selectors: # Only to make the example's pods meet. Without it, any GPU with room will do.
          - cel:
              expression: device.attributes["fractions.dra.internal"].index == 0
---
apiVersion: v1
kind: Pod
metadata:
  name: latecomer
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: gpu-32gi
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 30Gi]
    resources:
      claims:
      - name: gpu
