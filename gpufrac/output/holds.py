"""Holds and plans, as `status`, `explain` and `defrag` put them."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from dra_driver.cluster.holds import Booking, Hold, Reason
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.kube import Json
from gpufrac.output.wording import counted, some


def gpu_titles(pools: Iterable[str], snapshot: Snapshot) -> str:
    wanted = set(pools)
    return some(gpu.title for gpu in snapshot.gpus if gpu.pool in wanted) or some(sorted(wanted))


def booked_gpus(booking: Booking, snapshot: Snapshot) -> str:
    return gpu_titles((each.pool for each in booking.places), snapshot)


def deadline_of(hold: Hold) -> str:
    return datetime.fromtimestamp(hold.deadline, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def state_of(hold: Hold) -> str:
    if hold.victims:
        return f"{counted(len(hold.victims), 'pod')} to evict ({hold.reason})"
    if hold.reason is Reason.WAITING:
        return "nobody may be evicted, so it waits for tenants to end"
    return "waiting for pods to end, or for the scheduler"


def describe_holds(snapshot: Snapshot, namespace: str | None) -> Iterator[str]:
    """With `namespace`, only its pods are named."""
    for hold in snapshot.holds:
        names = (
            f"{each.namespace}/{each.name}"
            if namespace in (None, each.namespace)
            else "another namespace's pod"
            for each in hold.bookings
        )
        where = gpu_titles(hold.pools, snapshot)
        yield f"Held for {some(names)}, until {deadline_of(hold)} at the latest: {where}; {state_of(hold)}."


def holds_json(snapshot: Snapshot, namespace: str | None) -> list[Json]:
    return [
        {
            "name": hold.name,
            "reason": hold.reason,
            "deadline": deadline_of(hold),
            "pools": hold.pools,
            "pods": [f"{b.namespace}/{b.name}" for b in hold.bookings if namespace in (None, b.namespace)],
            "podsToEvict": len(hold.victims),
        }
        for hold in snapshot.holds
    ]
