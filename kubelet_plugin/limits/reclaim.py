"""Notices containers whose GPU context is gone, and restarts them.

A borrower that MPS evicts, and a client of an MPS server that dies or faults, gets CUDA errors but no signal.
It would look healthy for ever. The driver announces neither, so both are read from what is left: a process
that lives on but that the driver no longer lists.
"""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from dra_driver.names import Mode
from dra_driver.sizes import GIB, format_size
from kubelet_plugin import metrics
from kubelet_plugin.claims.store import ClaimStore, Holding
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.events import Reporter
from kubelet_plugin.host import cgroups
from kubelet_plugin.mps.layout import CONTAINER_PIPE
from kubelet_plugin.mps.service import MpsService, MpsState
from kubelet_plugin.publish.health import Health
from kubelet_plugin.records import Share

log = logging.getLogger(__name__)

# A process that is exiting leaves the driver's list a moment before it leaves its cgroup.
_EXIT_SECONDS = 1.0
# How long a faulted server is given to show which clients it has lost, before all of them count as lost.
_FAULT_SECONDS = 5.0
# With no container under MPS, only the metrics need its state.
_UNUSED_MPS_SECONDS = 5.0
# The daemon logs every question, so while nothing looks amiss it is seldom asked about its servers.
_QUIET_SERVERS_SECONDS = 10.0
# Borrowed memory counts in such steps, since each change costs a write of the GPU's slice.
_BORROWED_STEP = 2 * GIB


class ReclaimMonitor:
    def __init__(
        self,
        hardware: Hardware,
        bookings: ClaimStore,
        mps: MpsService,
        health: Health,
        reporter: Reporter,
        *,
        restart: bool,
        on_borrowing: Callable[[dict[str, int]], None] = lambda taken: None,
    ) -> None:
        """`on_borrowing` gets what is booked or borrowed of each GPU that has a borrower, every check."""
        self._on_borrowing = on_borrowing
        self._borrowed: dict[tuple[str, str], int] = {}
        self._hardware = hardware
        self._bookings = bookings
        self._mps = mps
        self._health = health
        self._reporter = reporter
        self._restart = restart
        self._sampling = threading.Lock()
        self._missing_since: dict[str, float] = {}
        self._faulted_since: dict[int, float] = {}
        self._reported: dict[str, set[int]] = {}
        self._state: MpsState | None = None
        self._generation: str | None = None
        self._look_due = 0.0
        self._servers_due = 0.0

    def check(self) -> None:
        holdings = [each for each in self._bookings.holdings() if each.container.mps_instance]
        known = {holding.container.id for holding in holdings}
        self._reported = {key: pids for key, pids in self._reported.items() if key in known}
        self._missing_since = {key: since for key, since in self._missing_since.items() if key in known}
        if not (holdings or self._borrowed) and self._state and time.monotonic() < self._look_due:
            return
        self._look_due = time.monotonic() + _UNUSED_MPS_SECONDS
        # After the holdings: a container that started in between would seem to be ahead of its MPS.
        on_servers = (each for each in holdings if each.shares[0].mode is Mode.SM_SHARING)
        self._observe_mps([each for each in on_servers if each.is_running()])
        for holding in holdings:
            if self._is_undisturbed(holding) or not holding.is_running():
                continue
            try:
                if self._mps_holds(holding):
                    self._check_borrower(holding)
            except GpufracError as error:
                log.debug("cannot check container %s: %s", holding.container.name, error)
        self._report_borrowing(holdings)

    def _report_borrowing(self, holdings: list[Holding]) -> None:
        running = {each.container.id for each in holdings if each.may_borrow and each.is_running()}
        with self._sampling:
            self._borrowed = {key: size for key, size in self._borrowed.items() if size and key[0] in running}
            taken = {gpu: sum(s.memory for s in self._bookings.shares_on(gpu)) for _, gpu in self._borrowed}
            for (_, gpu), size in self._borrowed.items():
                taken[gpu] += size + -size % _BORROWED_STEP
        self._on_borrowing(taken)

    def note_borrowers(self, gpu: str, *, besides: str) -> None:
        """Before a newcomer starts, since it may take its memory back sooner than the next check."""
        for holding in self._bookings.holdings(gpu):
            try:
                if holding.container.id != besides and holding.may_borrow and holding.is_running():
                    self._sample(holding.container.id)
            except GpufracError as error:
                log.debug("cannot check container %s: %s", holding.container.name, error)

    def _observe_mps(self, on_servers: list[Holding]) -> None:
        state = self._mps.state(with_servers=False)
        if state and on_servers:
            if self._servers_look_unchanged(state.generation, on_servers):
                return
            state = self._mps.state(with_servers=True)
            self._servers_due = time.monotonic() + _QUIET_SERVERS_SECONDS
        self._state = state
        metrics.MPS_READY.set(state is not None)
        if state is None:
            return
        if self._generation not in (None, state.generation):
            metrics.MPS_RESTARTS.inc()
        self._generation = state.generation
        faulted = [server.pid for server in state.servers.values() if server.faulted]
        self._faulted_since = {pid: self._faulted_since.get(pid, time.monotonic()) for pid in faulted}

    def _servers_look_unchanged(self, generation: str, on_servers: list[Holding]) -> bool:
        """Any doubt has the daemon asked, so no container is ever judged by an old answer."""
        known, now = self._state, time.monotonic()
        if known is None or known.generation != generation or self._faulted_since or now >= self._servers_due:
            return False
        if any(now - at < _QUIET_SERVERS_SECONDS for at in self._health.application_faults.copy().values()):
            return False
        return all(_is_alive(server.pid) for server in known.servers.values()) and all(
            each.mps_share
            and known.server_for(each.mps_share)
            and known.instance_for(each.mps_share) == each.container.mps_instance
            for each in on_servers
        )

    def _is_undisturbed(self, holding: Holding) -> bool:
        """Told from memory alone, so that a node full of such containers costs next to nothing."""
        if holding.may_borrow or self._faulted_since or not (self._state and holding.mps_share):
            return False
        return self._state.instance_for(holding.mps_share) == holding.container.mps_instance

    def _check_borrower(self, holding: Holding) -> None:
        container = holding.container
        if not holding.may_borrow or not (missing := self._sample(container.id)):
            self._missing_since.pop(container.id, None)
            return
        if time.monotonic() - self._missing_since.setdefault(container.id, time.monotonic()) < _EXIT_SECONDS:
            return
        self._bookings.note(container.id, borrowers=frozenset())
        guarantee = format_size(holding.request_on(holding.shares[0].gpu))
        cause = (
            "was evicted from the GPU: a neighbour needed the memory that it used above its guaranteed "
            f"{guarantee}"
        )
        if self._lose(holding, missing, EventReason.MEMORY_RECLAIMED, cause):
            metrics.RECLAIMED.inc()

    def _sample(self, container_id: str) -> set[int]:
        """Notes which processes are borrowing. Returns those that were, and have lost their context since."""
        with self._sampling:
            if (holding := self._bookings.holding(container_id)) is None:
                return set()
            container = holding.container
            alive = cgroups.processes(container.cgroup)
            listed: set[int] = set()
            borrowers: set[int] = set()
            for gpu in holding.gpus:
                device = self._hardware.device(gpu)
                # In this order, an eviction between the two calls shows as a process gone missing.
                used = device.read_limits(container.cgroup).used or 0
                on_gpu = alive & device.processes().keys()
                listed |= on_gpu
                self._borrowed[container_id, gpu] = max(0, used - holding.request_on(gpu))
                if used > holding.request_on(gpu):
                    borrowers |= on_gpu
            # Only a neighbour can reclaim; without one, the process has closed its context itself.
            has_neighbour = any(len(self._bookings.shares_on(g)) > len(holding.on(g)) for g in holding.gpus)
            missing = (alive & container.borrowers) - listed
            if missing and (has_neighbour or container.id in self._missing_since):
                return missing
            if borrowers != container.borrowers:
                self._bookings.note(container.id, borrowers=frozenset(borrowers))
            return set()

    def _mps_holds(self, holding: Holding) -> bool:
        """Whether the container's MPS is the one that it started under, and well. If not, deals with that."""
        container, share = holding.container, holding.mps_share
        assert share is not None
        instance = self._state.instance_for(share) if self._state else None
        server = self._state.server_for(share) if self._state else None
        hit = server is not None and self._is_hit_by_fault(holding, server.pid)
        if instance == container.mps_instance and not hit:
            return True
        if instance and not (server and server.faulted):
            # Its next CUDA process would silently run without MPS if the server or namespace stayed gone.
            instance = self._mps.restore(share)

        alive = cgroups.processes(container.cgroup)
        lost = {pid for pid in alive if _uses_cuda(pid)}
        if instance and self._has_stale_mount(alive, share):
            lost = alive
        elif share.mode is Mode.TIME_SLICING and not holding.may_borrow:
            # It has its own context and carries on; only reclaim no longer works for it.
            self._bookings.note(container.id, orphaned=container.orphaned or bool(lost))
            lost = set()
        elif share.mode is Mode.SM_SHARING and not hit:
            lost -= {pid for gpu in holding.gpus for pid in self._hardware.device(gpu).mps_clients()}

        what = "server faulted" if hit else "daemon or server stopped"
        if self._lose(holding, lost, EventReason.MPS_LOST, f"lost its connection to MPS when the {what}"):
            metrics.MPS_LOST.inc()
        if instance and not (lost and self._restart):
            self._bookings.note(container.id, mps_instance=instance, borrowers=frozenset())
        return False

    def _is_hit_by_fault(self, holding: Holding, server_pid: int) -> bool:
        if (since := self._faulted_since.get(server_pid)) is None:
            return False
        faults = self._health.application_faults
        blamed = {gpu for gpu, at in faults.copy().items() if at >= since - _FAULT_SECONDS}
        waited = time.monotonic() - since
        return bool(holding.gpus & blamed) or waited > _FAULT_SECONDS * (6 if blamed else 1)

    def _has_stale_mount(self, pids: set[int], share: Share) -> bool:
        """A directory that was deleted and made again stays empty for the container, unnoticed."""
        assert share.mps is not None
        for pid in sorted(pids)[:1]:
            try:
                return not Path(f"/proc/{pid}/root{CONTAINER_PIPE}").samefile(
                    self._mps.layout.pipe / share.mps.directory
                )
            except OSError:
                break
        return False

    def _lose(self, holding: Holding, pids: set[int], reason: str, cause: str) -> bool:
        """Acts once for each process. Returns whether it did."""
        container = holding.container
        reported = self._reported.setdefault(container.id, set())
        if pids <= reported:
            return False
        reported |= pids
        action = "Restarting the container" if self._restart else "It must restart to use the GPU again"
        self._reporter.warn_pod(container.pod, reason, f"Container {container.name} {cause}. {action}")
        if self._restart:
            try:
                self._detach_clients(holding)
            finally:
                cgroups.kill(container.cgroup)
        return True

    def _detach_clients(self, holding: Holding) -> None:
        if self._state and (server := self._state.server_for(holding.shares[0])):
            clients = {pid for gpu in holding.gpus for pid in self._hardware.device(gpu).mps_clients()}
            for pid in clients & cgroups.processes(holding.container.cgroup):
                self._mps.terminate_client(server, pid)


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes() != b""  # A zombie has none.
    except OSError:
        return False


def _uses_cuda(pid: int) -> bool:
    try:
        return b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
