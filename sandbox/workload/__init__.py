"""The image that pods in the sandbox run: a shell, the usual small tools and `gpu-alloc`."""

from sandbox.workload.image import IMAGE, build_gpu_alloc, build_image

__all__ = ["IMAGE", "build_gpu_alloc", "build_image"]
