"""Whether the API server keeps the fields of consumable capacity. With the gate off it drops them."""

import threading

from dra_driver.kube import CLAIM_TEMPLATES, CLASSES, ApiError, Kube
from dra_driver.names import DRIVER, MEMORY
from dra_driver.watching import Watcher

PROBE_SECONDS = 60.0

# Its class is none of ours, so none of our webhooks is asked.
_REQUEST = {"deviceClassName": f"probe.{DRIVER}", "capacity": {"requests": {MEMORY: "1Mi"}}}
_PROBE = {
    "apiVersion": CLAIM_TEMPLATES.api_version,
    "kind": "ResourceClaimTemplate",
    "metadata": {"generateName": "probe-"},
    "spec": {"spec": {"devices": {"requests": [{"name": "probe", "exactly": _REQUEST}]}}},
}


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
            kept = self._kube.create(CLAIM_TEMPLATES.path(self._namespace), _PROBE, dryRun="All")
        except ApiError as error:
            raise ApiError(error.status, f"cannot tell if consumable capacity is on: {error}") from error
        self.is_on = "capacity" in kept["spec"]["spec"]["devices"]["requests"][0]["exactly"]
