# Written for HAMi. It runs unchanged where the controller has --translate-hami.
apiVersion: v1
kind: Pod
metadata:
  name: hami
spec:
  terminationGracePeriodSeconds: 1
  containers:
  # 3000Mi on each of two GPUs.
  - name: sized
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --hold]
    resources:
      limits:
        nvidia.com/gpu: 2
        nvidia.com/gpumem: 3000
  # A quarter of one GPU's memory, and at most half of its SMs.
  - name: capped
    image: gpufrac.invalid/workload:1
    command: [gpu-alloc, --info, --hold]
    resources:
      limits:
        nvidia.com/gpumem-percentage: 25
        nvidia.com/gpucores: 50
