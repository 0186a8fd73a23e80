"""Whether the API server keeps the fields of consumable capacity. With the gate off it drops them."""

import threading

from dra_driver.gate_probe import probe_gates
from dra_driver.kube import CLASSES, ApiError, Kube
from dra_driver.watching import Watcher

PROBE_SECONDS = 60.0


class CapacityGate:
    """Safe to use from any thread."""

    def __init__(self, kube: Kube, namespace: str) -> None:
        # None until a probe has been answered.
        self.is_on: bool | None = None
        self.wake = threading.Event()
        # A gate changes only when an API server restarts, which breaks a watch.
        self.watcher: Watcher[None] = Watcher(kube, CLASSES.path(), lambda _: None, on_list=self.wake.set)
        self._kube = kube
        self._namespace = namespace

    def probe(self) -> None:
        """Raises ApiError, and then the last answer stands."""
        try:
            self.is_on, _ = probe_gates(self._kube, self._namespace)
        except ApiError as error:
            raise ApiError(error.status, f"cannot tell if consumable capacity is on: {error}") from error
