"""Keeps the pods that wait for a budget in order, and has their claims tried again as soon as there is room.

kube-controller-manager retries a refused claim after 5 ms, doubling up to 1,000 s, and another claim's
deletion does not hurry it. Any change to the pod does. Waiting pods are found by listing, so a replica that
has just been elected knows all it needs. A PodGroup's own claims are retried on a change to the PodGroup.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache

from controller.budget.line import Plan, Waiter, make_plan
from controller.budget.rules import ClaimState, Draft, Turn, pod_claim_key
from controller.budget.waiters import ANNOTATION, pending_owners, read_waiters
from controller.cluster.withdrawal import Withdrawer, can_be_made_again
from dra_driver.charges import SET_ASIDE_ANNOTATION, Tariff, Wanted, read_wanted
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, Json, Kube, tolerating

# Finds the pods that only another replica knew to be waiting.
LOOK_ANYWAY_SECONDS = 60.0
# While pods wait. Nothing else tells that one has gone, or what the scheduler has made of it.
_LOOK_AGAIN_SECONDS = 10.0
_SOON_SECONDS = 0.5
# A pod that is still without its claims this soon after a waking does not keep others from their turn.
_TURN_SECONDS = 3.0
# One that has had room for this long is kept from them by something else, and loses its place for a while.
_HINDERED_AFTER, _HINDERED_UNTIL = 15.0, 300.0
# Of each kind of write in one look, so that one namespace does not hold up the others.
_MOST_WRITES = 100

# Gives the spec that a claim has once it is created in a namespace, where a reserved tier may change it.
Steer = Callable[[Json, str], Json]


def template_reader(kube: Kube, namespace: str, steer: Steer) -> Callable[[str], Wanted | None]:
    """What a claim made from a template would ask. Reads each template once."""

    @cache
    def read(name: str) -> Wanted | None:
        template = kube.find(CLAIM_TEMPLATES.path(namespace, name))
        return read_wanted(steer(template["spec"].get("spec") or {}, namespace)) if template else None

    return read


def missing_claims(pod: Json, group: Json | None = None) -> Mapping[str, str]:
    """The template of each claim that the pod's status does not show yet, by the claim's key.

    One that its `group` lists too is the group's, not the pod's. `pod` may itself be a PodGroup.
    """
    shared = (group["spec"].get("resourceClaims") or ()) if group else ()
    made = {each["name"] for each in (pod.get("status") or {}).get("resourceClaimStatuses") or ()}
    return {
        pod_claim_key(pod["metadata"]["uid"], each["name"]): each["resourceClaimTemplateName"]
        for each in pod["spec"].get("resourceClaims") or ()
        if each.get("resourceClaimTemplateName") and each["name"] not in made and each not in shared
    }


@dataclass
class _Notes:
    """What the last look at a namespace leaves for the next."""

    due_at: float = -math.inf
    # Listing thousands of pods may take a quarter of the time at most.
    not_before: float = -math.inf
    # The least that a waiting pod is known to need.
    least: float = math.inf
    first: Turn | None = None
    # The first and the last waking of each pod that has had room ever since.
    woken: dict[str, tuple[float, float]] = field(default_factory=dict)

    def hindered(self, uid: str, now: float) -> bool:
        return uid in self.woken and now - self.woken[uid][0] >= _HINDERED_AFTER


class Waker:
    """`note_refusal` may be called from any thread, and the rest from one."""

    def __init__(
        self,
        kube: Kube,
        steer: Steer,
        clock: Callable[[], float] = time.monotonic,
        announce: Callable[[str, Turn | None, Turn | None], None] = lambda namespace, old, new: None,
    ) -> None:
        """`announce` tells every replica which pod is first, in place of the one that was."""
        self._kube = kube
        self._steer = steer
        self._clock = clock
        self._announce = announce
        self._withdrawer = Withdrawer(kube, clock)
        self._notes: dict[str, _Notes] = defaultdict(_Notes)

    def note_refusal(self, namespace: str, needed: int) -> None:
        notes = self._notes[namespace]
        notes.least = min(needed, notes.least)

    def look_soon(self, namespace: str) -> None:
        self._notes[namespace].due_at = -math.inf

    def known(self) -> set[str]:
        return set(self._notes.copy())

    def forget(self, namespace: str) -> None:
        self._notes.pop(namespace, None)

    def release(self, namespace: str, draft: Draft, tariff: Tariff) -> None:
        """For a namespace whose budget has been removed."""
        if not self._look(namespace, math.inf, draft, tariff):
            self.forget(namespace)

    def offer(self, namespace: str, room: float, draft: Draft, tariff: Tariff) -> None:
        """Gives `room` to the pods whose turn it is, and more from those that are behind. Raises ApiError."""
        notes, now = self._notes[namespace], self._clock()
        # Another pod has become first, or the first has got its claims.
        news = draft.first and (
            draft.first.rank != (notes.first and notes.first.rank) or not draft.first.memory
        )
        if now >= notes.not_before and (news or room >= notes.least or now >= notes.due_at):
            self._look(namespace, room, draft, tariff)

    def _look(self, namespace: str, room: float, draft: Draft, tariff: Tariff) -> bool:
        """Whether it has begun something that another look must follow up."""
        notes, now = self._notes[namespace], self._clock()
        notes.least, notes.due_at = math.inf, -math.inf  # Should this fail, the next turn tries again.
        pending = pending_owners(self._kube, namespace)
        notes.not_before = now + 4 * (self._clock() - now)
        notes.woken = {uid: at for uid, at in notes.woken.items() if now - at[0] < _HINDERED_UNTIL}
        read = template_reader(self._kube, namespace, self._steer)
        waiters = [
            replace(
                each,
                hindered=each.hindered or notes.hindered(each.uid, now),
                stuck=each.stuck and room < math.inf,
            )
            for each in read_waiters(pending, read, draft, tariff)
        ]
        notes.woken = {w.uid: notes.woken[w.uid] for w in waiters if w.lacks and w.uid in notes.woken}
        theirs = sum(tariff.charge(c.demand) for w in waiters for c in w.claims if tariff.counts(c.demand))
        plan = make_plan(waiters, room + draft.used, room + theirs)
        if room == math.inf:
            plan.first = None
        else:
            self._announce(namespace, draft.first, plan.first)
        # A pod may have been refused for the one that was first, and be too new for the list.
        busy = (draft.first and draft.first.rank) != (plan.first and plan.first.rank) and room < math.inf
        notes.first = plan.first
        owners = {owner["metadata"]["uid"]: owner for owner, _, _ in pending}
        busy |= self._make_way(namespace, plan, owners, read, draft, tariff)
        paths = {owner["metadata"]["uid"]: path for owner, path, _ in pending}
        busy |= self._wake(namespace, plan, paths, room, draft)
        crowded = bool(plan.first or plan.set_aside or plan.left_out)
        notes.due_at = now + (
            _SOON_SECONDS if busy else _LOOK_AGAIN_SECONDS if crowded else LOOK_ANYWAY_SECONDS
        )
        return busy

    def _make_way(
        self,
        namespace: str,
        plan: Plan,
        owners: Mapping[str, Json],
        read: Callable[[str], Wanted | None],
        draft: Draft,
        tariff: Tariff,
    ) -> bool:
        """Withdraws the claims of those left out, or else has them not counted. Whether it wrote anything."""
        aside = [claim for waiter in plan.set_aside for claim in waiter.claims]
        leaving: list[tuple[Json, list[ClaimState]]] = []
        for waiter in plan.left_out:
            owner = owners[waiter.uid]
            replaceable = waiter.claims and self._withdrawer.allowed() and can_be_made_again(owner, read)
            own = [c for c in waiter.claims if replaceable and c.pod == waiter.uid]
            aside += [claim for claim in waiter.claims if claim not in own or _is_marked(claim)]
            if own := [claim for claim in own if not claim.deleted]:
                leaving.append((owner, own))
        for pod, claims in leaving[:_MOST_WRITES]:
            if self._withdrawer.allowed():
                self._withdrawer.withdraw(pod, claims)
        wanted = {claim.uid for claim in aside if tariff.can_place(claim.demand)}
        wrong = [c for c in draft.claims() if _is_marked(c) != (c.uid in wanted) and not c.deleted]
        for claim in wrong[:_MOST_WRITES]:
            annotations = {SET_ASIDE_ANNOTATION: "true" if claim.uid in wanted else None}
            metadata = {"resourceVersion": str(claim.version), "annotations": annotations}
            with tolerating(404, 409):  # It has changed, and is looked at again.
                self._kube.patch(CLAIMS.path(namespace, claim.name), {"metadata": metadata})
        return bool(leaving or wrong)

    def _wake(self, namespace: str, plan: Plan, paths: Mapping[str, str], room: float, draft: Draft) -> bool:
        """Those that admission would let in now. Whether any of them has yet to get its claims."""
        notes, now, busy = self._notes[namespace], self._clock(), False
        lowest = plan.first.priority if plan.first else -math.inf
        for waiter, kept in _with_room_kept(plan, draft.set_aside):
            since, last = notes.woken.get(waiter.uid, (now, -math.inf))
            if waiter.turn.priority < lowest or waiter.lacks + kept > room:
                if waiter.turn.priority >= lowest:
                    self.note_refusal(namespace, waiter.lacks + kept)
                if not waiter.hindered:
                    notes.woken.pop(waiter.uid, None)
                continue
            busy |= not waiter.hindered
            if now - last >= (LOOK_ANYWAY_SECONDS if waiter.hindered else _TURN_SECONDS):
                patch = {"metadata": {"annotations": {ANNOTATION: datetime.now(UTC).isoformat()}}}
                with tolerating(404, 409):  # It has changed, and is looked at again.
                    # Through the status, so that the controller needs no right to change a pod's spec.
                    self._kube.patch(paths[waiter.uid], patch)
                notes.woken[waiter.uid] = since, now
                room -= 0 if waiter.hindered else waiter.lacks
        return busy


def _with_room_kept(plan: Plan, set_aside: int) -> Iterable[tuple[Waiter, int]]:
    """Those that lack claims, each with the part of the room that it may not have."""
    waiting = [each for each in plan.left_out if not (each.stuck or each.holds)]
    everyone = sorted([*plan.served, *waiting, *plan.set_aside], key=lambda w: (w.hindered, w.turn.rank))
    return [(each, set_aside if each.stuck else 0) for each in everyone if each.lacks]


def _is_marked(claim: ClaimState) -> bool:
    return isinstance(claim.demand, Wanted) and claim.demand.set_aside
