"""The image that pods in the sandbox run: a shell, the usual small tools and `gpu-alloc`."""

from sandbox.workload.image import GPU_ALLOC_SOURCE, IMAGE, build_gpu_alloc, build_image

__all__ = ["GPU_ALLOC_SOURCE", "IMAGE", "build_gpu_alloc", "build_image"]
