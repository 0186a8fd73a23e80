"""The plugin's start-up, from finding the driver to the first health poll, with nothing changed."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.devices import Withheld
from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.sharing import Sharing
from gpufrac.doctor.findings import Unreadable
from gpufrac.doctor.node_facts import examine, find_hierarchy
from kubelet_plugin.devices.discovery import Hardware, scratch_cgroup
from kubelet_plugin.devices.offers import Shape, make_offer
from kubelet_plugin.host.cgroups import Hierarchy
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.nvml import NO_LIMIT, Device, Events, Nvml, NvmlError
from kubelet_plugin.host.startup import open_driver
from kubelet_plugin.prepare.cdi import CdiStore
from kubelet_plugin.prepare.readiness import Readiness
from kubelet_plugin.publish.health import SILENT_FAULTS, fault_in_state
from kubelet_plugin.publish.slices import describe_devices, slice_spec
from kubelet_plugin.settings import Settings

# In place of the machine's own name, which a report should not give away.
NODE = "node"


@dataclass(frozen=True)
class Reach:
    """What keeps this process, though not the plugin, from trying things. Each is None if nothing does."""

    no_root: str | None = None
    no_cgroups: str | None = None
    no_limits: str | None = None
    # Then the machine's own cgroups and programs are out of sight.
    in_container: bool = False


@dataclass(frozen=True)
class Startup:
    hardware: Hardware
    nvml: Nvml
    # These are by the GPU's name. A fault is its code and its message.
    withheld: Mapping[str, Withheld]
    faults: Mapping[str, tuple[str, str]]
    event_problems: Mapping[str, str]
    # The spec of each ResourceSlice, under the default policy.
    slices: Sequence[Json]
    # What each withheld GPU's slice would hold, were it ready.
    held_back: Mapping[str, Sequence[Json]]


class UntouchedHierarchy(Hierarchy):
    """The plugin enables the controller in the machine's own cgroups. Without it, a limit proves nothing."""

    def require_controller(self, cgroup: Path) -> None:
        if cgroup.parent == self.mount and not self.has_controller(cgroup):
            raise GpufracError(f"the {self.backend} controller is not enabled")
        super().require_controller(cgroup)


def start_up(settings: Settings) -> Startup:
    """Raises GpufracError where the plugin would wait for the driver."""
    logging.getLogger("kubelet_plugin").setLevel(logging.CRITICAL)  # All that it says is in the findings.
    root = DriverRoot.find(settings.driver_root, settings.host_driver_root, settings.dev_root)
    if not (control := root.dev_root / "dev/nvidiactl").exists():
        # NVML would load the kernel module and make the file.
        raise GpufracError(f"there is no {control}: run `sudo nvidia-smi` once, and then this check again")
    nvml = open_driver(root)
    hardware = examine(root, nvml, find_hierarchy(settings, UntouchedHierarchy))
    machine, devices = hardware.machine, hardware.devices
    faults = {name: fault for name, device in devices.items() if (fault := fault_in_state(device))}
    silent = {name for name, (code, _) in faults.items() if code in SILENT_FAULTS}
    with tempfile.TemporaryDirectory(prefix="gpufrac-") as scratch:
        cdi = CdiStore(replace(settings, cdi_dir=Path(scratch), state_dir=Path(scratch)), root)
        readiness = Readiness(settings, hardware, cdi, lambda: silent, lambda: None)
        readiness.check(read_only=True)
    withheld = {name: why for name in machine.gpus if (why := readiness.why_not_ready(name))}

    offered = {}
    for name, gpu in machine.gpus.items():
        offer = make_offer(machine, gpu, Shape(Sharing()), allow_unenforced=False)
        taint = faults[name][0] if name in faults else None
        offered[name] = describe_devices(machine, offer, None, taint) if offer else []
    held_back = {name: offered.pop(name) for name in withheld}
    slices = [slice_spec(NODE, name, offered.get(name, [])) for name in machine.gpus]
    event_problems = {name: problem for name, device in devices.items() if (problem := _listen(device))}
    return Startup(hardware, nvml, withheld, faults, event_problems, slices, held_back)


def find_reach(hierarchy: Hierarchy | Unreadable) -> Reach:
    no_root = None if os.geteuid() == 0 else "this needs root: run it with sudo"
    if isinstance(hierarchy, Unreadable):
        return Reach(no_root, no_root or hierarchy.reason, no_root)
    # The machine's own top cgroup has no such file, and only a container mounts it read-only.
    is_read_only = bool(os.statvfs(hierarchy.mount).f_flag & os.ST_RDONLY)
    if is_read_only or (not hierarchy.trusted and (hierarchy.mount / "cgroup.type").exists()):
        cause = "the machine's cgroups are out of reach: run this on the host, and not in a container"
        return Reach(no_root, cause, cause, in_container=True)
    if no_root:
        return Reach(no_root, no_root, no_root)
    try:
        with scratch_cgroup(hierarchy) as cgroup:
            if hierarchy.backend is None or hierarchy.has_controller(cgroup):
                return Reach()
    except OSError as error:
        cause = f"no cgroup can be made in {hierarchy.mount} ({error.strerror})"
        return Reach(None, cause, cause)
    return Reach(
        no_limits=f"the {hierarchy.backend} controller is not enabled, and this check leaves that to you: "
        f"run `echo +{hierarchy.backend} | sudo tee {hierarchy.mount}/cgroup.subtree_control`"
    )


def has_own_limit(hardware: Hardware, device: Device) -> bool:
    """Then the GPU looks only that large, and what others use of it is hidden."""
    with suppress(GpufracError):
        return device.read_limits(hardware.hierarchy.of_process(os.getpid())).limits.hard != NO_LIMIT
    return False


def _listen(device: Device) -> str | None:
    try:
        events = Events()
        events.add(device)
        events.wait(0.01)
    except NvmlError as error:
        return str(error)
    return None
