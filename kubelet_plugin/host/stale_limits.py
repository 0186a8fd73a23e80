"""Keeps a dead container's memory limit from binding anybody else.

On the misc backend the driver files a limit under the kernel's address of the cgroup, and never deletes it.
The kernel gives that address to a later cgroup, which then has the limit, as has everything below it.
So a limit is cleared as its container exits. That can be missed, so it is also lifted from whoever should
have none.
"""

import io
import logging
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.sizes import format_size
from kubelet_plugin.host.cgroups import Hierarchy
from kubelet_plugin.host.nvml import NO_LIMIT, UNLIMITED, Device, NvmlError

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 60


def lift_inherited_limit(device: Device, hierarchy: Hierarchy, cgroup: Path) -> None:
    """The nearest limit wins, so an open one here also hides any further up. Raises GpufracError.

    It reads first, because each cgroup that is ever given a limit costs the driver an entry for good.
    """
    try:
        hard = device.read_limits(cgroup).limits.hard
    except NvmlError as error:
        if error.means_no_limit:
            return
        raise
    if hard != NO_LIMIT:
        if hierarchy.backend:
            hierarchy.require_controller(cgroup)
        device.set_limits(cgroup, UNLIMITED)
        log.info("lifted an inherited limit of %s on GPU %d from %s", format_size(hard), device.index, cgroup)


class Exits:
    """Clears each limit in the moment between its cgroup's last process ending and the runtime removing it.

    No hook runs then, and afterwards the limit can no longer be named.
    """

    def __init__(self, device: Callable[[str], Device]) -> None:
        self._device = device
        self._poller = select.epoll()
        self._lock = threading.Lock()
        self._cgroups: dict[int, tuple[io.FileIO, Path]] = {}
        self._gpus: dict[Path, set[str]] = {}

    def watch(self, cgroup: Path, gpu: str) -> None:
        with self._lock, suppress(OSError):  # It is gone already.
            if cgroup not in self._gpus:
                # The kernel reports a file that has never been read as changed, so none is missed.
                events = io.FileIO(f"{cgroup}/cgroup.events")
                self._cgroups[events.fileno()] = events, cgroup
                self._poller.register(events, select.EPOLLPRI)
            self._gpus.setdefault(cgroup, set()).add(gpu)

    def run(self) -> None:
        while True:
            # A cgroup that is removed at once may send no event.
            changed = [descriptor for descriptor, _ in self._poller.poll(_SWEEP_SECONDS)]
            for descriptor in changed or list(self._cgroups):
                self._clear_if_empty(*self._cgroups[descriptor])

    def _clear_if_empty(self, events: io.FileIO, cgroup: Path) -> None:
        with suppress(OSError):
            events.seek(0)
            if b"populated 1" in events.readall():
                return
        with self._lock, events:
            self._poller.unregister(events)
            del self._cgroups[events.fileno()]
            gpus = self._gpus.pop(cgroup)
        for gpu in gpus:
            try:
                self._device(gpu).set_limits(cgroup, UNLIMITED)
            except GpufracError as error:
                log.debug("too late to clear the limit on %s: %s", cgroup, error)
