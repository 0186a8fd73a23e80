"""A simulated NVIDIA driver, so that the product runs unchanged on a machine with no GPU.

`install` writes a driver root of thin C libraries and programs. They all call one Python process, started
with `kernel_command`, which plays the kernel module. docs/simulator.md says what is modelled.
"""

from sandbox.nvidia.root import install, is_ready, kernel_command
from sandbox.nvidia.spec import DriverSpec, parse_gpus

__all__ = ["DriverSpec", "install", "is_ready", "kernel_command", "parse_gpus"]
