"""The two device files in /dev/nvidia-caps that, beside its GPU's own, open one MIG instance."""

import re
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.host.driver import DriverRoot


@dataclass(frozen=True)
class Capability:
    major: int
    minor: int

    @property
    def path(self) -> str:
        return f"/dev/nvidia-caps/nvidia-cap{self.minor}"


def capabilities_of(
    root: DriverRoot, gpu_minor: int, gpu_instance: int, compute_instance: int
) -> tuple[Capability, ...]:
    """From the kernel module itself, since the host need not have the files. Raises GpufracError."""
    proc = root.path / "proc" if (root.path / "proc/devices").exists() else Path("/proc")
    major = _number(proc / "devices", r"^ *([0-9]+) nvidia-caps$")
    instance = proc / f"driver/nvidia/capabilities/gpu{gpu_minor}/mig/gi{gpu_instance}"
    return tuple(
        Capability(major, _number(folder / "access", r"^DeviceFileMinor: *([0-9]+)"))
        for folder in (instance, instance / f"ci{compute_instance}")
    )


def _number(path: Path, pattern: str) -> int:
    try:
        found = re.search(pattern, path.read_text(), re.MULTILINE)
    except OSError as error:
        raise GpufracError(f"cannot read {path}: {error.strerror}") from error
    if found is None:
        raise GpufracError(f"{path} gives no number for NVIDIA's capability files: is the driver loaded?")
    return int(found[1])
