"""Keeps a late prepare from overlapping its own retry, or the unprepare that follows it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dra_driver.errors import GpufracError


class ClaimLocks:
    """One call at a time for each claim, and any number of claims at once."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._busy: set[str] = set()

    @contextmanager
    def holding(self, uid: str, wait: float) -> Iterator[None]:
        with self._changed:
            if not self._changed.wait_for(lambda: uid not in self._busy, wait):
                raise GpufracError("an earlier call for this claim has not finished")
            self._busy.add(uid)
        try:
            yield
        finally:
            with self._changed:
                self._busy.remove(uid)
                self._changed.notify_all()
