# The driver and the NVIDIA Container Toolkit are the node's own packages.
driverRoot: /
nvidiaCtk: /usr/bin/nvidia-ctk
nvidiaCdiHook: /usr/bin/nvidia-cdi-hook
selector:
  nvidia.com/gpu.present: "true"
