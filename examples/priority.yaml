# Beside notebook and latecomer this pod does not fit. Its priority is higher, so gpufrac evicts latecomer for it.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: urgent
value: 1000
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-56gi
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: fraction-time-slicing
          capacity:
            requests:
              memory: 56Gi
          selectors: # Only to make the example's pods meet. Without it, any GPU with room will do.
          - cel:
              expression: device.attributes["fractions.dra.internal"].index == 0
---
apiVersion: v1
kind: Pod
metadata:
  name: urgent
spec:
  priorityClassName: urgent
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: gpu-56gi
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 50Gi]
    resources:
      claims:
      - name: gpu
