# A GPU to itself, with no limit.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-gpu
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: whole-device
---
apiVersion: v1
kind: Pod
metadata:
  name: exclusive
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: whole-gpu
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 40Gi]
    resources:
      claims:
      - name: gpu
