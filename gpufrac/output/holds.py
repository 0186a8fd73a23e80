"""Holds and plans, as `status`, `explain` and `defrag` put them."""

from collections.abc import Iterator

from dra_driver.cluster.snapshot import Snapshot
from dra_driver.kube import Json
from dra_driver.waiting.holds import deadline_of, gpu_titles, state_of
from dra_driver.wording import some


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
