"""MIG's capabilities: the right to use an instance is the right to open two nodes in /dev/nvidia-caps.

The files in /proc that give their numbers are kept in the driver root's `proc`, where the GPU Operator's root
has them too.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from sandbox.nvidia.kernel.instances import Mig, MigDevice
from sandbox.nvidia.kernel.loop import Request
from sandbox.nvidia.root import CAPS_MAJOR, COMMON_DEVICES, GPU_MAJOR, make_device
from sandbox.nvidia.spec import GpuSpec

# The kernel module numbers every capability that there could be, once, in this order.
_CONFIG, _MONITOR, _FIRST_OF_A_GPU = 1, 2, 3
_GPUS, _GPU_INSTANCES, _COMPUTE_INSTANCES = 32, 15, 8
_OWNER_READS, ALL_READ = 0o400, 0o444


def _minor(gpu: int, gpu_instance: int, compute_instance: int | None = None) -> int:
    first = _FIRST_OF_A_GPU + (gpu * _GPU_INSTANCES + gpu_instance) * (1 + _COMPUTE_INSTANCES)
    return first if compute_instance is None else first + 1 + compute_instance


def minors_of(gpu: GpuSpec, device: MigDevice) -> tuple[int, int]:
    """Its GPU instance's, and its own."""
    return _minor(gpu.minor, device.gpu_instance.id), _minor(gpu.minor, device.gpu_instance.id, device.id)


def node_name(minor: int) -> str:
    return f"nvidia-caps/nvidia-cap{minor}"


def may_use(request: Request, gpu: GpuSpec, device: MigDevice) -> bool:
    return all(_holds(request, minor) for minor in minors_of(gpu, device))


def may_monitor(request: Request) -> bool:
    """Whether the caller is shown a GPU in MIG mode as a whole, with instances that it may not use."""
    return _holds(request, _MONITOR) or _holds(request, _CONFIG)


def may_configure(request: Request) -> bool:
    return request.caller.uid == 0 and _holds(request, _CONFIG)


def _holds(request: Request, minor: int) -> bool:
    return request.devices is None or f"{node_name(minor)}={CAPS_MAJOR}:{minor}" in request.devices


class CapabilityFiles:
    def __init__(self, root: Path) -> None:
        self._proc, self._dev = root / "proc", root / "dev"
        self._directory = self._proc / "driver/nvidia/capabilities"
        self._minors: dict[str, int] = {}
        self._makes_nodes = True

    def boot(self, layouts: Iterable[tuple[GpuSpec, Mig]]) -> None:
        for old in (self._directory, self._dev / "nvidia-caps"):
            shutil.rmtree(old, ignore_errors=True)
        _write(self._proc / "driver/nvidia-caps/mig-minors", _all_minors())
        majors = {"nvidia": GPU_MAJOR, "nvidiactl": GPU_MAJOR, "nvidia-uvm": COMMON_DEVICES["nvidia-uvm"][0]}
        majors |= {"nvidia-caps": CAPS_MAJOR, "nvidia-caps-imex-channels": CAPS_MAJOR + 1}
        lines = "".join(f"{major:3} {name}\n" for name, major in majors.items())
        _write(self._proc / "devices", f"Character devices:\n  1 mem\n{lines}\nBlock devices:\n  7 loop\n")
        self.follow(layouts)
        if any(name.startswith("gpu") for name in self._minors):
            self.make_nodes()

    def follow(self, layouts: Iterable[tuple[GpuSpec, Mig]]) -> None:
        """An instance has its `access` file for as long as it exists. Its node neither comes nor goes."""
        minors = {"mig/config": _CONFIG, "mig/monitor": _MONITOR}
        for gpu, mig in layouts:
            for instance in mig.gpu_instances:
                directory = f"gpu{gpu.minor}/mig/gi{instance.id}"
                minors[f"{directory}/access"] = _minor(gpu.minor, instance.id)
                for device in mig.devices_in(instance):
                    minors[f"{directory}/ci{device.id}/access"] = _minor(gpu.minor, instance.id, device.id)
        for name in self._minors.keys() - minors.keys():
            shutil.rmtree((self._directory / name).parent, ignore_errors=True)
        for name in minors.keys() - self._minors.keys():
            minor = minors[name]
            text = f"DeviceFileMinor: {minor}\nDeviceFileMode: {_mode(minor)}\nDeviceFileModify: 1\n"
            _write(self._directory / name, text)
        self._minors = minors

    def make_nodes(self) -> None:
        """What nvidia-modprobe does for `nvidia-smi`."""
        for minor in self._minors.values() if self._makes_nodes else ():
            if not (node := self._dev / node_name(minor)).exists():
                node.parent.mkdir(exist_ok=True)
                make_device(node, CAPS_MAJOR, minor, _mode(minor))

    def allow_nodes(self, allowed: bool) -> None:
        self._makes_nodes = allowed
        shutil.rmtree(self._dev / "nvidia-caps", ignore_errors=True)
        self.make_nodes()


def _mode(minor: int) -> int:
    return _OWNER_READS if minor == _CONFIG else ALL_READ


def _all_minors() -> str:
    lines = [f"config {_CONFIG}\n", f"monitor {_MONITOR}\n"]
    for gpu in range(_GPUS):
        for gi in range(_GPU_INSTANCES):
            lines.append(f"gpu{gpu}/gi{gi}/access {_minor(gpu, gi)}\n")
            lines += [
                f"gpu{gpu}/gi{gi}/ci{ci}/access {_minor(gpu, gi, ci)}\n" for ci in range(_COMPUTE_INSTANCES)
            ]
    return "".join(lines)


def _write(path: Path, text: str) -> None:
    """By rename, since nobody ever reads half of a file in /proc."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f".{path.name}")).write_text(text)
    draft.replace(path)
