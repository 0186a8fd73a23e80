"""Says in each claim's status which of its shares are idle, with few writes. See `dra_driver.idleness`."""

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dra_driver.idleness import CONFIRM_SECONDS, IDLE_KEY, Idleness
from dra_driver.kube import Json
from dra_driver.names import Mode
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.monitoring.idle import IdleClocks
from kubelet_plugin.records import Record

# A server with a request now and then would cost two writes for each. It waits twice as long each time.
_MOST_DOUBLINGS = 4


@dataclass
class _Said:
    # Since when each idle share has been so, by its index. None if the claim's status could say anything.
    since: dict[int, int] | None = field(default_factory=dict)
    at: float = 0
    times_taken_back: int = 0


class IdleReports:
    """For one thread."""

    def __init__(
        self,
        bookings: ClaimStore,
        clocks: IdleClocks,
        write: Callable[[Record, str, Mapping[int, Json]], None],
        after_seconds: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._bookings, self._clocks, self._write, self._clock = bookings, clocks, write, clock
        self._after_seconds = after_seconds
        self._run = uuid.uuid4().hex[:12]
        self._said = {record.uid: _Said(since=None) for record in bookings.records()}

    def turn(self) -> None:
        """Raises GpufracError at the first write that fails, so that no later one confirms what is untrue."""
        has_spoken = any(said.since != {} for said in self._said.values())
        if not has_spoken and self._clocks.longest_seconds() < self._after_seconds:
            return  # Most turns, and far cheaper than a look at each claim.
        while change := self._next_change():
            record, idle = change
            said, now = self._said[record.uid], self._clock()
            said.times_taken_back += bool(said.since and not said.since.items() <= idle.items())
            said.since = None  # A write that fails may have got through.
            reports = {index: Idleness(since, int(now), self._run).to_json() for index, since in idle.items()}
            self._write(record, IDLE_KEY, reports)
            said.since, said.at = idle, now

    def _next_change(self) -> tuple[Record, dict[int, int]] | None:
        """What must be taken back comes first, then what is new, and last a confirmation if one is due."""
        records = self._bookings.records()
        self._said = said = {record.uid: self._said.get(record.uid) or _Said() for record in records}
        truths = [(record, self._idle_shares(record)) for record in records]
        untrue, new = [], []
        for record, idle in truths:
            if (since := said[record.uid].since) is None or not since.items() <= idle.items():
                untrue.append((record, idle))
            elif since != idle:
                new.append((record, idle))
        if untrue or new:
            return min(untrue or new, key=lambda change: len(change[1]))
        standing = sorted((each for each in truths if each[1]), key=lambda each: said[each[0].uid].at)
        is_due = standing and abs(self._clock() - said[standing[-1][0].uid].at) >= CONFIRM_SECONDS
        return standing[0] if is_due else None

    def _idle_shares(self, record: Record) -> dict[int, int]:
        said, idle = self._said[record.uid], {}
        wait = self._after_seconds * 2 ** min(said.times_taken_back, _MOST_DOUBLINGS)
        for index, share in enumerate(record.shares):
            holder = record.holders.get(index)
            tenant = record.uid if share.mode is Mode.WHOLE else holder.id if holder else ""
            if span := self._clocks.span(share.gpu, tenant):
                since, seconds = int(span[0]), span[1]
                if seconds >= wait or (said.since or {}).get(index) == since:
                    idle[index] = since
        return idle
