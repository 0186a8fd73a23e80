# Each running container needs a request of its own. An init container may use one before its owner
# starts.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: model-and-reranker
spec:
  spec:
    devices:
      requests:
      - name: model
        exactly:
          deviceClassName: fraction-time-slicing
          capacity:
            requests:
              memory: 12Gi
      - name: reranker
        exactly:
          deviceClassName: fraction-time-slicing
          capacity:
            requests:
              memory: 2Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: pipeline
spec:
  resourceClaims:
  - name: gpu
    resourceClaimTemplateName: model-and-reranker
  initContainers:
  - name: warm-up
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, 10Gi]
    resources:
      claims:
      - {name: gpu, request: model}
  containers:
  - name: model
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 10Gi]
    resources:
      claims:
      - {name: gpu, request: model}
  - name: reranker
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 1Gi]
    resources:
      claims:
      - {name: gpu, request: reranker}
