"""What gpufrac does, or cannot do, to make room for a pod that waits. It asks the controller's planner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dra_driver.charges import GUARANTEE_ANNOTATION, Budget
from dra_driver.cluster.holds import Hold
from dra_driver.cluster.needs import Need
from dra_driver.cluster.node_filters import Volumes, other_objection
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.kube import Json
from dra_driver.room.outlook import Outlook
from dra_driver.room.planner import Obstacle, Planner
from dra_driver.room.settings import Preemption, RoomSettings
from dra_driver.waiting.holds import booked_gpus, deadline_of, state_of
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.unschedulable import why_unplaced
from dra_driver.wording import counted, some

# Each completes "Pods could be evicted for it, but ...".
_ALONE = {
    Obstacle.BUDGET: "its namespace's GPU memory budget has no room for it",
    Obstacle.DISRUPTION_BUDGET: "a PodDisruptionBudget protects some of them",
    Obstacle.GUARANTEE: "that would take their namespace below its guarantee",
    Obstacle.REPLACEMENT: "those idle pods are its own workload's, or their replacements could take the "
    "room straight back",
    Obstacle.RESOURCES: "their node would still lack the CPU, RAM or other resource that it requests",
    Obstacle.NODE: "its pod affinity, host ports, volumes or spread constraints may keep it off their node",
}
_IN_THE_WAY = {frozenset({obstacle}): words for obstacle, words in _ALONE.items()} | {
    frozenset(_ALONE): "more than one of budgets, guarantees, disruption budgets and the node are in the way"
}


@dataclass(frozen=True)
class RoomFacts:
    # None if the leader's Lease cannot be seen.
    settings: RoomSettings | None
    volumes: Volumes
    now: float


def own_hold(uid: str, snapshot: Snapshot) -> Finding | None:
    for hold in snapshot.holds:
        for booking in hold.bookings:
            if booking.uid == uid:
                message = f"Room is held for it on {booked_gpus(booking, snapshot)}: {state_of(hold)}."
                fix = f"Nothing to do. Unless it is renewed, the hold ends at {deadline_of(hold)}."
                return Finding(Reason.ROOM_HELD, message, fix)
    return None


def held_for_others(pod: Json, needs: Sequence[Need], snapshot: Snapshot) -> Finding | None:
    """For a pod that fits the GPUs as they are: whether it needs one that is held."""
    if not (held := snapshot.held_pools):
        return None
    nodes = (replace(n, gpus=tuple(gpu for gpu in n.gpus if gpu.pool not in held)) for n in snapshot.nodes)
    if why_unplaced(pod, needs, replace(snapshot, nodes=tuple(nodes)))[0].reason is Reason.GPUS_AVAILABLE:
        return None
    message = "The only room for it is on GPUs that are held for another pod."
    return Finding(
        Reason.HELD_FOR_ANOTHER, message, "Wait. `gpufrac status` shows each hold and its deadline."
    )


def what_priority_does(uid: str, snapshot: Snapshot, facts: RoomFacts | None) -> str:
    """Sentences for the end of a fix that consists of waiting for other pods to leave."""
    if not (facts and (pod := snapshot.pods.get(uid))):
        return "To tell whether pods can be evicted for it, gpufrac needs to see all pods, and its volumes."
    outlook = Outlook(snapshot, facts.settings or RoomSettings(), facts.now)
    planner = Planner(outlook, pod, facts.volumes)
    moves = planner.cheapest(losses=False, moves=True)
    if moves and not moves.victims:
        return "Pods that are ending now will leave room for it."
    sentences = [_moves(moves, pod, snapshot)] if moves else []
    if facts.settings is None:
        sentences.append(
            "It is not known whether preemption is on, because the controller's Lease cannot be read."
        )
    elif facts.settings.preemption is Preemption.OFF:
        sentences.append("Its priority plays no part, because the controller runs with --preemption off.")
    elif losses := planner.cheapest():
        is_on = facts.settings.preemption is Preemption.ON
        sentences.append(
            f"Evicting {counted(len(losses.victims), 'pod')} would make room on "
            f"{booked_gpus(losses.bookings[0], snapshot)} (reason: {losses.reason}). "
            + (
                "If no eviction follows, the pod's events say why."
                if is_on
                else "But preemption is set to dry-run."
            )
        )
    else:
        sentences.append(_why_no_eviction(pod, planner.obstacle, outlook, facts.volumes))
    return " ".join(sentences)


def _moves(hold: Hold, pod: Pod, snapshot: Snapshot) -> str:
    moved = (
        f"{each.name if each.namespace == pod.namespace else 'a pod of another namespace'} "
        f"to {booked_gpus(each, snapshot)}"
        for each in hold.bookings
        if each.replaces
    )
    return (
        f"It would fit {booked_gpus(hold.bookings[0], snapshot)} after {counted(len(hold.victims), 'move')}: "
        f"{some(moved)}. An administrator can do that with `gpufrac defrag --apply`."
    )


def _why_no_eviction(pod: Pod, obstacle: Obstacle | None, outlook: Outlook, volumes: Volumes) -> str:
    causes = {
        Obstacle.NOT_OURS: "another scheduler, Kueue or a pod group manages it",
        Obstacle.VOLUME: f"its volume claim {volumes.missing} is missing",
        Obstacle.CLAIMS: "one of its claims does not exist yet, or asks for what gpufrac cannot allocate",
        Obstacle.SCHEDULER: f"the scheduler has another objection: {other_objection(pod)}",
    }
    if obstacle:
        return f"Nobody is evicted for it, because {causes[obstacle]}."
    if not pod.spec.may_preempt:
        return "Nobody is evicted for it, because its preemptionPolicy is Never."
    for ignored, words in _IN_THE_WAY.items():
        if Planner(outlook, pod, volumes, ignoring=ignored).cheapest():
            return f"Pods could be evicted for it, but {words}."
    if any(gpu.pending_change for gpu in outlook.snapshot.gpus):
        nodes = tuple(
            replace(node, gpus=tuple(replace(gpu, pending_change="") for gpu in node.gpus))
            for node in outlook.snapshot.nodes
        )
        settled = Outlook(replace(outlook.snapshot, nodes=nodes), outlook.settings, outlook.now)
        if Planner(settled, pod, volumes).cheapest():
            return "Pods could be evicted for it, but a change of the node policy is pending on their GPU."
    if _would_reclaim_if_all_had_guarantees(pod, outlook, volumes):
        return (
            "Its namespace's guarantee does not help, because the pods in its way are in namespaces that "
            f"have no guarantee. An administrator can give those {GUARANTEE_ANNOTATION}, even of 0."
        )
    return f"Its priority of {pod.priority} does not help: too few pods of a lower priority could be evicted."


def _would_reclaim_if_all_had_guarantees(pod: Pod, outlook: Outlook, volumes: Volumes) -> bool:
    if (outlook.left_of_guarantee(pod.namespace) or 0) <= 0:
        return False
    snapshot, teams = outlook.snapshot, outlook.snapshot.teams
    nothing = {share.namespace: Budget(0) for gpu in snapshot.gpus for share in gpu.shares}
    teams = replace(teams, guarantees={**nothing, **teams.guarantees})
    lending = Outlook(replace(snapshot, teams=teams), outlook.settings, outlook.now)
    return Planner(lending, pod, volumes).cheapest() is not None
