"""The parts of the plugin that owns the node, put together, and the work that they do in the background."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dra_driver.kube import Kube
from dra_driver.names import Mode, pool_name
from dra_driver.repeating import repeat
from kubelet_plugin.claims.locks import ClaimLocks
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.events import Reporter
from kubelet_plugin.hook.server import HookRequest, HookServer
from kubelet_plugin.host import malloc
from kubelet_plugin.host.driver import DriverReplacedError
from kubelet_plugin.host.files import remove_leftovers
from kubelet_plugin.limits.enforcer import Enforcer
from kubelet_plugin.limits.reclaim import ReclaimMonitor
from kubelet_plugin.limits.resizer import Resizer
from kubelet_plugin.monitoring.idle import IdleClocks
from kubelet_plugin.monitoring.idle_reports import IdleReports
from kubelet_plugin.monitoring.owners import Owners
from kubelet_plugin.monitoring.usage import Usage
from kubelet_plugin.mps.control import control_for, server_of
from kubelet_plugin.mps.layout import Layout, MpsDownError
from kubelet_plugin.mps.service import MpsService
from kubelet_plugin.prepare.cdi import CdiStore
from kubelet_plugin.prepare.gpu_settings import GpuSettings
from kubelet_plugin.prepare.preparer import Preparer
from kubelet_plugin.prepare.readiness import Readiness
from kubelet_plugin.prepare.recovery import Recovery
from kubelet_plugin.publish.health import Health
from kubelet_plugin.publish.reconciler import SliceReconciler
from kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

_EVICTION_SECONDS = 1.0
_IDLE_REPORT_SECONDS = 2.0
_RESIZE_SECONDS = 2.0
_SAMPLE_SECONDS = 5.0
_TIDY_SECONDS = 30.0
_ADOPTION_SECONDS = 20.0


class Node:
    def __init__(self, settings: Settings, kube: Kube, hardware: Hardware) -> None:
        """Loads what is stored. The caller must hold the node's lock."""
        state, changed = settings.state_dir, threading.Event()
        layout = Layout.under(state)
        stores = (state / name for name in ("claims", "settings", "idle"))
        for directory in (state, *stores, layout.notes, settings.plugin_dir):
            remove_leftovers(directory)
        self.settings = settings
        self.hardware = hardware
        self.bookings = bookings = ClaimStore(state / "claims", changed.set)
        self.reporter = reporter = Reporter(kube, settings.node_name, bookings.get)
        self.cdi = CdiStore(settings, hardware.root)

        def health_changed() -> None:
            readiness.check_soon()
            changed.set()

        self.health = health = Health(
            state / "health.json",
            hardware,
            bookings,
            reporter,
            settings.health_recovery_seconds,
            health_changed,
            settings.application_xids,
        )
        self.readiness = readiness = Readiness(settings, hardware, self.cdi, health.silent_gpus, changed.set)
        self.mps = mps = MpsService(layout, control_for(hardware.machine.mps_protocol, hardware.root, layout))
        self._follow_mps_daemon()
        self.inventory = inventory = SliceReconciler(
            settings,
            kube,
            hardware,
            bookings,
            reporter,
            health.codes,
            changed,
            readiness.why_not_ready,
            mps.why_unusable,
        )
        self.gpu_settings = GpuSettings(state / "settings", hardware, inventory, bookings)
        self.enforcer = enforcer = Enforcer(hardware, inventory, bookings, mps, reporter)
        readiness.more_checks += [enforcer.check_limits, self.gpu_settings.check_settable]
        self.evictions = ReclaimMonitor(
            hardware,
            bookings,
            mps,
            health,
            reporter,
            restart=settings.restart_evicted,
            on_borrowing=inventory.note_borrowing,
        )
        note_borrowers = partial(self.evictions.note_borrowers, besides="")
        self._resizer = Resizer(kube, inventory, bookings, enforcer, reporter, note_borrowers)
        idle = IdleClocks(state / "idle")
        self.usage = Usage(settings.node_name, hardware, inventory, bookings, enforcer, health, idle)
        self.idle_reports = IdleReports(bookings, idle, reporter.amend_shares, settings.idle_after_seconds)
        self._owners = Owners(self.usage, reporter)
        self.preparer = Preparer(
            kube,
            hardware,
            inventory,
            bookings,
            self.cdi,
            mps,
            self.gpu_settings,
            enforcer,
            reporter,
            ClaimLocks(),
        )
        self.repairs = Recovery(self.preparer)
        self._changed = changed
        self._tended: set[str] = set()

    def start(self, fail: Callable[[BaseException], None]) -> None:
        """`fail` is told of anything that the plugin cannot go on without."""
        self._fail = fail
        HookServer(self.settings.hook_socket, self.admit).start()
        self.reporter.start()
        self.readiness.check()  # Before anything is published. Calls are held until this method returns.
        self._spawn("slices", self.inventory.run)
        self.repairs.rewrite_specs()
        self._spawn("readiness", self.readiness.run)
        self._spawn("exits", self.enforcer.exits.run)
        self._spawn("health", self.health.run)
        self._spawn("reclaim", partial(repeat, self.evictions.check, _EVICTION_SECONDS))
        self._spawn("mps", partial(repeat, self._check_mps, _SAMPLE_SECONDS))
        self._spawn("idle", partial(repeat, self.idle_reports.turn, _IDLE_REPORT_SECONDS))
        self._spawn("tidy", partial(repeat, self._tidy, _TIDY_SECONDS, self.inventory.ledger_read))
        self._spawn(
            "resize", partial(repeat, self._resizer.turn, _RESIZE_SECONDS, self.inventory.top_ups_changed)
        )
        self._spawn("driver", self._follow_driver)

    def admit(self, request: HookRequest) -> None:
        if self.bookings.get(request.claim_uid) is None:
            self.repairs.adopted.wait(_ADOPTION_SECONDS)
        with self.readiness.checking_on_failure():
            share = self.enforcer.admit(request)
        if share.mps:
            self.evictions.note_borrowers(share.gpu, besides=request.container_id)

    def known_devices(self) -> set[tuple[str, str, str]]:
        """(GPU, pool, device) for all that is offered, and all that claims still hold."""
        node = self.settings.node_name
        offers = self.inventory.offers.items()
        offered = {(gpu, pool_name(node, gpu), name) for gpu, offer in offers for name in offer.device_names}
        return offered | {
            (s.gpu, s.pool, s.device) for record in self.bookings.records() for s in record.shares
        }

    def _tidy(self) -> None:
        self.repairs.rewrite_specs(only_missing=True)
        self.hardware.remove_stale_scratch_cgroups()
        # What follows would harm a claim that runs without a record, so it needs the API server.
        self.repairs.adopt_running_claims()
        self.repairs.release_abandoned()
        self._stop_unused_servers()

    def _follow_driver(self) -> None:
        while self.hardware.root.is_current():
            # A thread for each GPU, so that one that hangs holds up no other.
            for gpu in self.hardware.devices.keys() - self._tended:
                self._tended.add(gpu)
                self._spawn(f"upkeep {gpu}", partial(repeat, partial(self._tend, gpu), _SAMPLE_SECONDS))
            malloc.give_back_free_pages()
            time.sleep(_SAMPLE_SECONDS)
        raise DriverReplacedError()

    def _follow_mps_daemon(self) -> bool:
        """Whether the protocol has changed. An older supervisor may start a legacy daemon on a v3 driver."""
        hardware, layout = self.hardware, self.mps.layout
        try:
            protocol = layout.protocol()
        except MpsDownError:
            return False
        if hardware.machine.mps_protocol in (None, protocol):
            return False
        log.warning("the running MPS daemon has protocol %d, so the plugin now uses that too", protocol)
        self.mps.use(control_for(protocol, hardware.root, layout))
        hardware.machine = replace(hardware.machine, mps_protocol=protocol)
        return True

    def _check_mps(self) -> None:
        if self._follow_mps_daemon():
            self._changed.set()
        offered = self.inventory.current_offers(_ADOPTION_SECONDS)
        offers = {name: offer for name, offer in offered.items() if not offer.gpu.mig}
        down = self.health.silent_gpus() | self.readiness.without_cuda()
        well = offers.keys() - down - self.health.codes().keys()
        if self.mps.check(offers.values(), {gpu for gpu in well if not self.inventory.mode_of(gpu)}, down):
            self._changed.set()

    def _tend(self, gpu: str) -> None:
        if gpu not in self.hardware.devices:  # Its GPU's MIG layout has changed, and may change back.
            return
        charged = self.enforcer.verify_all(gpu)
        self.usage.sample(gpu, charged)
        self._owners.tell(gpu)
        self.gpu_settings.settle(gpu)

    def _stop_unused_servers(self) -> None:
        def in_use() -> set[str]:
            shares = (share for record in self.bookings.records() for share in record.shares)
            return {server_of(share.mps) for share in shares if share.mps and share.mode is Mode.SM_SHARING}

        if self.mps.state(with_servers=False):
            self.mps.stop_unused_servers(in_use)

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._fail(error)

        threading.Thread(target=guarded, name=name, daemon=True).start()
