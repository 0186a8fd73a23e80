# The file of NVIDIA's device plugin, as it is: two pods on GPU 0 and eight on GPU 1.
version: v1
sharing:
  timeSlicing:
    resources:
    - {name: nvidia.com/gpu, rename: nvidia.com/gpu-light, devices: ["0"], replicas: 2}
    - {name: nvidia.com/gpu, rename: nvidia.com/gpu-heavy, devices: ["1"], replicas: 8}
