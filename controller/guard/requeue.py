"""Has the scheduler look again at waiting pods after an allocation has been refused.

The refused pod is retried anyway. But while its allocation was in flight it held memory, for want of which
another pod may have been found unschedulable, and no event tells the scheduler that the memory is free again:
that pod would wait five minutes. Any change to a DeviceClass is such an event.
"""

import threading
from datetime import UTC, datetime

from dra_driver.kube import CLASSES, ApiError, Kube
from dra_driver.names import CLASS_OF_MODE, DRIVER

ANNOTATION = f"{DRIVER}/last-refusal"


class Nudger:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._refused = threading.Event()
        self._due = False

    def note_refusal(self) -> None:
        self._refused.set()

    def tick(self) -> None:
        """Nudges for refusals from before the last tick, which the scheduler has had time to undo."""
        if self._due:
            self._touch_a_class()
        self._due = self._refused.is_set()
        if self._due:
            self._refused.clear()

    def _touch_a_class(self) -> None:
        patch = {"metadata": {"annotations": {ANNOTATION: datetime.now(UTC).isoformat()}}}
        for name in CLASS_OF_MODE.values():
            try:
                self._kube.patch(CLASSES.path(name=name), patch)
                return
            except ApiError as error:
                if error.status != 404:
                    raise
