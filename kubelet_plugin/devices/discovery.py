"""Finds the node's GPUs, and proves by a probe what each can enforce."""

import logging
import os
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.errors import GpufracError
from dra_driver.sizes import MIB
from kubelet_plugin.host.cgroups import Hierarchy, is_populated
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.mps_protocol import detect_protocol
from kubelet_plugin.host.nvml import NOT_SUPPORTED, UNLIMITED, Description, Device, Limits, Nvml, NvmlError
from kubelet_plugin.host.stale_limits import lift_inherited_limit

log = logging.getLogger(__name__)

_PROBE_LIMITS = Limits(soft=0, hard=256 * MIB)
_SCRATCH = "gpufrac-probe-"
# Far longer than a probe, or a trial of the selftest, keeps one.
_STALE_SECONDS = 600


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
    # Empty, and None, where the driver does not say.
    driver_version: str
    cuda_version: tuple[int, int] | None
    backend: str | None
    # None if the driver came without an MPS that runs.
    mps_protocol: int | None
    gpus: dict[str, Gpu]
    # The reason for each NVML index that is not among `gpus`.
    left_out: dict[int, str]

    @property
    def cuda_text(self) -> str:
        return "{}.{}".format(*self.cuda_version) if self.cuda_version else "unknown"


@dataclass(frozen=True)
class LeftOut:
    # None if the GPU does not even tell that.
    uuid: str | None
    why: Withheld


class _UnshareableError(GpufracError):
    def __init__(self, reason: WithheldReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Hardware:
    """`machine` is replaced, never changed, when a GPU that did not answer comes back."""

    def __init__(
        self,
        root: DriverRoot,
        nvml: Nvml,
        hierarchy: Hierarchy,
        *,
        lift_own_limit: bool = False,
        earlier_names: Container[str] = (),
    ) -> None:
        """`lift_own_limit` is for a process whose cgroup is its own, and cannot have a limit on purpose.

        `earlier_names` keeps a GPU from taking the name, and so the claims, of one that is away.
        """
        self.root = root
        self.hierarchy = hierarchy
        self.devices: dict[str, Device] = {}
        # By NVML index, as `machine.left_out` is.
        self.left_out: dict[int, LeftOut] = {}
        driver_version, cuda_version = root.version, None
        with suppress(NvmlError):
            driver_version = nvml.driver_version()
        with suppress(NvmlError):
            cuda_version = nvml.cuda_version()
        self.machine = Machine(driver_version, cuda_version, hierarchy.backend, _mps_protocol(root), {}, {})
        self._nvml = nvml
        self._lift_own_limit = lift_own_limit
        self._earlier_names = earlier_names
        self._silent = set(range(nvml.count()))
        self.look_again()

    def device(self, gpu: str) -> Device:
        if gpu not in self.devices:
            raise GpufracError(f"the NVIDIA driver no longer shows {gpu}")
        return self.devices[gpu]

    def look_again(self) -> bool:
        """Examines each GPU that has not answered yet. True if that found one."""
        gpus, left_out = dict(self.machine.gpus), dict(self.left_out)
        for index in sorted(self._silent):
            uuid = None
            try:
                device = self._nvml.device(index)
                uuid = device.uuid()
                name = uuid.lower() if uuid.lower() in self._earlier_names else gpu_name(uuid, gpus)
                gpus[name] = self._examine(name, device)
            except GpufracError as error:
                if self.machine.left_out.get(index) != str(error):
                    log.warning("leaving out GPU %d: %s", index, error)
                reason = error.reason if isinstance(error, _UnshareableError) else WithheldReason.UNREADABLE
                left_out[index] = LeftOut(uuid, Withheld(reason, str(error)))
                if reason is WithheldReason.UNREADABLE:
                    continue
            else:
                self.devices = self.devices | {name: device}
                left_out.pop(index, None)
            self._silent.remove(index)
        found = len(gpus) > len(self.machine.gpus)
        self.left_out = left_out
        messages = {index: each.why.message for index, each in left_out.items()}
        self.machine = replace(self.machine, gpus=gpus, left_out=messages)
        return found

    def remove_stale_scratch_cgroups(self) -> None:
        """Those of a process that was killed. Their limits go first, or new cgroups would inherit them."""
        for cgroup in self.hierarchy.mount.glob(f"{_SCRATCH}*"):
            with suppress(GpufracError, OSError):  # It is tried again at the next call.
                if time.time() - cgroup.stat().st_mtime > _STALE_SECONDS and not is_populated(cgroup):
                    for gpu in self.machine.gpus.values():
                        if not gpu.limits_problem:
                            lift_inherited_limit(self.device(gpu.name), self.hierarchy, cgroup)
                    cgroup.rmdir()
                    log.info("removed %s, which a killed process left", cgroup)

    def _examine(self, name: str, device: Device) -> Gpu:
        description = device.describe()
        if description.mig_enabled:
            raise _UnshareableError(
                WithheldReason.MIG, "MIG is enabled, and memory limits need the whole GPU"
            )
        problem = probe_limits(device, self.hierarchy)
        if self._lift_own_limit:  # Under a limit, the GPU would seem to be only that large.
            try:
                lift_inherited_limit(device, self.hierarchy, self.hierarchy.of_process(os.getpid()))
            except GpufracError:
                if not problem:
                    raise
        try:
            memory = device.memory()
        except NvmlError as error:
            if error.code == NOT_SUPPORTED:
                message = "it has unified memory, none of its own to divide"
                raise _UnshareableError(WithheldReason.UNIFIED_MEMORY, message) from error
            raise
        if problem:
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
            # Our own container shows whether the controller can be enabled for the others.
            for each in filter(None, (cgroup, hierarchy.own_container())):
                hierarchy.require_controller(each)
            device.set_limits(cgroup, _PROBE_LIMITS)
            try:
                read = device.read_limits(cgroup).limits
            finally:
                device.set_limits(cgroup, UNLIMITED)
    except NvmlError as error:
        if error.may_pass:
            raise
        return f"it takes driver r615 or later, with memory accounting on ({error})"
    except (GpufracError, OSError) as error:
        return str(error)
    return None if read == _PROBE_LIMITS else f"a limit of {_PROBE_LIMITS.hard} was read back as {read.hard}"


@contextmanager
def scratch_cgroup(hierarchy: Hierarchy) -> Iterator[Path]:
    cgroup = hierarchy.mount / f"{_SCRATCH}{os.getpid()}-{os.urandom(3).hex()}"
    cgroup.mkdir()
    try:
        yield cgroup
    finally:
        cgroup.rmdir()


def _pcie_root(bus_id: str) -> str | None:
    """Such as pci0000:16: the first step of the device's place in sysfs."""
    link = Path("/sys/bus/pci/devices", bus_id)
    steps = link.resolve().parts if bus_id and link.exists() else ()
    return next((step for step in steps if step.startswith("pci") and ":" in step), None)
