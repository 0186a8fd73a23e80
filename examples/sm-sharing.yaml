# Two servers run on one GPU at the same time, through MPS, each with a ceiling on the SMs that it
# uses.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: sm-75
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
              expression: device.attributes["fractions.dra.internal"].index == 1
      config:
      - opaque:
          driver: fractions.dra.internal
          parameters:
            apiVersion: fractions.dra.internal/v1alpha1
            kind: FractionConfig
            computePercent: 75
---
apiVersion: v1
kind: Pod
metadata:
  name: chat-server
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: sm-75
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --info, --hold, 36Gi]
    resources:
      claims:
      - name: gpu
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: sm-25
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: fraction-sm-sharing
          capacity:
            requests:
              memory: 8Gi
          selectors: # Only to make the example's pods meet. Without it, any GPU with room will do.
          - cel:
              expression: device.attributes["fractions.dra.internal"].index == 1
      config:
      - opaque:
          driver: fractions.dra.internal
          parameters:
            apiVersion: fractions.dra.internal/v1alpha1
            kind: FractionConfig
            computePercent: 25
---
apiVersion: v1
kind: Pod
metadata:
  name: embedding-server
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: sm-25
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --info, --hold, 6Gi]
    resources:
      claims:
      - name: gpu
