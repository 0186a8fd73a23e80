"""Warns a pod that it is past its idle timeout, or that its own timeout cannot be read."""

import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from controller.room.reports import Reports
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.durations import format_duration
from dra_driver.event_reasons import EventReason
from dra_driver.room.idle_pods import past_their_timeouts
from dra_driver.room.settings import Preemption, RoomSettings

_EVERY_SECONDS = 5.0
_MOST_AT_ONCE = 25
# The API server keeps an event for an hour.
_AGAIN_SECONDS = 3000


@dataclass(frozen=True)
class _Notice:
    pod: Pod
    reason: str
    # What tells it from the pod's earlier notices.
    occasion: object
    message: str

    @property
    def key(self) -> str:
        """The same in every leader, so that a new one repeats no notice."""
        return f"{zlib.crc32(f'{self.pod.uid} {self.reason} {self.occasion}'.encode()):x}"


class IdleNotices:
    def __init__(self, reports: Reports, settings: RoomSettings) -> None:
        self._reports, self._settings = reports, settings
        self._due = 0.0
        self._written: set[str] = set()

    def tick(self, look: Callable[[], Snapshot], now: float) -> None:
        if now >= self._due:
            self._due, notices = now + _EVERY_SECONDS, list(self._notices(look(), now))
            self._written &= {each.key for each in notices}
            self._write(notices, _MOST_AT_ONCE)

    def warn(self, uids: Container[str], snapshot: Snapshot, now: float) -> None:
        """For pods that are about to be evicted, and cannot wait for the next tick."""
        self._write(each for each in self._notices(snapshot, now) if each.pod.uid in uids)

    def _write(self, notices: Iterable[_Notice], most: int | None = None) -> None:
        for notice in islice((each for each in notices if each.key not in self._written), most):
            self._reports.tell(notice.pod, "Warning", notice.reason, notice.message, notice.key)
            self._written.add(notice.key)

    def _notices(self, snapshot: Snapshot, now: float) -> Iterator[_Notice]:
        outcome = "It will" if self._settings.preemption is Preemption.ON else "With preemption on, it would"
        for uid, idle in past_their_timeouts(snapshot, now).items():
            if self._settings.includes(pod := snapshot.pods[uid]):
                message = (
                    f"It has used no GPU compute for {format_duration(now - idle.since)}, and its idle "
                    f"timeout is {format_duration(idle.timeout)}. {outcome} be evicted if a waiting pod "
                    "needs its GPU memory, so save your work. Any use of the GPU resets the clock."
                )
                occasion = idle.since, (now - idle.since - idle.timeout) // _AGAIN_SECONDS
                yield _Notice(pod, EventReason.IDLE_TIMEOUT_PASSED, occasion, message)
        for pod in snapshot.pods.values():
            if pod.idle_timeout and (problem := pod.idle_timeout.problem):
                yield _Notice(
                    pod, EventReason.INVALID_IDLE_TIMEOUT, problem, f"It is ignored, because {problem}."
                )
