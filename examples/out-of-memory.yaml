# This pod claims 4Gi and tries to take 6Gi. It gets CUDA's out-of-memory error, although the GPU has
# memory to spare, and its neighbours notice nothing.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-4gi
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: fraction-time-slicing
          capacity:
            requests:
              memory: 4Gi
          selectors: # Only to make the example's pods meet. Without it, any GPU with room will do.
          - cel:
              expression: device.attributes["fractions.dra.internal"].index == 0
---
apiVersion: v1
kind: Pod
metadata:
  name: greedy
spec:
  restartPolicy: Never
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: gpu-4gi
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, 3Gi, 3Gi]
    resources:
      claims:
      - name: gpu
