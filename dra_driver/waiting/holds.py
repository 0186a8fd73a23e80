"""The words for a hold's GPUs, deadline and state."""

from collections.abc import Iterable
from datetime import UTC, datetime

from dra_driver.cluster.holds import Booking, Hold, Reason
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.wording import counted, some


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
        return "no pod may be evicted, so it waits for the pods there to end"
    return "waiting for pods to end, or for the scheduler"
