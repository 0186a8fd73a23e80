"""Does for gpufrac's processes what Kubernetes does for its pods: objects, tokens and endpoints."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

import yaml

from dra_driver import assets
from dra_driver.errors import GpufracError
from sandbox import configuration, readiness
from sandbox.api import Api, ApiError
from sandbox.settings import NAMESPACE, NODE_ADDRESS, WEBHOOK_PORT

_SERVICE = "gpufrac-controller"
_TOKEN_SECONDS = 365 * 24 * 3600
_PROBE_SECONDS = 1


def apply_manifests(api: Api) -> None:
    paths = [
        path for name in ("manifests", "deviceclasses") for path in sorted(assets.folder(name).glob("*.yaml"))
    ]
    found = [
        (path, manifest) for path in paths for manifest in yaml.safe_load_all(path.read_text()) if manifest
    ]
    for path, manifest in sorted(found, key=lambda item: item[1]["kind"] != "Namespace"):
        try:
            api.apply(manifest, NAMESPACE)
        except ApiError as error:
            raise GpufracError(f"The API server refused {path}: {error}") from error


def issue_kubeconfig(api: Api, component: str, account: str, server: str = NODE_ADDRESS) -> None:
    path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
    try:
        issued = json.loads(api.request("POST", path, {"spec": {"expirationSeconds": _TOKEN_SECONDS}}))
    except ApiError as error:
        raise GpufracError(f"The manifests must create the service account {account}: {error}") from error
    configuration.write_kubeconfig(component, issued["status"]["token"], NAMESPACE, server)


class Endpoints:
    """Keeps the controller's Service pointed at the replicas that are running and ready."""

    def __init__(self, api: Api, replicas: Mapping[str, str], is_running: Callable[[str], object]) -> None:
        self._api, self._replicas, self._is_running = api, replicas, is_running
        self._published: list[str] | None = None
        self._lock = threading.Lock()

    def follow(self) -> NoReturn:
        while True:
            self.update()
            time.sleep(_PROBE_SECONDS)

    def update(self) -> None:
        """If the API server is away, a later call catches up."""
        with self._lock:
            ready = [name for name in self._replicas if self._is_ready(name)]
            if ready != self._published:
                with contextlib.suppress(OSError, ApiError):
                    self._publish(ready)
                    self._published = ready

    def include(self, replica: str) -> bool:
        self.update()
        return replica in (self._published or [])

    def _is_ready(self, name: str) -> bool:
        try:
            return bool(self._is_running(name)) and readiness.controller(self._replicas[name])
        except OSError:
            return False

    def _publish(self, ready: list[str]) -> None:
        labels = {"kubernetes.io/service-name": _SERVICE, "endpointslice.kubernetes.io/managed-by": "sandbox"}
        self._api.apply(
            {
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": {"name": f"{_SERVICE}-sandbox", "namespace": NAMESPACE, "labels": labels},
                "addressType": "IPv4",
                "ports": [{"name": "https", "port": WEBHOOK_PORT}],
                "endpoints": [
                    {"addresses": [self._replicas[name]], "conditions": {"ready": True}} for name in ready
                ],
            }
        )
