"""How to tell that each part of a sandbox is ready. A probe may raise OSError or ApiError for "not yet"."""

import socket
import ssl
import time
from pathlib import Path

from dra_driver.names import DRIVER
from sandbox.api import Api, fetch
from sandbox.settings import CONFIG, CONTROLLER_PORT, NODE_ADDRESS, NODE_NAME, PLUGIN_PORT

_SETTLE_SECONDS = 3


def containerd() -> bool:
    return _accepts(Path("/run/containerd/containerd.sock"))


def kubelet() -> bool:
    return _is_ok("http://127.0.0.1:10248/healthz")


def scheduler() -> bool:
    tls = ssl.create_default_context(cafile=CONFIG / "tls.crt")
    return fetch(f"https://{NODE_ADDRESS}:10259/readyz", tls=tls, timeout=5).status == 200


def mps() -> bool:
    return _accepts(Path("/run/gpufrac/mps/supervisor.sock"))


def plugin() -> bool:
    return _is_ok(f"http://{NODE_ADDRESS}:{PLUGIN_PORT}/readyz")


def plugin_awaits_kubelet() -> bool:
    return any(map(_accepts, Path("/var/lib/kubelet/plugins_registry").glob(f"*{DRIVER}*")))


def controller(address: str) -> bool:
    return _is_ok(f"http://{address}:{CONTROLLER_PORT}/readyz")


def node(api: Api) -> bool:
    found = api.get("Node", NODE_NAME)
    conditions = {each["type"]: each["status"] for each in found["status"].get("conditions", [])}
    taints = {taint["key"] for taint in found["spec"].get("taints", [])}
    unready = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
    return conditions.get("Ready") == "True" and not taints & unready


def slice_uids(api: Api) -> frozenset[str]:
    ours = api.items("ResourceSlice", fields=f"spec.driver={DRIVER},spec.nodeName={NODE_NAME}")
    return frozenset(each["metadata"]["uid"] for each in ours)


class Slices:
    """Ready with a new slice for each GPU or, since a plugin may leave GPUs out, once they stop changing."""

    def __init__(self, api: Api, gpus: int, doomed: frozenset[str]) -> None:
        self._api, self._gpus, self._doomed = api, gpus, doomed
        self._seen: frozenset[str] = frozenset()
        self._since = time.monotonic()

    def __call__(self) -> bool:
        current = slice_uids(self._api)
        if current != self._seen:
            self._seen, self._since = current, time.monotonic()
        settled = bool(current) and time.monotonic() - self._since > _SETTLE_SECONDS
        return settled or len(current - self._doomed) >= self._gpus


def _is_ok(url: str) -> bool:
    return fetch(url, timeout=5).status == 200


def _accepts(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(5)
        return probe.connect_ex(str(path)) == 0
