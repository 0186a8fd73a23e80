"""Which pods may go for a waiting pod, and at what cost. This is all that differs between the reasons."""

from collections.abc import Callable, Container
from functools import cache

from dra_driver.cluster.holds import Reason
from dra_driver.cluster.pods import Pod
from dra_driver.room.outlook import Outlook

# The place of the reason in `Reason`, and then a priority. Lower is cheaper.
Rank = tuple[int, int]
# None for a pod that must stay.
Grounds = Callable[[Pod], Rank | None]

_REASONS = list(Reason)


def rank(reason: Reason, priority: int) -> Rank:
    return _REASONS.index(reason), priority


def reason_of(ranked: Rank) -> Reason:
    return _REASONS[ranked[0]]


def for_loss(
    outlook: Outlook, waiter: Pod, *, by_guarantee: bool, heed_guarantees: bool, heed_replacements: bool
) -> Grounds:
    """`by_guarantee` says that `waiter` keeps its namespace within its guarantee."""

    @cache
    def judge(namespace: str, priority: int) -> Rank | None:
        left = outlook.left_of_guarantee(namespace) if namespace != waiter.namespace else None
        if left is not None and left >= 0 and heed_guarantees:
            return None
        if left is not None and left < 0 and by_guarantee:
            return rank(Reason.RECLAIM, priority)
        return rank(Reason.PRIORITY, priority) if priority < waiter.priority else None

    def grounds(pod: Pod) -> Rank | None:
        if not _may_be_evicted(outlook, pod):
            return None
        if pod.uid in outlook.idle and not (
            heed_replacements and _would_take_it_back(outlook, pod, waiter, by_guarantee=by_guarantee)
        ):
            return rank(Reason.IDLE, pod.priority)
        return judge(pod.namespace, pod.priority)

    return grounds


def for_move(outlook: Outlook, waiter: Pod | None, movable: Container[str]) -> Grounds:
    """A move is a restart, so no pod is moved for one of a lower priority."""

    @cache
    def would_get_its_claims(namespace: str) -> bool:
        """The room that a moved pod leaves in a budget goes to whoever waits for that budget."""
        if namespace not in (outlook.snapshot.teams.accounts or {}):
            return True
        pods = (pod for pod in outlook.snapshot.pods.values() if pod.namespace == namespace and not pod.node)
        wanted = (f"{namespace}/{each.claim}" for pod in pods for each in pod.claims)
        return outlook.left_of_budget(namespace) >= 0 and all(
            map(outlook.snapshot.claims.__contains__, wanted)
        )

    def judge(pod: Pod) -> Rank | None:
        may_go = (
            pod.uid in movable
            and pod.replaced_by
            and pod.may_move
            and (waiter is None or pod.priority <= waiter.priority)
            and _may_be_evicted(outlook, pod)
            # Only the scheduler could tell where its replacement may go.
            and not pod.spec.must_spread
            # The pods that it must be near could be moved as well.
            and not pod.spec.affinity
            and not any(each.is_standalone for each in pod.claims)
            and would_get_its_claims(pod.namespace)
        )
        return rank(Reason.DEFRAGMENT, pod.priority) if may_go else None

    return judge


def for_waiting(pod: Pod) -> Rank:
    """Nobody is evicted: these are the pods to wait for. A Job's pod ends some day, and a server may not."""
    return rank(Reason.WAITING, not pod.spec.runs_to_completion)


def _would_take_it_back(outlook: Outlook, pod: Pod, waiter: Pod, *, by_guarantee: bool) -> bool:
    """Whether the pod that replaces `pod` could evict `waiter`, so that both would end for nothing.

    Or it would only take the place of `waiter` in the line, as a replica of the same workload.
    """
    if pod.replaced_by and pod.replaced_by == waiter.replaced_by:
        return True
    if not (pod.has_controller and pod.spec.may_preempt):
        return False
    if pod.namespace != waiter.namespace and outlook.left_of_guarantee(waiter.namespace) is not None:
        if by_guarantee:
            return False
        left = outlook.left_of_guarantee(pod.namespace)
        if left is not None and left + _idle_beside(outlook, pod) >= 0:
            return True
    return pod.priority > waiter.priority


def _idle_beside(outlook: Outlook, pod: Pod) -> int:
    """The memory that its namespace could lose in the same plan, to other idle pods' eviction."""
    return sum(
        share.memory or 0
        for gpu in outlook.nodes[pod.node].gpus
        for share in gpu.shares
        if share.namespace == pod.namespace
        and pod.uid not in share.pod_uids
        and any(uid in outlook.idle for uid in share.pod_uids)
    )


def _may_be_evicted(outlook: Outlook, pod: Pod) -> bool:
    return (
        bool(pod.node)
        and pod.ends_by is None
        and pod.uid not in outlook.spared
        and outlook.settings.includes(pod)
    )
