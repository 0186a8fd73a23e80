"""Finds the node's GPUs, and proves by a probe what each can enforce."""

import logging
import os
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.sizes import MIB
from kubelet_plugin.cgroups import Hierarchy
from kubelet_plugin.driver_root import DriverNotReadyError, DriverRoot
from kubelet_plugin.mps.control import detect_protocol
from kubelet_plugin.nvml import NO_LIMIT, Description, Device, Limits, Nvml, NvmlError

log = logging.getLogger(__name__)

_PROBE_LIMITS = Limits(soft=0, hard=256 * MIB)
_RETRY_SECONDS = 2


@dataclass(frozen=True)
class Gpu:
    # From the UUID, because indices shift when a GPU drops out.
    name: str
    description: Description
    # Total less what the driver reserves.
    usable_memory: int
    pcie_root: str | None
    # Why per-cgroup limits do not work here; None if they do.
    limits_problem: str | None

    @property
    def uuid(self) -> str:
        return self.description.uuid


@dataclass(frozen=True)
class Machine:
    driver_version: str
    cuda_version: tuple[int, int]
    backend: str | None
    # None if the driver came without an MPS that runs.
    mps_protocol: int | None
    gpus: dict[str, Gpu]
    # The reason for each NVML index that is not among `gpus`.
    left_out: dict[int, str]


def wait_for_driver(
    path: Path | None,
    host_path: Path | None,
    stop: threading.Event,
    meanwhile: Callable[[], None] = lambda: None,
    dev_root: Path | None = None,
) -> tuple[DriverRoot, Nvml] | None:
    """None if `stop` is set first."""
    said = ""
    while not stop.is_set():
        try:
            root = DriverRoot.find(path, host_path, dev_root)
            return root, Nvml(root.library)
        except (DriverNotReadyError, NvmlError) as error:
            if str(error) != said:
                log.warning("waiting for the NVIDIA driver: %s", said := str(error))
        meanwhile()
        stop.wait(_RETRY_SECONDS)
    return None


class Hardware:
    """`machine` is replaced, never changed, when a GPU that did not answer comes back."""

    def __init__(self, root: DriverRoot, nvml: Nvml, hierarchy: Hierarchy) -> None:
        self.root = root
        self.hierarchy = hierarchy
        self.devices: dict[str, Device] = {}
        self.machine = Machine(
            nvml.driver_version(), nvml.cuda_version(), hierarchy.backend, _mps_protocol(root), {}, {}
        )
        self._nvml = nvml
        self._silent: dict[int, Device | None] = dict.fromkeys(range(nvml.count()))
        self.look_again()

    def device(self, gpu: str) -> Device:
        if gpu not in self.devices:
            raise GpufracError(f"the NVIDIA driver no longer shows {gpu}")
        return self.devices[gpu]

    def look_again(self) -> bool:
        """Examines each GPU that has not answered yet. True if that found one."""
        gpus, left_out = dict(self.machine.gpus), dict(self.machine.left_out)
        for index, known in list(self._silent.items()):
            try:
                device = self._silent[index] = known or self._nvml.device(index)
                gpu = self._examine(device, taken=gpus)
            except GpufracError as error:
                if left_out.get(index) != str(error):
                    log.warning("leaving out GPU %d: %s", index, error)
                left_out[index] = str(error)
                if isinstance(error, NvmlError):
                    continue
            else:
                gpus[gpu.name], self.devices = gpu, self.devices | {gpu.name: device}
                left_out.pop(index, None)
            del self._silent[index]
        found = len(gpus) > len(self.machine.gpus)
        self.machine = replace(self.machine, gpus=gpus, left_out=left_out)
        return found

    def _examine(self, device: Device, taken: Container[str]) -> Gpu:
        description = device.describe()
        if description.mig_enabled:
            raise GpufracError("MIG is enabled, and memory limits need the whole GPU")
        try:
            memory = device.memory()
        except NvmlError as error:
            if error.unsupported:
                raise GpufracError("it has unified memory, none of its own to divide") from error
            raise
        name = gpu_name(description.uuid, taken)
        if problem := probe_limits(device, self.hierarchy):
            log.warning("%s cannot limit a container's memory: %s", name, problem)
        return Gpu(
            name, description, memory.total - memory.reserved, _pcie_root(description.pci_bus_id), problem
        )


def _mps_protocol(root: DriverRoot) -> int | None:
    try:
        return detect_protocol(root)
    except GpufracError as error:
        log.error("offering no sm-sharing and no burst until the plugin restarts: %s", error)
        return None


def gpu_name(uuid: str, taken: Container[str]) -> str:
    """The start of the UUID, or all of it if another GPU's starts alike."""
    start = uuid.lower()[: len("gpu-1a2b3c4d")]
    return uuid.lower() if start in taken else start


def probe_limits(device: Device, hierarchy: Hierarchy) -> str | None:
    """Sets a limit on a scratch cgroup and reads it back. Returns what went wrong, if anything did."""
    if hierarchy.backend is None:
        return "the kernel's cgroup v2 hierarchy has neither the misc nor the dmem controller"
    try:
        with scratch_cgroup(hierarchy) as cgroup:
            # Our own container shows what the runtime enables for the others: crun leaves out dmem.
            for each in filter(None, (cgroup, hierarchy.own_container())):
                hierarchy.require_controller(each)
            device.set_limits(cgroup, _PROBE_LIMITS)
            try:
                read = device.read_limits(cgroup).limits
            finally:
                device.set_limits(cgroup, Limits(0, NO_LIMIT))
    except NvmlError as error:
        if error.may_pass:
            raise
        return f"it takes driver r615 or later, with memory accounting on ({error})"
    except (GpufracError, OSError) as error:
        return str(error)
    return None if read == _PROBE_LIMITS else f"a limit of {_PROBE_LIMITS.hard} was read back as {read.hard}"


@contextmanager
def scratch_cgroup(hierarchy: Hierarchy) -> Iterator[Path]:
    cgroup = hierarchy.mount / f"gpufrac-probe-{os.getpid()}-{os.urandom(3).hex()}"
    cgroup.mkdir()
    try:
        yield cgroup
    finally:
        cgroup.rmdir()


def _pcie_root(bus_id: str) -> str | None:
    """Such as pci0000:16: the first step of the device's place in sysfs."""
    link = Path("/sys/bus/pci/devices", bus_id)
    steps = link.resolve().parts if link.exists() else ()
    return next((step for step in steps if step.startswith("pci") and ":" in step), None)
