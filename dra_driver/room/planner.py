"""Turns a waiting pod into a hold: where it is to run, and who has to go for that."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.cluster.fitting import BrokenSelectorError, Placed, Placement, UndecidedError, amount_on
from dra_driver.cluster.holds import Booking, Hold, Reason, Victim, hold_name
from dra_driver.cluster.node_filters import Volumes, lacking, other_objection
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Gpu, Node
from dra_driver.room.bookings import booking_for, find_booked, fitter_for, with_booking, without
from dra_driver.room.bounds import least_cost
from dra_driver.room.grounds import Grounds, for_loss, for_move, for_waiting, reason_of
from dra_driver.room.moves import Rehousing
from dra_driver.room.outlook import OVERDUE_SECONDS, Outlook, claims_of, needs_from
from dra_driver.room.victims import (
    NOTHING,
    Amounts,
    Candidate,
    Cost,
    Effort,
    ExhaustedError,
    Key,
    Kind,
    Search,
    Victims,
    candidates_on,
    cost_of,
)

# How long a hold lasts for a pod that may evict nobody. The leader renews it while the pod waits.
WAITING_SECONDS = 300

# How long a search looks for a plan, and then for a cheaper one. A step takes about 30 µs.
_STEPS_TO_FIND, _STEPS_TO_IMPROVE = 12_000, 1_500
_STEPS_A_NODE = 15


class Obstacle(Enum):
    """What keeps a plan from being made."""

    # These rule out any plan.
    NOT_OURS = auto()
    CLAIMS = auto()
    SCHEDULER = auto()
    VOLUME = auto()
    # These rule out some plans. `explain` has one ignored at a time, to learn which is in the way.
    BUDGET = auto()
    DISRUPTION_BUDGET = auto()
    GUARANTEE = auto()
    REPLACEMENT = auto()
    RESOURCES = auto()
    NODE = auto()


@dataclass(frozen=True)
class _Terms:
    """What one search may do."""

    grounds: Grounds
    # The most GPU memory that the pod may get.
    most_memory: float
    by_guarantee: bool = False
    rehousing: Rehousing | None = None
    evicts: bool = True


class Planner:
    """For one pod on one outlook. Each of its plans is None if there is none, or none is certain to work."""

    def __init__(
        self,
        outlook: Outlook,
        pod: Pod,
        volumes: Volumes,
        *,
        within: Hold | None = None,
        ignoring: Set[Obstacle] = frozenset(),
    ) -> None:
        """`within` confines it to the GPUs and the victims of an earlier plan."""
        self._outlook, self._pod, self._volumes = outlook, pod, volumes
        self._within, self._ignoring = within, ignoring
        claims = claims_of(pod, outlook.snapshot) or {}
        self._tied_to = {claim.node for claim in claims.values() if claim.is_allocated}
        # The scheduler itself writes the claim for an extended resource, and only once the pod fits.
        unallocated = {name: claim for name, claim in claims.items() if name and not claim.is_allocated}
        self._needs = needs_from(unallocated, outlook.snapshot) or []
        self._fitter = fitter_for(pod, self._needs)
        self._filter = outlook.node_filter(pod, volumes)
        self._budget = math.inf if Obstacle.BUDGET in ignoring else outlook.left_of_budget(pod.namespace)
        self._best: tuple[Cost, Hold] | None = None
        self._effort = Effort(0)
        self._wanted_more = False

    @property
    def obstacle(self) -> Obstacle | None:
        """What rules out any plan."""
        names = [f"{self._pod.namespace}/{each.claim}" for each in self._pod.claims]
        tests = {
            Obstacle.NOT_OURS: not self._outlook.settings.includes(self._pod),
            Obstacle.VOLUME: self._volumes.missing,
            # A claim that it shares may be getting its room through another pod.
            Obstacle.CLAIMS: not self._needs or not self._outlook.booked_claims.isdisjoint(names),
            Obstacle.SCHEDULER: other_objection(self._pod),
        }
        return next((obstacle for obstacle, holds in tests.items() if holds), None)

    def cheapest(self, *, losses: bool = True, moves: bool = False) -> Hold | None:
        """It has no victims if there is room, or soon will be."""
        self._best = None
        outlook, pod = self._outlook, self._pod
        may_evict = pod.spec.may_preempt
        guaranteed = outlook.left_of_guarantee(pod.namespace) or 0

        def by(guarantee: bool) -> Grounds:
            grounds = for_loss(
                outlook,
                pod,
                by_guarantee=guarantee,
                heed_guarantees=Obstacle.GUARANTEE not in self._ignoring,
                heed_replacements=Obstacle.REPLACEMENT not in self._ignoring,
            )
            return grounds if losses and may_evict else lambda pod: None

        self._wanted_more = guaranteed <= 0
        if guaranteed > 0:
            self._search(_Terms(by(guarantee=True), min(self._budget, guaranteed), by_guarantee=True))
        if self._wanted_more:
            self._search(_Terms(by(guarantee=False), self._budget))
        if moves and may_evict and not (self._best and self._best[0] == NOTHING):
            rehousing = Rehousing(outlook, self._may_use)
            if rehousing.movable:
                grounds = for_move(outlook, pod, rehousing.movable)
                self._search(_Terms(grounds, self._budget, rehousing=rehousing))
        return self._best[1] if self._best else None

    def place_to_wait(self) -> Hold | None:
        """For a pod that may evict nobody: where the fewest pods have to end by themselves."""
        self._best = None
        self._search(_Terms(for_waiting, self._budget, evicts=False))
        return self._best[1] if self._best else None

    def tempting_pools(self) -> Iterator[str]:
        """GPUs with room for the pod, on nodes whose CPU or RAM the scheduler could get by preempting.

        It may not have seen that room yet. Our evictions would have it look again, and be for nothing.
        """
        pod = self._pod
        for node in self._outlook.nodes.values():
            if not (lacking(node, pod.spec.requests) and self._admits(node)):
                continue
            staying = tuple(each for each in node.pods if each.priority >= pod.priority)
            if lacking(replace(node, pods=staying), pod.spec.requests):
                continue
            with suppress(UndecidedError, BrokenSelectorError):
                if next(self._fitter.placements(node), None):
                    yield from (gpu.pool for gpu in node.gpus if gpu.free)

    def _search(self, terms: _Terms) -> None:
        if self.obstacle:
            return
        if self._within and terms.evicts:
            listed, given = {each.uid for each in self._within.victims}, terms.grounds
            terms = replace(terms, grounds=lambda pod: given(pod) if pod.uid in listed else None)
        self._effort = Effort(_STEPS_TO_FIND)
        with suppress(ExhaustedError):
            for least, _, node, gpus in sorted(self._prospects(terms), key=lambda each: each[:2]):
                if self._best and least >= self._best[0]:
                    return
                self._effort.spend(_STEPS_A_NODE + len(node.pods) // 2)
                with suppress(UndecidedError, BrokenSelectorError):
                    self._explore(node, {gpu.pool for gpu in gpus}, terms)

    def _prospects(self, terms: _Terms) -> Iterator[tuple[Cost, str, Node, list[Gpu]]]:
        """Each node that might do, with the least that it would cost and the GPUs that the pod may use."""
        needs = max(self._fitter.apart(), key=len, default=[]) or self._needs[:1]
        wants = {(ask.mode, ask.memory) for need in needs for ask in need.options}
        for node in self._outlook.nodes.values():
            if self._admits(node):
                gpus = [gpu for gpu in node.gpus if self._is_open(gpu, terms)]
                if least := least_cost(gpus, wants, len(needs), terms.grounds, self._outlook.snapshot.pods):
                    yield least, node.name, node, gpus

    def _admits(self, node: Node) -> bool:
        if self._tied_to and self._tied_to != {node.name}:
            return False
        return self._fitter.is_open(node) and (Obstacle.NODE in self._ignoring or self._filter.admits(node))

    def _may_use(self, gpu: Gpu) -> bool:
        return not self._within or gpu.pool in self._within.pools

    def _is_open(self, gpu: Gpu, terms: _Terms) -> bool:
        # Two pods that wait for the same GPU's tenants would only wait for each other.
        if not terms.evicts and self._outlook.kept_from.get(gpu.pool) == self._pod.priority:
            return False
        return self._outlook.is_open_to(self._pod, gpu, by_guarantee=terms.by_guarantee) and self._may_use(
            gpu
        )

    def _explore(self, node: Node, pools: Set[str], terms: _Terms) -> None:
        """Fits the pod to the node as if all that may go had gone, and then sees who really has to."""
        short_of = {} if Obstacle.RESOURCES in self._ignoring else self._outlook.lacking_for(self._pod, node)
        # The scheduler stops at a node's first objection, so it has not judged the rest.
        unjudged = self._pod.spec.must_spread or self._volumes.need_the_scheduler
        if short_of and unjudged and Obstacle.NODE not in self._ignoring:
            return
        heeds_disruptions = terms.evicts and Obstacle.DISRUPTION_BUDGET not in self._ignoring
        uses = disruptions_in(self._outlook) if heeds_disruptions else lambda pod: {}
        candidates = candidates_on(node, terms.grounds, uses, self._filter.partners)
        heeds_guarantees = terms.evicts and not terms.rehousing and Obstacle.GUARANTEE not in self._ignoring
        limits = limits_on(self._outlook, candidates, self._pod.namespace if heeds_guarantees else None)
        emptied = without(node, _uids(candidates))
        emptied = replace(emptied, gpus=tuple(gpu for gpu in emptied.gpus if gpu.pool in pools))

        def victims_for(placed: Placement, accept: Callable[[Victims], bool]) -> Victims | None:
            if sum(amount_on(each.ask, each.gpu) for each in placed) > terms.most_memory:
                self._wanted_more = True
                return None
            short = {(Kind.RESOURCE, name): n for name, n in short_of.items()} | _short_of_gpus(node, placed)
            search = Search(limits, self._effort, self._best[0] if self._best else None, accept)
            return search.cheapest(candidates, short)

        def viable(placed: Placement) -> bool:
            is_whole = placed[-1].need is self._needs[-1]
            return is_whole or victims_for(placed, lambda victims: True) is not None

        for placement in self._fitter.placements(emptied, viable):
            self._consider(node, placement, terms, victims_for, needs_whole_node=bool(short_of))

    def _consider(
        self,
        node: Node,
        placement: Placement,
        terms: _Terms,
        victims_for: Callable[[Placement, Callable[[Victims], bool]], Victims | None],
        *,
        needs_whole_node: bool,
    ) -> None:
        def moves_for(victims: Victims) -> tuple[Booking, ...] | None:
            if not (terms.rehousing and victims):
                return ()
            source = with_booking(without(node, _uids(victims)), booking_for(self._pod, placement), self._pod)
            pods = [pod for each in victims for pod in each.pods]
            return terms.rehousing.book(pods, source, {each.gpu.pool for each in placement}, self._effort)

        victims = victims_for(placement, lambda victims: moves_for(victims) is not None)
        if victims is None or (moves := moves_for(victims)) is None:
            return
        booking = booking_for(self._pod, placement)
        # A selector may depend on whether the GPU is left idle.
        if not find_booked(self._pod, self._needs, booking, after := without(node, _uids(victims))):
            return
        needs_whole_node = needs_whole_node or bool(victims and self._outlook.has_a_rival(self._pod, after))
        # CPU and RAM cannot be held, but the pods that would come for the node's other GPUs can be kept off.
        others = [gpu.pool for gpu in node.gpus if needs_whole_node and terms.evicts]
        hold = make_hold(self._outlook, self._pod.uid, node, victims, (booking, *moves), others)
        if len(hold.pools) <= MOST_DEVICES:
            self._best = cost_of(victims), hold
            self._effort.steps = min(self._effort.steps, _STEPS_TO_IMPROVE)


def disruptions_in(outlook: Outlook) -> Callable[[Pod], Amounts | None]:
    def uses(pod: Pod) -> Amounts | None:
        if len(budgets := outlook.budgets_of(pod)) > 1:
            return None  # The Eviction API refuses such a pod.
        return {(Kind.DISRUPTIONS, each.title): 1 for each in budgets if each.counts(pod)}

    return uses


def limits_on(outlook: Outlook, candidates: Sequence[Candidate], taker: str | None) -> Amounts:
    """With `taker`, no namespace but that one may fall below its guarantee."""
    limits: dict[Key, int] = {}
    for kind, name in {key for each in candidates for key in each.uses}:
        if kind is Kind.DISRUPTIONS:
            limits[kind, name] = max(0, outlook.disruptions_allowed[name])
        elif (
            kind is Kind.BORROWED
            and taker not in (None, name)
            and (left := outlook.left_of_guarantee(name)) is not None
        ):
            limits[kind, name] = max(0, -left)
    return limits


def make_hold(
    outlook: Outlook,
    uid: str,
    node: Node,
    victims: Victims,
    bookings: Sequence[Booking],
    pools: Sequence[str],
) -> Hold:
    """It closes `pools` as well as those of the bookings."""
    reason = reason_of(cost_of(victims).rank) if victims else Reason.FREED
    evicted = [] if reason is Reason.WAITING else [(pod, each.rank) for each in victims for pod in each.pods]
    # Those with a disruption budget first: if one is refused after all, nobody else has gone yet.
    evicted.sort(key=lambda each: not outlook.budgets_of(each[0]))
    closed = {*pools, *(place.pool for each in bookings for place in each.places)}
    ending = _awaited_ends(outlook, node.name, closed, bookings[0])
    last_end = max((outlook.now, *ending, *(outlook.now + pod.spec.grace_seconds for pod, _ in evicted)))
    return Hold(
        name=hold_name(uid),
        reason=reason,
        deadline=outlook.now + WAITING_SECONDS if reason is Reason.WAITING else last_end + OVERDUE_SECONDS,
        pools=tuple(sorted(closed)),
        bookings=tuple(bookings),
        victims=tuple(
            Victim(namespace=pod.namespace, name=pod.name, uid=pod.uid, reason=reason_of(ranked))
            for pod, ranked in evicted
        ),
        closed_claims=tuple(
            sorted(
                {f"{pod.namespace}/{c.claim}" for pod, _ in evicted for c in pod.claims if c.is_standalone}
            )
        ),
    )


def _awaited_ends(outlook: Outlook, name: str, pools: Set[str], booking: Booking) -> list[float]:
    """When the node's ending pods will have gone: those on `pools`, or all if their CPU or RAM is needed."""
    node = next(each for each in outlook.snapshot.nodes if each.name == name)
    tenants = {uid for gpu in node.gpus if gpu.pool in pools for each in gpu.shares for uid in each.pod_uids}
    needs_all = lacking(node, booking.requests)
    return [pod.ends_by for pod in node.pods if pod.ends_by and (needs_all or pod.uid in tenants)]


def _uids(candidates: Sequence[Candidate]) -> set[str]:
    return {pod.uid for each in candidates for pod in each.pods}


def _short_of_gpus(node: Node, placement: Placement) -> dict[Key, int]:
    """What the GPUs of `node` lack for `placement`. To change a GPU's mode, all its shares have to go."""
    by_pool: dict[str, list[Placed]] = defaultdict(list)
    for each in placement:
        by_pool[each.gpu.pool].append(each)
    short = {}
    for gpu in node.gpus:
        if (placed := by_pool.get(gpu.pool)) and (published := gpu.published):
            may_stay = published.max_shares - len(placed) if gpu.mode in (None, placed[0].ask.mode) else 0
            short[Kind.SHARES, gpu.pool] = len(gpu.shares) - may_stay
            if not published.slots:
                wanted = sum(amount_on(each.ask, gpu) for each in placed)
                short[Kind.MEMORY, gpu.pool] = gpu.allocated + wanted - published.memory
    return {key: amount for key, amount in short.items() if amount > 0}
