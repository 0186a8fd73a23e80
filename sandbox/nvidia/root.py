"""Lays out a driver root as the GPU Operator's looks. Nothing in it names its own path, so it can move."""

import os
import shutil
import stat
import sys
from pathlib import Path

from sandbox.nvidia import wire
from sandbox.nvidia.compiler import compile_c, nvidia_headers
from sandbox.nvidia.spec import DriverSpec

LIBRARY_DIRECTORY = Path("usr/lib/x86_64-linux-gnu")
PROGRAM_DIRECTORY = Path("usr/bin")
SPEC_FILE = Path("etc/nvidia-simulator.json")

LIBRARIES = {"libcuda.so": "cuda.c", "libnvidia-ml.so": "nvml.c"}
DRIVER_PROGRAMS = ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nvidia-smi")
TOOLKIT_PROGRAMS = ("nvidia-cdi-hook", "nvidia-ctk")

# Majors that Linux keeps for local use: NVIDIA's own would open a real GPU on a machine that has one.
GPU_MAJOR = 120
CAPS_MAJOR = 122
COMMON_DEVICES = {
    "nvidia-modeset": (GPU_MAJOR, 254),
    "nvidia-uvm": (121, 0),
    "nvidia-uvm-tools": (121, 1),
    "nvidiactl": (GPU_MAJOR, 255),
}

_NATIVE = Path(__file__).parent / "native"


def install(root: Path, spec: DriverSpec, cache: Path) -> None:
    """Makes `root` the driver root of `spec`, in place of any that was installed there."""
    for directory in (
        LIBRARY_DIRECTORY,
        PROGRAM_DIRECTORY,
        SPEC_FILE.parent,
        wire.SOCKET.parent,
        Path("dev"),
    ):
        (root / directory).mkdir(parents=True, exist_ok=True)
        for level in (directory, *directory.parents):
            (root / level).chmod(0o755)
    _install_libraries(root / LIBRARY_DIRECTORY, spec, cache)
    program = _build(cache, "program", "program.c", [])
    for name in (*DRIVER_PROGRAMS, *TOOLKIT_PROGRAMS):
        _copy_executable(program, root / PROGRAM_DIRECTORY / name)
    for old in (root / "dev").glob("nvidia*"):
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    gpu_devices = {gpu.device_node: (GPU_MAJOR, gpu.minor) for gpu in spec.gpus}
    for name, numbers in (COMMON_DEVICES | gpu_devices).items():
        make_device(root / "dev" / name, *numbers)
    (root / SPEC_FILE).write_text(spec.to_json())


def kernel_command(root: Path) -> list[str]:
    """The process that plays the kernel module. It holds all GPU state, so restarting it is a reboot."""
    return [sys.executable, "-m", "sandbox.nvidia.kernel", str(root)]


def is_ready(root: Path) -> bool:
    """Whether the kernel process of `root` answers."""
    try:
        wire.call(root, "ping", timeout=2)
    except OSError:
        return False
    return True


def _install_libraries(directory: Path, spec: DriverSpec, cache: Path) -> None:
    for library, source in LIBRARIES.items():
        flags = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library}.1", f"-DBRANCH={spec.version}"]
        # It exports only what NVIDIA's header declares, and calls none of that through the loader.
        flags += ["-Werror=missing-prototypes", "-Wl,-Bsymbolic"]
        for old in directory.glob(f"{library}*"):
            old.unlink()
        versioned = f"{library}.{spec.release.version}"
        _copy_executable(_build(cache, library, source, flags), directory / versioned)
        (directory / f"{library}.1").symlink_to(versioned)


def _build(cache: Path, name: str, source: str, flags: list[str]) -> Path:
    headers = nvidia_headers()
    sources = [_NATIVE / source, _NATIVE / "wire.c", _NATIVE / "wire.h", *headers]
    includes = [f"-isystem{header.parent}" for header in headers]
    return compile_c(cache, name, sources, ["-D_GNU_SOURCE", *includes, *flags, "-ldl"])


def _copy_executable(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)  # a running program cannot be written to
    shutil.copyfile(source, target)
    target.chmod(0o755)


def make_device(path: Path, major: int, minor: int, mode: int = 0o666) -> None:
    try:
        os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
    except PermissionError:
        path.touch()  # only a container runtime needs a real node, and that needs root anyway
    path.chmod(mode)
