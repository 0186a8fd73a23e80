"""The machine itself: NVML, cgroups, files, and NVIDIA's driver and toolkit. It knows of no claim."""
