# One container with a different amount on each of two GPUs. Write a request for each GPU, never a
# count.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
      - name: first
        exactly:
          deviceClassName: fraction-time-slicing
          capacity:
            requests:
              memory: 20Gi
      - name: second
        exactly:
          deviceClassName: fraction-time-slicing
          capacity:
            requests:
              memory: 10Gi
      constraints:
      - distinctAttribute: fractions.dra.internal/uuid
---
apiVersion: v1
kind: Pod
metadata:
  name: two-gpus
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: two-gpus
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 8Gi]
    resources:
      claims:
      - name: gpu
