"""What the node offers right now, and the loop that keeps its slices saying so."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from dra_driver.approvals import Approval, Ledger, lease_name, read_ledger
from dra_driver.cordons import read_cordons
from dra_driver.devices import GPU_INDEX, GPU_UUID, PENDING_CHANGE, POLICY_PROBLEM, Withheld, WithheldReason
from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from dra_driver.kube import LEASES, NODES, ApiError, Json, Kube
from dra_driver.mig import is_instance, stood_in_place_of
from dra_driver.names import Mode
from dra_driver.watching import Watcher
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.devices.discovery import Gpu, Hardware, Machine, gpu_name
from kubelet_plugin.devices.offers import Offer, Shape, make_offer
from kubelet_plugin.events import YIELD_SECONDS, Reporter
from kubelet_plugin.publish.closing import closure, pending_change, with_coming_tier
from kubelet_plugin.publish.health import REPARTITIONED
from kubelet_plugin.publish.publisher import ECHO_SECONDS, Features, Publisher
from kubelet_plugin.publish.reconfigure import PolicyReader, Shapes
from kubelet_plugin.publish.slices import describe_devices
from kubelet_plugin.publish.withheld import Notices, needs_repair
from kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

_POLICY_SECONDS = 2.0
_SYNC_SECONDS = 10.0
# Gates change only when an API server restarts, which a broken watch usually shows sooner than this.
_FEATURES_SECONDS = 600.0


@dataclass(frozen=True)
class _Node:
    uid: str
    labels: Mapping[str, str]
    cordons: Mapping[str, str]


class SliceReconciler:
    def __init__(
        self,
        settings: Settings,
        kube: Kube,
        hardware: Hardware,
        bookings: ClaimStore,
        reporter: Reporter,
        faults: Callable[[], Mapping[str, str]],
        wake: threading.Event,
        readiness: Callable[[str], Withheld | None] = lambda _: None,
        unusable_modes: Callable[[str], Mapping[Mode, str]] = lambda _: {},
    ) -> None:
        # Why the node offers nothing, if that is for a fault.
        self.problem: str | None = None
        self._readiness = readiness
        self._unusable_modes = unusable_modes
        self._notices = Notices(settings.node_name, reporter)
        self._settings = settings
        self._hardware = hardware
        self._bookings = bookings
        self._reporter = reporter
        self._faults = faults
        self._wake = wake
        self._shaped = threading.Event()
        self._policy = PolicyReader(settings, reporter)
        self._shapes = Shapes(settings.shapes_file)
        self._features: Features | None = None
        self._features_due = 0.0
        self._publisher = Publisher(kube, settings.node_name, wake.set, self._probe_again)
        self._approved_modes: dict[str, Mode] = {}
        self._taken: Mapping[str, int] = {}
        # Set whenever the Lease has been read afresh, as after an outage of the API server.
        self.ledger_read = threading.Event()
        self.top_ups_changed = threading.Event()
        self._top_ups: Mapping[str, Approval] = {}
        self._node = Watcher(
            kube,
            NODES.path(),
            _read_node,
            lambda *_: wake.set(),
            fieldSelector=f"metadata.name={settings.node_name}",
        )
        self._lease = Watcher(
            kube,
            LEASES.path(settings.namespace),
            _read_lease,
            self._ledger_changed,
            on_list=self.ledger_read.set,
            fieldSelector=f"metadata.name={lease_name(settings.node_name)}",
        )
        self.offers = self._make_offers(hardware.machine)
        if self.offers:
            self._shaped.set()

    def current_offers(self, wait: float) -> Mapping[str, Offer]:
        if not self._shaped.wait(wait):
            raise GpufracError("the plugin has not yet been able to read its Node from the API server")
        return self.offers

    def mode_of(self, gpu: str) -> Mode | None:
        """An approved allocation comes first: a prepared claim of another mode is then on its way out."""
        return self._approved_modes.get(gpu) or self._bookings.mode_of(gpu)

    def note_borrowing(self, taken: Mapping[str, int]) -> None:
        """`taken` is what is booked or borrowed of each GPU that has a borrower."""
        if taken != self._taken:
            self._taken = taken
            self._wake.set()

    def approved_claims(self) -> Mapping[str, Approval]:
        """Every claim that is allocated on this node, prepared or not, by UID. Raises GpufracError."""
        if not self._lease.synced.wait(_SYNC_SECONDS):
            raise GpufracError("the plugin has not yet been able to read its Lease from the API server")
        claims = next(iter(self._lease.snapshot().values()), Ledger()).claims
        return {uid: each for uid, each in claims.items() if not each.top_up}

    def top_ups(self, wait: float = 0) -> Mapping[str, Approval]:
        """Those that are allocated on this node, by UID. None are known until the Lease has been read."""
        self._lease.synced.wait(min(wait, _SYNC_SECONDS))
        return self._top_ups

    def run(self) -> None:
        """Never returns. Raises GpufracError if the node has nothing that it could safely offer."""
        watchers = (self._publisher.watcher, self._node, self._lease)
        for watcher in watchers:
            watcher.start()
        while not all(watcher.synced.wait(_SYNC_SECONDS) for watcher in watchers):
            log.warning("publishing nothing until the API server answers")
        while True:
            self._wake.clear()
            try:
                settled = self._reconcile()
            except ApiError as error:
                log.warning("cannot publish the node's GPUs: %s", error)
                settled = False
            idle = _POLICY_SECONDS if self._settings.policy else _FEATURES_SECONDS
            self._wake.wait(idle if settled else ECHO_SECONDS)
            time.sleep(YIELD_SECONDS)

    def _reconcile(self) -> bool:
        node = self._node.get(self._settings.node_name)
        if node is None:
            raise ApiError(404, f"there is no Node {self._settings.node_name}: check --node-name")
        features = self._current_features()
        machine = self._hardware.machine
        fallback = None if features.consumable_capacity else self._settings.fallback_slots
        wanted = {
            gpu: Shape(sharing, None if sharing.replicas or is_instance(gpu) else fallback)
            for gpu, sharing in self._policy.sharing(machine, node.labels).items()
        }
        self._shapes.move_towards(wanted, lambda gpu: self.mode_of(gpu) is not None)
        if self._policy.problem and not self._shapes.current:
            raise GpufracError(self._policy.problem)
        self.offers = self._make_offers(machine)
        self._shaped.set()

        faults = self._faults()
        withheld = self._not_found(faults) | {
            name: why
            for name in machine.gpus
            if (why := self._why_withheld(name, features, faults.get(name)))
        }
        devices = {}
        for gpu in [name for name in self.offers if name not in withheld]:
            # `offers` keeps every mode, since claims that are already allocated are planned with it.
            offer = self.offers[gpu]
            if unusable := self._unusable_modes(gpu):
                withheld[gpu] = Withheld(WithheldReason.MPS, next(iter(unusable.values())))
                offer = self._make_offer(offer.gpu, offer.shape, unusable) or offer
            if closed := closure(offer.shape, wanted.get(gpu), node.cordons.get(gpu)):
                withheld[gpu], offer = closed, with_coming_tier(offer, wanted.get(gpu))
            if offer.modes:
                devices[gpu] = describe_devices(
                    machine, offer, self.mode_of(gpu), faults.get(gpu), self._taken.get(gpu)
                )
        self._notices.update(withheld)
        broken = (why.message for why in withheld.values() if needs_repair(why))
        self.problem = None if devices or self._shapes.withdrawn else next(broken, None)
        notes = {gpu: self._notes(gpu, wanted.get(gpu), gpu in devices) for gpu in {*devices, *withheld}}
        if not self._publisher.publish(node.uid, devices, withheld, notes):
            return False
        self._shapes.saw_published()
        return not self._shapes.withdrawn

    def _notes(self, gpu: str, wanted: Shape | None, is_described: bool) -> dict[str, str]:
        found = None if is_described else self._hardware.machine.gpus.get(gpu)
        notes = {
            GPU_INDEX: found and str(found.description.index),
            GPU_UUID: found and found.uuid,
            PENDING_CHANGE: is_described and wanted and pending_change(self._shapes.current[gpu], wanted),
            POLICY_PROBLEM: self._policy.problem,
        }
        return {key: text for key, text in notes.items() if isinstance(text, str) and text}

    def _not_found(self, faults: Mapping[str, str]) -> dict[str, Withheld]:
        """The GPUs that discovery left out, and those that are known only because they faulted."""
        left_out, found = self._hardware.left_out, self._hardware.machine.gpus
        nameless = [index for index, each in left_out.items() if each.uuid is None]
        withheld: dict[str, Withheld] = {}
        divided = {gpu.description.uuid for gpu in found.values() if gpu.mig}
        for each in left_out.values():
            if each.uuid and each.uuid not in divided:
                withheld[gpu_name(each.uuid, {*found, *withheld})] = each.why
        for name in sorted(faults.keys() - withheld.keys() - found.keys()):
            if self._hardware.is_repartitioned(name):
                withheld[name] = Withheld(WithheldReason.UNHEALTHY, REPARTITIONED)
                continue
            withheld[name] = Withheld(WithheldReason.UNHEALTHY, "the NVIDIA driver no longer shows it")
            nameless = nameless[1:]  # It is one of those, and must not count twice.
        return withheld | {f"index-{index}": left_out[index].why for index in nameless}

    def _why_withheld(self, gpu: str, features: Features, fault: str | None) -> Withheld | None:
        offer = self.offers.get(gpu)
        if gpu in self._shapes.withdrawn:
            return Withheld(WithheldReason.RECONFIGURING, "a new sharing policy is being applied to it")
        if offer is None:
            message = "the node's policy excludes it, or keeps all its memory as headroom"
            return Withheld(WithheldReason.EXCLUDED, message)
        if why := self._why_not_isolated(offer.gpu):
            return why
        if fault and not features.device_taints:
            return Withheld(WithheldReason.UNHEALTHY, f"it has the fault {fault}: see the node's events")
        if offer.slots is None and not features.consumable_capacity:
            # With the gate off, a shareable device would go to the next claim whole.
            message = "the DRAConsumableCapacity gate is off, and it becomes slots only once it is idle"
            return Withheld(WithheldReason.FEATURE_GATE, message)
        if not offer.modes:
            message = "it can enforce none of the modes that the policy allows: run `gpufrac doctor --node`"
            return Withheld(WithheldReason.NO_MODE, message)
        return self._readiness(gpu)

    def _why_not_isolated(self, gpu: Gpu) -> Withheld | None:
        if gpu.mig and gpu.mig.shares_memory:
            message = "it shares its memory with other compute instances: give each GPU instance only one"
            return Withheld(WithheldReason.MIG, message)
        if not self._hardware.with_mig:
            return None
        claimed = {*self._approved_modes, *(name for each in self._bookings.records() for name in each.gpus)}
        for former in sorted(claimed - self._hardware.machine.gpus.keys()):
            if stood_in_place_of(former, gpu.name):
                message = (
                    f"a pod still has the device files of {former}, the MIG instance that it replaced: "
                    "delete that pod"
                )
                return Withheld(WithheldReason.STILL_OPEN, message)
        return None

    def _make_offers(self, machine: Machine) -> dict[str, Offer]:
        shapes = self._shapes.current
        offers = (self._make_offer(gpu, shapes[name]) for name, gpu in machine.gpus.items() if name in shapes)
        return {offer.gpu.name: offer for offer in offers if offer}

    def _make_offer(self, gpu: Gpu, shape: Shape, without: Collection[Mode] = ()) -> Offer | None:
        machine, unenforced = self._hardware.machine, self._settings.allow_unenforced
        return make_offer(machine, gpu, shape, allow_unenforced=unenforced, withheld=without)

    def _current_features(self) -> Features:
        if self._features is None or time.monotonic() >= self._features_due:
            features = self._publisher.probe_features()
            if not features.consumable_capacity and (self._features is None or self._features != features):
                self._reporter.tell_node(
                    EventReason.CONSUMABLE_CAPACITY_OFF,
                    "The API server drops consumable capacity, because its DRAConsumableCapacity gate is "
                    f"off. Each GPU is published as {self._settings.fallback_slots} equal slots instead",
                )
            self._features, self._features_due = features, time.monotonic() + _FEATURES_SECONDS
        return self._features

    def _probe_again(self) -> None:
        self._features_due = 0.0
        self._wake.set()

    def _ledger_changed(self, key: str, old: Ledger | None, new: Ledger | None) -> None:
        if (modes := new.modes() if new else {}) != self._approved_modes:
            self._approved_modes = modes
            self._wake.set()
        top_ups = {uid: each for uid, each in new.claims.items() if each.top_up} if new else {}
        if top_ups != self._top_ups:
            self._top_ups = top_ups
            self.top_ups_changed.set()


def _read_node(node: Json) -> _Node:
    return _Node(node["metadata"]["uid"], node["metadata"].get("labels", {}), read_cordons(node))


def _read_lease(lease: Json) -> Ledger | None:
    try:
        return read_ledger(lease)
    except GpufracError as error:
        log.error("%s", error)
        return None
