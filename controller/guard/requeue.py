"""Has the scheduler look again at waiting pods after an allocation has been refused.

The refused pod is retried anyway. But while its allocation was in flight it held memory, for want of which
another pod may have been found unschedulable, and no event tells the scheduler that the memory is free again:
that pod would wait five minutes. Any change to a DeviceClass is such an event.

A pod that a budget or a tier refuses is refused again at each retry. Nudging for each would have the
scheduler go through every waiting pod of the cluster each second, so those share a nudge now and then.
"""

import math
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from dra_driver.kube import CLASSES, Kube, tolerating
from dra_driver.names import CLASS_OF_MODE, DRIVER

ANNOTATION = f"{DRIVER}/last-refusal"
"""Written by the controller on a DeviceClass after it refuses an allocation, so that the scheduler retries
pods.
"""
LASTING_SECONDS = 60.0


class Nudger:
    def __init__(self, kube: Kube, clock: Callable[[], float] = time.monotonic) -> None:
        self._kube = kube
        self._clock = clock
        self._refused_for_long = threading.Event()
        self._lasting_at = -math.inf
        self._refused = threading.Event()
        self._due = False

    def note_refusal(self, lasting: bool = False) -> None:
        (self._refused_for_long if lasting else self._refused).set()

    def tick(self) -> None:
        """Nudges for refusals from before the last tick, which the scheduler has had time to undo."""
        if self._due:
            self._touch_a_class()
        if self._refused_for_long.is_set() and self._clock() - self._lasting_at >= LASTING_SECONDS:
            self._lasting_at = self._clock()
            self._refused_for_long.clear()
            self._refused.set()
        self._due = self._refused.is_set()
        if self._due:
            self._refused.clear()

    def _touch_a_class(self) -> None:
        patch = {"metadata": {"annotations": {ANNOTATION: datetime.now(UTC).isoformat()}}}
        for name in CLASS_OF_MODE.values():
            with tolerating(404):
                self._kube.patch(CLASSES.path(name=name), patch)
                return
