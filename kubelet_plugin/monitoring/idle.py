"""Since when each tenant of a GPU has used no compute.

A tenant is a container with a fraction, named by its ID, or a claim of the whole GPU, named by its UID.
"""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.host.files import Stored

# Use may go unseen while nobody looks. A restart of the plugin fits in this, and an outage does not.
LONGEST_GAP_SECONDS = 120
# A GPU that has not been read for this long may have hung, and may be in use all the same.
_CURRENT_SECONDS = 20


def who_computed(
    active: Collection[int], pids: Mapping[str, Collection[int]], *, can_tell_apart: bool
) -> dict[str, bool]:
    """Whether each tenant used a GPU that was in use. Those of which that cannot be told are left out.

    `active` are the processes that the driver names, and `pids` each tenant's. Use that is nobody's could be
    anybody's: it may be the MPS server's, or that of a process which has ended.
    """
    computed = {tenant: any(pid in own for pid in active) for tenant, own in pids.items()}
    all_is_owned = bool(active) and all(any(pid in own for own in pids.values()) for pid in active)
    return {tenant: did for tenant, did in computed.items() if did or (can_tell_apart and all_is_owned)}


class IdleTimes(Stored):
    """Of one GPU."""

    read_at: float = 0
    # When each tenant was last seen computing, or else was first seen.
    since: dict[str, float] = {}  # noqa: RUF012 - pydantic copies defaults


class IdleClocks:
    """Each GPU's are wound by one thread, and read by any."""

    def __init__(self, directory: Path | None, clock: Callable[[], float] = time.time) -> None:
        """They outlast the process in `directory`, if there is one."""
        self._directory = directory
        self._clock = clock
        stored = {path.stem: IdleTimes.load(path) for path in directory.glob("*.json")} if directory else {}
        self._times = {gpu: times for gpu, times in stored.items() if times}

    def read_at(self, gpu: str) -> float:
        """From when on the driver must be asked, for no use to be missed."""
        return self._times[gpu].read_at if gpu in self._times else 0

    def note(self, gpu: str, read_at: float, computed: Mapping[str, bool]) -> None:
        """Whoever is not in `computed` is unknown or gone, and starts from zero when it is next known."""
        earlier = self._times.get(gpu) or IdleTimes()
        known = earlier.since if 0 <= read_at - earlier.read_at <= LONGEST_GAP_SECONDS else {}
        since = {tenant: read_at if did else known.get(tenant, read_at) for tenant, did in computed.items()}
        self._times[gpu] = times = IdleTimes(read_at=read_at, since=since)
        if self._directory and (since or earlier.since):
            # The GPU's upkeep must go on. A file that falls behind shows a gap, and so is not believed.
            with suppress(GpufracError):
                times.save(self._directory / f"{gpu}.json")

    def longest_seconds(self) -> float:
        return max(
            (t.read_at - min(t.since.values()) for t in list(self._times.values()) if t.since), default=0
        )

    def span(self, gpu: str, tenant: str) -> tuple[float, float] | None:
        """Since when it is idle, and for how many seconds, which is 0 while it computes. None is unknown."""
        times = self._times.get(gpu)
        if not times or tenant not in times.since or abs(self._clock() - times.read_at) > _CURRENT_SECONDS:
            return None
        return times.since[tenant], times.read_at - times.since[tenant]

    def seconds(self, gpu: str, tenant: str) -> float | None:
        span = self.span(gpu, tenant)
        return span[1] if span else None
