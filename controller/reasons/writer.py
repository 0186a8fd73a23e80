"""Writes each reason that differs from its pod's event. One that has expired is written again."""

import math
import time
from collections.abc import Callable, Mapping

from prometheus_client import Counter

from controller.reasons.finder import Found, same_reasons
from dra_driver.kube import EVENTS, ApiError, Kube
from dra_driver.waiting.notices import EVENT, notice_name, read_notice, write_notice
from dra_driver.waiting.reasons import Reason
from dra_driver.watching import Watcher

# For all pods together: this many at once, and after that this many a second.
BURST, RATE = 1000, 10
# For one pod: between two reasons, and between two wordings of the same reason.
REASON_SECONDS, WORDING_SECONDS = 2.0, 60.0
# Room that has just come free suits every pod that waits, until the scheduler has given it to one.
SCHEDULER_SECONDS = 3.0
_TURN_SECONDS = 0.5

_WRITES = Counter("gpufrac_waiting_events", "WaitingForGpu events written.")


class Writer:
    """For one thread."""

    def __init__(self, kube: Kube, clock: Callable[[], float] = time.monotonic) -> None:
        self.watcher = Watcher(kube, EVENTS.path(), read_notice, fieldSelector=f"reason={EVENT}")
        self._kube, self._clock = kube, clock
        self._tried_at: dict[str, float] = {}
        self._allowance, self._counted_at = float(BURST), clock()

    def write(self, found: Mapping[str, Found]) -> None:
        """Raises ApiError, after it has done all that it can."""
        now, failure = self._clock(), None
        self._allowance = min(BURST, self._allowance + (now - self._counted_at) * RATE)
        self._counted_at = now
        self._tried_at = {uid: at for uid, at in self._tried_at.items() if uid in found}
        due = [(rank, each) for each in found.values() if (rank := self._rank(each, now))]
        for _, each in sorted(due, key=lambda pair: pair[0]):
            if self._allowance < 1 or self._clock() - now > _TURN_SECONDS:
                break
            self._allowance -= 1
            self._tried_at[each.pod.uid] = now
            try:
                # The API server creates an event that is not there to be replaced.
                path = EVENTS.path(each.pod.namespace, notice_name(each.pod))
                self._kube.replace(path, write_notice(each.pod, each.findings))
                _WRITES.inc()
            except ApiError as error:  # One namespace, as it is deleted, must not hold up the others.
                failure = error
        if failure:
            raise failure

    def _rank(self, found: Found, now: float) -> tuple[bool, float] | None:
        """None if nothing is to be written now. New reasons go first, and then the longest unwritten."""
        pod, findings = found.pod, found.findings
        if not findings or (
            findings[0].reason is Reason.GPUS_AVAILABLE and now - found.since < SCHEDULER_SECONDS
        ):
            return None
        told = self.watcher.get(f"{pod.namespace}/{notice_name(pod)}")
        if told and told.findings == findings:
            return None
        only_words = bool(told and same_reasons(told.findings, findings))
        tried_at = self._tried_at.get(pod.uid, -math.inf)
        is_due = now - tried_at >= (WORDING_SECONDS if only_words else REASON_SECONDS)
        return (only_words, tried_at) if is_due else None
