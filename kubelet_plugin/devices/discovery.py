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
from dra_driver.mig import instance_name, stood_in_place_of
from dra_driver.sizes import MIB
from kubelet_plugin.host.capabilities import Capability, capabilities_of
from kubelet_plugin.host.cgroups import Hierarchy, is_populated
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.mps_protocol import detect_protocol
from kubelet_plugin.host.nvml import (
    NOT_SUPPORTED,
    UNLIMITED,
    Description,
    Device,
    Limits,
    MigDevice,
    MigInstance,
    Nvml,
    NvmlError,
)
from kubelet_plugin.host.stale_limits import lift_inherited_limit

log = logging.getLogger(__name__)

_PROBE_LIMITS = Limits(soft=0, hard=256 * MIB)
_SCRATCH = "gpufrac-probe-"
# Far longer than a probe, or a trial of the selftest, keeps one.
_STALE_SECONDS = 600


@dataclass(frozen=True)
class Partition:
    """What makes a `Gpu` a MIG instance. Its description is then that of the GPU which it is part of."""

    instance: MigInstance
    capabilities: tuple[Capability, ...]
    parent_memory: int
    # Whether its GPU instance has other compute instances, which all draw on the same memory.
    shares_memory: bool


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
    mig: Partition | None = None

    @property
    def uuid(self) -> str:
        return self.mig.instance.uuid if self.mig else self.description.uuid


@dataclass(frozen=True)
class Machine:
    # Empty, and None, where the driver does not say.
    driver_version: str
    cuda_version: tuple[int, int] | None
    backend: str | None
    # None if the driver came without an MPS that runs. In the plugin, the running daemon's replaces it.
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
    """`machine` is replaced, never changed, when a GPU comes back, or a MIG layout or MPS changes."""

    def __init__(
        self,
        root: DriverRoot,
        nvml: Nvml,
        hierarchy: Hierarchy,
        *,
        lift_own_limit: bool = False,
        earlier_names: Container[str] = (),
        with_mig: bool = False,
    ) -> None:
        """`lift_own_limit` is for a process whose cgroup is its own, and cannot have a limit on purpose.

        `earlier_names` keeps a GPU from taking the name, and so the claims, of one that is away.
        `with_mig` takes each MIG instance for a GPU of its own.
        """
        self.with_mig = with_mig
        # By NVML index: the name and description of each GPU that has answered, MIG or not.
        self._known: dict[int, tuple[str, Description]] = {}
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
        """Examines each GPU that has not answered yet, and each MIG layout. True if the devices changed."""
        for index, (_, description) in list(self._known.items()) if self.with_mig else ():
            with suppress(NvmlError):  # Its health checks tell of that.
                if self._nvml.device(index).mig_enabled() != description.mig_enabled:
                    del self._known[index]
                    self._silent.add(index)
        gpus = {name: gpu for name, gpu in self.machine.gpus.items() if gpu.description.index in self._known}
        left_out = dict(self.left_out)
        for index in sorted(self._silent):
            uuid = None
            try:
                device = self._nvml.device(index)
                uuid = device.uuid()
                taken = {name for at, (name, _) in self._known.items() if at != index}
                name = uuid.lower() if uuid.lower() in self._earlier_names else gpu_name(uuid, taken)
                gpus[name] = self._examine(name, device)
            except GpufracError as error:
                reason = error.reason if isinstance(error, _UnshareableError) else WithheldReason.UNREADABLE
                if self.machine.left_out.get(index) != str(error) and not self._has_instances(index):
                    log.warning("leaving out GPU %d: %s", index, error)
                left_out[index] = LeftOut(uuid, Withheld(reason, str(error)))
                if reason is WithheldReason.UNREADABLE:
                    continue
            else:
                left_out.pop(index, None)
            self._silent.remove(index)
        for index in filter(self._has_instances, self._known):
            gpus, left_out[index] = self._with_instances(gpus, index)
        changed = gpus != self.machine.gpus
        self.devices = {name: self.devices.get(name) or self._device_for(gpu) for name, gpu in gpus.items()}
        self.left_out = left_out
        messages = {index: each.why.message for index, each in left_out.items()}
        self.machine = replace(self.machine, gpus=gpus, left_out=messages)
        return changed

    def is_repartitioned(self, gpu: str) -> bool:
        """Whether a device is gone only because the MIG layout of its GPU has changed."""
        return gpu not in self.devices and any(
            stood_in_place_of(gpu, name) or (gpu == name and description.mig_enabled)
            for index, (name, description) in list(self._known.items())
            if index not in self.left_out or self.left_out[index].why.reason == WithheldReason.MIG
        )

    def _has_instances(self, index: int) -> bool:
        return self.with_mig and index in self._known and self._known[index][1].mig_enabled

    def _device_for(self, gpu: Gpu) -> Device:
        device = self._nvml.device(gpu.description.index)
        return MigDevice(device, gpu.mig.instance) if gpu.mig else device

    def _with_instances(self, gpus: dict[str, Gpu], index: int) -> tuple[dict[str, Gpu], LeftOut]:
        """With that GPU's instances as they are now, and the note for when it has none."""
        (parent, description), device = self._known[index], self._nvml.device(index)
        try:
            instances, memory = list(device.mig_instances()), device.memory().total
            found = [
                Gpu(
                    name=instance_name(parent, *each.place),
                    description=description,
                    usable_memory=each.memory,
                    pcie_root=_pcie_root(description.pci_bus_id),
                    limits_problem="the hardware sets the size of a MIG instance",
                    mig=Partition(
                        each,
                        capabilities_of(
                            self.root, description.minor, each.gpu_instance, each.compute_instance
                        ),
                        memory,
                        shares_memory=sum(other.gpu_instance == each.gpu_instance for other in instances) > 1,
                    ),
                )
                for each in instances
            ]
        except GpufracError as error:  # Those that were known stay, for their health checks to judge.
            why = Withheld(WithheldReason.UNREADABLE, f"its MIG instances cannot be read: {error}")
            return gpus, LeftOut(description.uuid, why)
        others = {name: gpu for name, gpu in gpus.items() if gpu.description.index != index}
        why = Withheld(WithheldReason.MIG, "MIG is enabled, and it has no instance")
        return others | {gpu.name: gpu for gpu in found}, LeftOut(description.uuid, why)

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
            self._known[device.index] = name, description
            raise _UnshareableError(
                WithheldReason.MIG,
                "MIG is enabled, and a fraction needs the whole GPU: the plugin's --mig serves its instances",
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
                message = "it has unified memory, and none of its own to divide"
                raise _UnshareableError(WithheldReason.UNIFIED_MEMORY, message) from error
            raise
        if problem:
            log.warning("%s cannot limit a container's memory: %s", name, problem)
        self._known[device.index] = name, description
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
        return f"it needs driver r615 or later, with memory accounting on ({error})"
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
