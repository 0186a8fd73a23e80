"""A rolling update that waits for the room of the very pods that it is to replace."""

from dataclasses import replace

from dra_driver.cluster.snapshot import Snapshot
from dra_driver.room.bookings import without
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.unschedulable import Waiter, why_unplaced
from dra_driver.wording import counted


def deadlock(waiter: Waiter, snapshot: Snapshot) -> Finding | None:
    """A Deployment ends old pods as soon as it may. If none is ending and no new one starts, it may not."""
    pod = snapshot.pods.get(waiter.uid)
    if not (pod and pod.deployment):
        return None
    siblings = [
        each
        for each in snapshot.pods.values()
        if each.deployment == pod.deployment and each.namespace == pod.namespace and each.node
    ]
    old = {each.uid for each in siblings if each.replaced_by != pod.replaced_by}
    if not old or any(each.ends_by or not (each.uid in old or each.is_ready) for each in siblings):
        return None
    if all(each.since > pod.since for each in siblings if each.uid in old):
        return None  # It is itself of the old ReplicaSet.
    after = replace(snapshot, nodes=tuple(without(node, old) for node in snapshot.nodes))
    if why_unplaced(waiter.pod, waiter.needs, after)[0].reason is not Reason.GPUS_AVAILABLE:
        return None
    message = (
        f"The rollout of Deployment {pod.deployment} is deadlocked. This new pod needs the room of its "
        f"{counted(len(old), 'old pod')}, and an old pod is ended only once a new one is ready."
    )
    fix = (
        "Set `maxSurge: 0` and `maxUnavailable: 1` under the Deployment's spec.strategy.rollingUpdate, so "
        "that an old pod ends first. The rollout then goes on by itself."
    )
    return Finding(Reason.ROLLOUT_DEADLOCK, message, fix)
