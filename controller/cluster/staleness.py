"""Takes a replica out of service when it has lost a watch, unless the API server itself is away.

In an outage every replica loses its watches. Were they to turn unready, admission would go on failing after
the outage, until the kubelets and the Service had caught up.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import Gauge

from dra_driver.watching import Watcher

# By then a server that was going down has gone, so that what still works shows that it has not.
_LOST_SECONDS = 15.0
# After an outage a watch may wait 30 s for its next try, and then it has to list.
_GRACE_SECONDS = 45.0

_AGE = Gauge(
    "gpufrac_controller_watch_age_seconds", "For how long the stalest watch has not been working, or 0."
)


class Staleness:
    """`tick` is called from one thread, and the rest from any."""

    def __init__(self, watchers: Sequence[Watcher[Any]], clock: Callable[[], float] = time.monotonic) -> None:
        self.problem: str | None = None
        self._watchers = watchers
        self._clock = clock
        self._was_asked = False
        # When the API server was first seen to work, while a watch was lost.
        self._behind_since: float | None = None

    def note_review(self) -> None:
        self._was_asked = True

    def tick(self) -> None:
        ages = {watcher.path: watcher.age() for watcher in self._watchers}
        age, path = max((age, path) for path, age in ages.items())
        _AGE.set(age)
        if age < _LOST_SECONDS:
            self._was_asked = False
        # A server that vanishes leaves watches looking open for a while, so those count only until they end.
        if age < _LOST_SECONDS or not (self._was_asked or 0 in ages.values()):
            self._behind_since = self.problem = None
        elif self._behind_since is None:
            self._behind_since = self._clock()
        elif self._clock() - self._behind_since >= _GRACE_SECONDS:
            self.problem = f"the watch on {path} has not worked for {age:.0f} s: the log says why"
