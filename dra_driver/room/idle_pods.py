"""Which pods have left their GPU memory idle for longer than their timeouts."""

from collections import defaultdict
from dataclasses import dataclass

from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class IdleSpell:
    since: float
    timeout: float


def timeout_of(pod: Pod, snapshot: Snapshot) -> float | None:
    """The shorter of its own and its namespace's. One that cannot be read neither evicts nor protects."""
    both = pod.idle_timeout, snapshot.teams.idle_timeouts.get(pod.namespace)
    return min((each.seconds for each in both if each and each.seconds), default=None)


def past_their_timeouts(snapshot: Snapshot, now: float) -> dict[str, IdleSpell]:
    """By the pod's UID. A pod is idle only if each of its shares is known to be."""
    found = {}
    for node in snapshot.nodes:
        shares = [each for gpu in node.gpus for each in gpu.shares]
        if not any(each.idleness for each in shares):
            continue
        since: dict[str, list[float]] = defaultdict(list)
        for share in shares:
            for uid in share.pod_uids:
                since[uid].append(share.idle_since(now) or now)
        for uid, times in since.items():
            pod = snapshot.pods.get(uid) if max(times) < now else None
            # A pod that has just joined an idle claim has had no time to use it.
            if (
                pod
                and (timeout := timeout_of(pod, snapshot))
                and (last := max(pod.since, *times)) + timeout <= now
            ):
                found[uid] = IdleSpell(last, timeout)
    return found
