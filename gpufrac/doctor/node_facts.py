"""Reads what `doctor --node` needs to know about a machine, with the plugin's own code, so the two agree."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from dra_driver.devices import Withheld
from dra_driver.errors import GpufracError
from gpufrac.doctor import runtime
from gpufrac.doctor.findings import Unreadable
from gpufrac.doctor.host import Host, Process
from kubelet_plugin.devices.discovery import Hardware, Machine
from kubelet_plugin.hook.program import check_hook
from kubelet_plugin.host.cgroups import Hierarchy
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.nvml import Nvml
from kubelet_plugin.mps.layout import Layout, MpsDownError
from kubelet_plugin.prepare.cdi import CdiStore
from kubelet_plugin.prepare.readiness import check_cuda, check_toolkit
from kubelet_plugin.settings import DEV_ROOT_VARIABLE, Settings

_PATH_OPTIONS = (
    *("driver_root", "host_driver_root", "dev_root", "nvidia_ctk", "nvidia_cdi_hook"),
    *("cdi_dir", "state_dir", "kubelet_dir", "hook_dir"),
)


@dataclass(frozen=True)
class NodeFacts:
    is_root: bool
    hierarchy: Hierarchy | Unreadable
    # Whether cgroup v2 is all there is at /sys/fs/cgroup, where the NVIDIA driver expects it.
    unified: bool
    machine: Machine | Unreadable
    # Why no CDI spec can be generated for the GPUs, and why MPS is not running; None if all is well.
    toolkit_problem: str | None
    mps_problem: str | None
    cdi_dir: Path
    runtimes: Sequence[runtime.Runtime] | Unreadable
    toolkit_configs: Sequence[runtime.ToolkitConfig] | Unreadable
    # The GPUs that lack a device file or their fabric, by name.
    unready: Mapping[str, Withheld] = field(default_factory=dict)
    # Why the installed hook cannot be run; None if it can.
    hook_problem: str | Unreadable | None = None


def node_settings(
    host: Host, driver_root: Path | None, backend: str | None, state_dir: Path | None
) -> Settings:
    """Without `driver_root`, and in the plugin's own container, the plugin's options are the defaults."""
    dev_root = os.environ.get(DEV_ROOT_VARIABLE)
    settings = Settings(node_name=os.uname().nodename, dev_root=Path(dev_root) if dev_root else None)
    if not driver_root and (plugin := next(filter(_is_our_plugin, host.processes()), None)):
        given = {name: plugin.option(f"--{name.replace('_', '-')}") for name in _PATH_OPTIONS}
        paths: dict[str, Any] = {name: Path(value) for name, value in given.items() if value}
        settings = replace(settings, cgroup_backend=plugin.option("--cgroup-backend"), **paths)
        settings = replace(settings, wait_for_fabric="--no-wait-for-fabric" not in plugin.arguments)
    return replace(
        settings,
        driver_root=driver_root or settings.driver_root,
        cgroup_backend=backend or settings.cgroup_backend,
        state_dir=state_dir or settings.state_dir,
    )


def find_hierarchy(settings: Settings, kind: type[Hierarchy] = Hierarchy) -> Hierarchy | Unreadable:
    """Call it once the GPUs are open, since only then do they show in dmem.capacity."""
    try:
        return kind.find(settings.cgroup_backend, read_only=True)
    except GpufracError as error:
        return Unreadable(str(error))


def examine(root: DriverRoot, nvml: Nvml, hierarchy: Hierarchy | Unreadable) -> Hardware:
    # What discovery would log is in the findings.
    logging.getLogger(Hardware.__module__).setLevel(logging.ERROR)
    if isinstance(hierarchy, Unreadable):
        hierarchy = Hierarchy(Path("/sys/fs/cgroup"), None, trusted=False)
    return Hardware(root, nvml, hierarchy)


def read_node(settings: Settings, host: Host) -> NodeFacts:
    hook = _try_hook(settings.hook_program)
    try:
        root = DriverRoot.find(settings.driver_root, settings.host_driver_root, settings.dev_root)
        nvml = Nvml(root.library)
        nvml.answering_devices()
        hardware = examine(root, nvml, find_hierarchy(settings))
    except GpufracError as error:
        return facts_around(settings, host, Unreadable(str(error)), None, {}, hook)
    machine = hardware.machine
    toolkit = _try_toolkit(settings, root, machine)
    unready = {
        name: why for name, gpu in machine.gpus.items() if (why := check_cuda(settings, hardware, gpu))
    }
    return facts_around(settings, host, machine, toolkit, unready, hook)


def facts_around(
    settings: Settings,
    host: Host,
    machine: Machine | Unreadable,
    toolkit_problem: str | None,
    unready: Mapping[str, Withheld],
    hook_problem: str | Unreadable | None,
) -> NodeFacts:
    """Adds what can be read without the driver to what was found with it."""
    return NodeFacts(
        is_root=os.geteuid() == 0,
        hierarchy=find_hierarchy(settings),
        unified=Path("/sys/fs/cgroup/cgroup.controllers").exists(),
        machine=machine,
        toolkit_problem=toolkit_problem,
        mps_problem=mps_problem(settings),
        cdi_dir=settings.cdi_dir,
        runtimes=runtime.read_runtimes(host),
        toolkit_configs=runtime.read_toolkit_configs(host),
        unready=unready,
        hook_problem=hook_problem,
    )


def mps_problem(settings: Settings) -> str | None:
    try:
        Layout.under(settings.state_dir).generation()
    except MpsDownError as error:
        return str(error)
    return None


def _is_our_plugin(process: Process) -> bool:
    """Its paths mean nothing outside its own mount namespace."""
    words = (Path(word).name for word in process.arguments)
    return ("gpufrac", "plugin") in pairwise(words) and process.shares_our_files()


def _try_toolkit(settings: Settings, root: DriverRoot, machine: Machine) -> str | None:
    with tempfile.TemporaryDirectory(prefix="gpufrac-doctor-") as scratch:
        store = CdiStore(replace(settings, cdi_dir=Path(scratch), state_dir=Path(scratch)), root)
        return next((why.message for why in check_toolkit(store, list(machine.gpus.values())).values()), None)


def _try_hook(program: Path) -> str | Unreadable | None:
    if not os.access(program, os.F_OK):
        return Unreadable(f"no plugin has put {program} there yet, or only root can see it")
    try:
        check_hook(program, run=True)
    except GpufracError as error:
        return str(error)
    return None
