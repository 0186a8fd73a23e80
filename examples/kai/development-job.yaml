# Half of each of two GPUs, and up to 80% while there is room. It takes turns with its neighbours.
apiVersion: v1
kind: Pod
metadata:
  name: development-job
  annotations:
    gpu-fraction: "0.5"
    gpu-fraction.limit: "0.8"
    nvidia.com/container.app.gpu-compute.mode: "time-slicing"
    gpu-fraction-num-devices: "2"
spec:
  containers:
  - name: app
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold, 16Gi]
