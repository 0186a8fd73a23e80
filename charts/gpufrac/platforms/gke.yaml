# Google's installer DaemonSet, which you apply, installs the driver. The GPU Operator puts the toolkit beside it.
driverRoot: /home/kubernetes/bin/nvidia
nvidiaCtk: /home/kubernetes/bin/nvidia/toolkit/nvidia-ctk.real
nvidiaCdiHook: /home/kubernetes/bin/nvidia/toolkit/nvidia-cdi-hook
selector:
  cloud.google.com/gke-gpu: "true"
