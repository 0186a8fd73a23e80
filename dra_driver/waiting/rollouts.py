"""A rolling update that waits for the room of the very pods that it is to replace."""

from collections.abc import Iterable
from dataclasses import replace

from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.room.bookings import without
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.unschedulable import Waiter, why_unplaced
from dra_driver.wording import counted


def staying_predecessors(pod: Pod, others: Iterable[Pod]) -> set[str]:
    """The UIDs of its Deployment's old pods, if they stay until `pod` is ready.

    A Deployment ends old pods as soon as it may. If none is ending and no new one is starting, it may not.
    """
    siblings = (
        [
            each
            for each in others
            if each.deployment == pod.deployment and each.namespace == pod.namespace and each.node
        ]
        if pod.deployment
        else []
    )
    old = {each.uid for each in siblings if each.replaced_by != pod.replaced_by}
    is_moving = any(each.ends_by or not (each.uid in old or each.is_ready) for each in siblings)
    is_itself_old = all(each.since > pod.since for each in siblings if each.uid in old)
    return set() if is_moving or is_itself_old else old


def deadlock(waiter: Waiter, snapshot: Snapshot) -> Finding | None:
    pod = snapshot.pods.get(waiter.uid)
    if not (pod and (old := staying_predecessors(pod, snapshot.pods.values()))):
        return None
    after = replace(snapshot, nodes=tuple(without(node, old) for node in snapshot.nodes))
    fits = why_unplaced(waiter.pod, waiter.needs, after)[0].reason is Reason.GPUS_AVAILABLE
    return deadlocked(pod, len(old), "room") if fits else None


def deadlocked(pod: Pod, old_pods: int, needed: str) -> Finding:
    message = (
        f"The rollout of Deployment {pod.deployment} is deadlocked. This new pod needs the {needed} of its "
        f"{counted(old_pods, 'old pod')}, and an old pod is ended only once a new one is ready."
    )
    fix = (
        "Set `maxSurge: 0` and `maxUnavailable: 1` under the Deployment's spec.strategy.rollingUpdate, so "
        "that an old pod ends first. If it still waits then, one is too few: raise maxUnavailable."
    )
    return Finding(Reason.ROLLOUT_DEADLOCK, message, fix)
