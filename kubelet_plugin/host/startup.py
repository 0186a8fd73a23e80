"""How the plugin and `gpufrac mps` get hold of the NVIDIA driver, which may not be there yet."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.host.cgroups import Hierarchy
from kubelet_plugin.host.driver import DriverNotReadyError, DriverReplacedError, DriverRoot
from kubelet_plugin.host.nvml import Nvml, NvmlError
from kubelet_plugin.host.stale_limits import lift_inherited_limit

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


def wait_for_driver(
    path: Path | None,
    host_path: Path | None,
    stop: threading.Event,
    meanwhile: Callable[[], None] = lambda: None,
    dev_root: Path | None = None,
    explain: Callable[[str], None] = lambda _: None,
) -> tuple[DriverRoot, Nvml] | None:
    """None if `stop` is set first. `explain` is given each new reason for waiting."""
    said, tried = "", None
    while not stop.is_set():
        try:
            root = DriverRoot.find(path, host_path, dev_root)
            if tried not in (None, root.library):  # pynvml would go on calling the first library.
                raise DriverReplacedError()
            tried = root.library
            root.copy_device_files()
            return root, open_driver(root)
        except (DriverNotReadyError, NvmlError) as error:
            if str(error) != said:
                log.warning("waiting for the NVIDIA driver: %s", said := str(error))
                explain(said)
        meanwhile()
        stop.wait(_RETRY_SECONDS)
    return None


def open_driver(root: DriverRoot) -> Nvml:
    """One try. Raises DriverNotReadyError or NvmlError."""
    nvml = Nvml(root.library)
    try:
        if not nvml.count():
            raise DriverNotReadyError(
                "it is loaded, but shows no GPU: see what `nvidia-smi` says on the node"
            )
        # A GPU has a dmem region, and keeps its limits, only while it is initialised.
        nvml.answering_devices()
    except GpufracError:
        nvml.close()  # It counts the GPUs only as it starts.
        raise
    return nvml


def hold_gpus(root: DriverRoot, nvml: Nvml) -> None:
    """For `gpufrac mps`, whose server needs every GPU open and must have no limit of a dead container's."""
    root.copy_device_files()
    devices = nvml.answering_devices()
    with suppress(GpufracError):  # Without cgroup v2 there are no limits.
        hierarchy = Hierarchy.find()
        own = hierarchy.of_process(os.getpid())
        for device in devices:
            try:
                lift_inherited_limit(device, hierarchy, own)
            except GpufracError as error:
                log.debug("cannot tell whether this process has a limit on GPU %d: %s", device.index, error)
