# 40Gi on each of four GPUs, and up to 60Gi while there is room. Its kernels run beside its neighbours'.
apiVersion: v1
kind: Pod
metadata:
  name: inference-server
  annotations:
    nvidia.com/container.app.gpu-memory.request: "40Gi"
    nvidia.com/container.app.gpu-memory.limit: "60Gi"
    nvidia.com/container.app.gpu-compute.mode: "sm-sharing"
    gpu-fraction-num-devices: "4"
spec:
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 36Gi]
