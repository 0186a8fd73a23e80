# The GPU Operator runs the driver in a container, and installs the toolkit.
driverRoot: /run/nvidia/driver
# nvidia-ctk beside it is a script that names the host's path.
nvidiaCtk: /usr/local/nvidia/toolkit/nvidia-ctk.real
nvidiaCdiHook: /usr/local/nvidia/toolkit/nvidia-cdi-hook
# The operator stops the DaemonSets that select on this label before it unloads the driver.
selector:
  nvidia.com/gpu.deploy.client: "true"
