# Beside burst.yaml, this pod gets the 30Gi that it is guaranteed. The borrower is evicted and
# restarted.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: guaranteed-30gi
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: fraction-sm-sharing
          capacity:
            requests:
              memory: 30Gi
          selectors: # Only to make the example's pods meet. Without it, any GPU with room will do.
          - cel:
              expression: device.attributes["fractions.dra.internal"].index == 2
---
apiVersion: v1
kind: Pod
metadata:
  name: neighbour
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: guaranteed-30gi
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 29Gi]
    resources:
      claims:
      - name: gpu
