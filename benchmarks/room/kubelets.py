"""Does for a fleet's pods the little of a kubelet's work that evictions depend on."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self

from benchmarks.fleet import Fleet
from dra_driver.cluster.pods import Pod, read_pod
from dra_driver.errors import GpufracError
from dra_driver.kube import PODS, ApiError, Kube
from dra_driver.pod_actions import timestamp
from dra_driver.watching import Watcher


class Kubelets:
    """Inside a `with`, a bound pod turns ready, since disruption budgets count no other.

    A deleted pod ends after `ending_seconds`, or if that is None, when `end` is called.
    """

    def __init__(self, kube: Kube, fleet: Fleet, ending_seconds: float | None) -> None:
        self.watcher = Watcher(kube, PODS.path(), read_pod, self._changed)
        self._kube, self._fleet, self._ending_seconds = kube, fleet, ending_seconds
        self._pool = ThreadPoolExecutor(4)

    def __enter__(self) -> Self:
        self.watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.watcher.stop()
        self._pool.shutdown()

    def pods(self, namespace: str) -> dict[str, Pod]:
        return {pod.name: pod for pod in self.watcher.snapshot().values() if pod.namespace == namespace}

    def end(self, pod: Pod) -> None:
        with suppress(GpufracError):  # It has gone already, or the sandbox has.
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
            self._kube.delete(PODS.path(pod.namespace, pod.name), options)

    def _changed(self, key: str, old: Pod | None, new: Pod | None) -> None:
        if not new or new.node not in self._fleet.nodes:
            return
        if not (old and old.node):
            self._pool.submit(self._start, new)
        if new.ends_by and not (old and old.ends_by) and self._ending_seconds is not None:
            threading.Timer(self._ending_seconds, self.end, [new]).start()

    def _start(self, pod: Pod) -> None:
        status = {
            "phase": "Running",
            "startTime": timestamp(),
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        with suppress(ApiError):
            path = PODS.path(pod.namespace, pod.name, "status")
            self._kube.patch(path, {"status": status}, "application/strategic-merge-patch+json")
