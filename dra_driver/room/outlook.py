"""The cluster as it will be once the pods that are ending have gone, and every hold has been honoured.

Planning on this, and not on the cluster as it is, keeps a second plan from evicting for room that is already
coming free, and from counting on room that a first plan has promised.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from dra_driver.claim_specs import requests_of
from dra_driver.cluster.disruption_budgets import DisruptionBudget
from dra_driver.cluster.fitting import BrokenSelectorError, UndecidedError
from dra_driver.cluster.holds import Booking, Hold, Reason
from dra_driver.cluster.needs import Need, needs_of
from dra_driver.cluster.node_filters import NodeFilter, Volumes, lacking, other_objection
from dra_driver.cluster.pods import Pod, PodSpec
from dra_driver.cluster.snapshot import ClaimSummary, Gpu, Node, Snapshot
from dra_driver.room.bookings import fitter_for, has_room, with_booking, without
from dra_driver.room.idle_pods import IdleSpell, past_their_timeouts
from dra_driver.room.settings import RoomSettings

# A pod that outlasts its grace period by this much is stuck, and its room is not counted on.
OVERDUE_SECONDS = 120


def is_ending(pod: Pod, now: float) -> bool:
    return pod.ends_by is not None and now < pod.ends_by + OVERDUE_SECONDS


def once_ended(node: Node, snapshot: Snapshot, now: float, victims: Iterable[str] = ()) -> Node:
    """`node` without its pods that are ending, and without `victims`."""
    pods = snapshot.pods
    gone = {pod.uid for pod in node.pods if pod.ends_by and is_ending(pod, now)}.union(
        victims, (uid for gpu in node.gpus for s in gpu.shares for uid in s.pod_uids if uid not in pods)
    )
    # A slice goes on showing the mode of tenants that have just left.
    if any(gpu.mode for gpu in node.gpus if not gpu.shares):
        node = replace(node, gpus=tuple(gpu.holding(gpu.shares) for gpu in node.gpus))
    return without(node, gone) if gone else node


def claims_of(pod: Pod, snapshot: Snapshot) -> dict[str, ClaimSummary] | None:
    """By the name that the pod gives each. None while one is missing."""
    found = {each.name: snapshot.claims.get(f"{pod.namespace}/{each.claim}") for each in pod.claims}
    usable = {name: claim for name, claim in found.items() if claim and not claim.is_deleted}
    return usable if len(usable) == len(found) else None


def needs_from(claims: dict[str, ClaimSummary], snapshot: Snapshot) -> list[Need] | None:
    """None unless gpufrac alone can allocate these claims, and a node would prepare them."""
    needs = []
    for name, claim in claims.items():
        devices = json.loads(claim.devices)
        ours = list(needs_of(name, devices, snapshot.classes))
        if len(ours) != len(requests_of({"devices": devices})):
            return None
        needs += ours
    asks = [ask for need in needs for ask in need.options]
    usable = all(ask.device_class in snapshot.classes and ask.config and not ask.unusual for ask in asks)
    return needs if usable else None


class Outlook:
    def __init__(
        self, snapshot: Snapshot, settings: RoomSettings, now: float, spared: Set[str] = frozenset()
    ) -> None:
        """`spared` has the UIDs of pods that are not to be evicted."""
        self.snapshot, self.settings, self.now, self.spared = snapshot, settings, now, spared
        self.nodes = {node.name: once_ended(node, snapshot, now) for node in snapshot.nodes}
        # The priority below which each GPU is kept for a pod that may evict nobody.
        self.kept_from: dict[str, int] = {}
        # The GPUs that the scheduler cannot use, because of any hold.
        self._closed: set[str] = set()
        self.disruptions_allowed = {each.title: each.allowed for each in snapshot.disruption_budgets}
        self.booked_claims: set[str] = set()
        self._arriving: list[Pod] = []
        # The pods that plans have yet to evict, and the GPUs of those plans.
        self._doomed: list[Pod] = []
        self._unsettled: set[str] = set()
        self._held: Counter[str] | None = None
        for hold in snapshot.holds:
            self.honour(hold)

    def honour(self, hold: Hold) -> None:
        """Takes in one more hold."""
        self._closed.update(hold.pools)
        if hold.reason is Reason.WAITING:
            priority = max((each.priority for each in hold.bookings), default=0)
            self.kept_from |= {pool: max(priority, self.kept_from.get(pool, priority)) for pool in hold.pools}
        else:
            self.book(hold)

    def book(self, hold: Hold) -> None:
        """Takes out its victims and puts in its pods."""
        self._held = None
        for victim in hold.victims:
            if (pod := self.snapshot.pods.get(victim.uid)) and pod.node in self.nodes and not pod.ends_by:
                self.nodes[pod.node] = without(self.nodes[pod.node], {pod.uid})
                self._doomed.append(pod)
                self._unsettled.update(hold.pools)
                for budget in self.budgets_of(pod):
                    self.disruptions_allowed[budget.title] -= budget.counts(pod)
        for booking in hold.bookings:
            if (pod := self._arrival(booking)) and booking.node in self.nodes:
                self.nodes[booking.node] = with_booking(self.nodes[booking.node], booking, pod)
                self._arriving.append(pod)
                self.booked_claims.update(f"{booking.namespace}/{claim}" for claim in booking.claims)

    def is_free_now(self, hold: Hold) -> bool:
        """Whether the scheduler could give the hold's pod that room at this moment, with no help."""
        assert hold.waiter
        node = next(each for each in self.snapshot.nodes if each.name == hold.waiter.node)
        return self._closed.isdisjoint(hold.pools) and has_room(node, hold.waiter)

    def rests_on_another_plan(self, hold: Hold) -> bool:
        """Whether `hold` may count on evictions that have not been made, and can still be called off."""
        own = {each.uid for each in hold.victims}
        for booking in hold.bookings:
            node = without(self.nodes[booking.node], own)
            doomed = [pod for pod in self._doomed if pod.node == node.name]
            if doomed and lacking(replace(node, pods=(*node.pods, *doomed)), booking.requests):
                return True
        return not self._unsettled.isdisjoint(hold.pools)

    def held(self, namespace: str) -> int:
        """The GPU memory that is allocated to it, or booked for it."""
        if self._held is None:
            self._held = Counter()
            for share in (each for node in self.nodes.values() for gpu in node.gpus for each in gpu.shares):
                self._held[share.namespace] += share.memory or 0
        return self._held[namespace]

    def left_of_budget(self, namespace: str) -> float:
        account = (self.snapshot.teams.accounts or {}).get(namespace)
        return account.budget.memory - self.held(namespace) if account else math.inf

    def left_of_guarantee(self, namespace: str) -> int | None:
        """Negative for what it has borrowed. None without a guarantee, and 0 with one that cannot be read."""
        if (guarantee := self.snapshot.teams.guarantees.get(namespace)) is None:
            return None
        return 0 if guarantee.problem else guarantee.memory - self.held(namespace)

    def budgets_of(self, pod: Pod) -> list[DisruptionBudget]:
        return [each for each in self._budgets_by_namespace.get(pod.namespace, ()) if each.covers(pod)]

    def is_open_to(self, pod: Pod, gpu: Gpu, *, by_guarantee: bool = False) -> bool:
        """Whether room may be made for `pod` on `gpu`: no reserved tier or waiting pod's hold forbids it."""
        # Once it is empty, one with a pending change takes a shape that `pod` may not fit.
        if not (published := gpu.published) or published.closed or gpu.pending_change:
            return False
        if published.reserved and pod.namespace not in self.snapshot.teams.reservations.get(
            published.tier, ()
        ):
            return False
        return by_guarantee or pod.priority >= self.kept_from.get(gpu.pool, pod.priority)

    def waiting(self) -> list[Pod]:
        """The pods that wait and have no room booked, in the order in which the scheduler takes them."""
        holds = (hold for hold in self.snapshot.holds if hold.reason is not Reason.WAITING)
        served = {booking.uid for hold in holds for booking in hold.bookings}
        pods = (pod for pod in self.snapshot.pods.values() if pod.unschedulable and pod.uid not in served)
        return sorted((pod for pod in pods if pod.is_waiting), key=lambda p: (-p.priority, p.since, p.uid))

    def likeness(self, pod: Pod) -> object:
        """Equal for waiting pods of which either gets a plan if the other does."""
        claims = [self.snapshot.claims.get(f"{pod.namespace}/{each.claim}") for each in pod.claims]
        return (
            (pod.namespace, pod.priority, pod.spec, pod.volumes, self.settings.includes(pod)),
            tuple(each and (each.devices, each.is_allocated, each.node, each.is_deleted) for each in claims),
            tuple(pod.labels.items()) if pod.spec.affinity or self._repelling else (),
            other_objection(pod) is None,
        )

    def lacking_for(self, pod: Pod, node: Node) -> dict[str, int]:
        """Of the node's CPU, RAM and the like, less what the scheduler keeps there for pods that go first."""
        counted = {pod.uid, *(each.uid for each in self._arriving)}
        ahead = (
            each
            for each in self._nominated
            if each.nominated_to == node.name and each.priority >= pod.priority and each.uid not in counted
        )
        return lacking(replace(node, pods=(*node.pods, *ahead)), pod.spec.requests)

    def has_a_rival(self, pod: Pod, node: Node) -> bool:
        """Whether the node has the CPU and RAM for another waiting pod, but not for both."""
        with_pod = replace(node, pods=(*node.pods, pod))
        return any(
            lacking(with_pod, spec.requests) and not lacking(node, spec.requests)
            for spec, uids in self._waiting_by_spec.items()
            if uids != {pod.uid}
        )

    def shuts_out_an_equal(self, hold: Hold) -> bool:
        """Whether a hold for a pod that may evict nobody is in the way of one with at least its priority.

        Most such pods pass, since room is booked for them. This looks at those that are never planned for.
        """
        assert hold.waiter
        node = self.nodes.get(hold.waiter.node)
        for pod in self.waiting():
            if not node or pod.priority < hold.waiter.priority:
                break
            if (self.settings.includes(pod) and not other_objection(pod)) or self.lacking_for(pod, node):
                continue
            needs = needs_from(claims_of(pod, self.snapshot) or {}, self.snapshot) or []
            fitter = fitter_for(pod, needs)
            with suppress(UndecidedError, BrokenSelectorError):
                placement = next(fitter.placements(node), ()) if needs and fitter.is_open(node) else ()
                if any(each.gpu.pool in hold.pools for each in placement):
                    return True
        return False

    def node_filter(self, pod: Pod, volumes: Volumes) -> NodeFilter:
        others = self._bound if _minds_others(pod.spec) else self._repelling
        return NodeFilter(pod, [*others, *self._arriving], self.snapshot, volumes)

    @cached_property
    def lowest_priority(self) -> float:
        """Among the pods that have claims, whether they run or wait."""
        return min((pod.priority for pod in self.snapshot.pods.values() if pod.claims), default=math.inf)

    @cached_property
    def idle(self) -> dict[str, IdleSpell]:
        """The pods that are past their idle timeouts, by UID."""
        return past_their_timeouts(self.snapshot, self.now)

    @cached_property
    def _repelling(self) -> Sequence[Pod]:
        return [pod for pod in self._bound if pod.spec.anti_affinity]

    @cached_property
    def _waiting_by_spec(self) -> dict[PodSpec, set[str]]:
        found = defaultdict(set)
        for pod in self.waiting():
            found[pod.spec].add(pod.uid)
        return found

    @cached_property
    def _nominated(self) -> Sequence[Pod]:
        pods = self.snapshot.pods.values()
        return [pod for pod in pods if pod.nominated_to and not (pod.node or pod.ends_by)]

    @cached_property
    def _bound(self) -> Sequence[Pod]:
        return [pod for pod in self.snapshot.pods.values() if pod.node]

    @cached_property
    def _budgets_by_namespace(self) -> dict[str, list[DisruptionBudget]]:
        found = defaultdict(list)
        for each in self.snapshot.disruption_budgets:
            found[each.namespace].append(each)
        return found

    def _arrival(self, booking: Booking) -> Pod | None:
        """The pod that is to come, or None if it has come or never will."""
        if booking.uid:
            pod = self.snapshot.pods.get(booking.uid)
            return replace(pod, node=booking.node) if pod and not (pod.node or pod.ends_by) else None
        like = self.snapshot.pods.get(booking.replaces)
        spec, labels = (like.spec, like.labels) if like else (PodSpec({}, booking.requests), {})
        return Pod("", booking.namespace, booking.name, spec, labels, booking.node)


def _minds_others(spec: PodSpec) -> bool:
    return bool(spec.affinity or spec.anti_affinity or spec.host_ports)
