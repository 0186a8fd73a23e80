"""How to tell that each part of a sandbox is ready. A probe may raise OSError or ApiError for "not yet"."""

import json
import socket
import ssl
import time
from pathlib import Path

from dra_driver.names import DRIVER
from sandbox import linux
from sandbox.api import Api, Response, fetch
from sandbox.settings import (
    CONFIG,
    CONTROLLER_PORT,
    NODE_ADDRESS,
    NODE_NAME,
    PLUGIN_PORT,
    PROMETHEUS_ADDRESS,
    Node,
    Settings,
)

CONTAINERD_SOCKET = "run/containerd/containerd.sock"

_SETTLE_SECONDS = 3
_TASKS = "run/containerd/io.containerd.runtime.v2.task/k8s.io"
# A `root` is where the caller finds a node's files.
_HERE = Path("/")
_FIRST = Settings().node(NODE_NAME)


def containerd(root: Path = _HERE) -> bool:
    return _accepts(root / CONTAINERD_SOCKET)


def kubelet(address: str = NODE_ADDRESS) -> bool:
    return _is_ok(f"http://{address}:10248/healthz")


def scheduler() -> bool:
    return _fetch_from_node(NODE_ADDRESS, 10259, "/readyz").status == 200


def mps(root: Path = _HERE) -> bool:
    return _accepts(root / "run/gpufrac/mps/supervisor.sock")


def plugin(address: str = NODE_ADDRESS) -> bool:
    return _is_ok(f"http://{address}:{PLUGIN_PORT}/readyz")


def plugin_awaits_kubelet(root: Path = _HERE) -> bool:
    return any(map(_accepts, (root / "var/lib/kubelet/plugins_registry").glob(f"*{DRIVER}*")))


def controller(address: str) -> bool:
    return _is_ok(f"http://{address}:{CONTROLLER_PORT}/readyz")


def prometheus() -> bool:
    return _is_ok(f"http://{PROMETHEUS_ADDRESS}/-/ready")


def node(api: Api, name: str = NODE_NAME) -> bool:
    found = api.get("Node", name)
    conditions = {each["type"]: each["status"] for each in found["status"].get("conditions", [])}
    taints = {taint["key"] for taint in found["spec"].get("taints", [])}
    unready = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
    return conditions.get("Ready") == "True" and not taints & unready


def pods(api: Api, containerd_restarted: bool, on: Node = _FIRST, root: Path = _HERE) -> bool:
    """Whether the kubelet serves its pods again and, after a reboot, has reported their containers' end."""
    bound = api.items("Pod", fields=f"spec.nodeName={on.name},status.phase=Running")
    if not bound:
        return True
    served = json.loads(_fetch_from_node(on.address, 10250, "/pods").text)["items"] or []
    if not {pod["metadata"]["uid"] for pod in bound} <= {pod["metadata"]["uid"] for pod in served}:
        return False
    statuses = [status for pod in bound for status in pod["status"].get("containerStatuses", [])]
    running = [
        status["containerID"].rpartition("/")[2] for status in statuses if "running" in status["state"]
    ]
    return not containerd_restarted or all((root / _TASKS / container).exists() for container in running)


def slice_uids(api: Api, node_name: str = NODE_NAME) -> frozenset[str]:
    ours = api.items("ResourceSlice", fields=f"spec.driver={DRIVER},spec.nodeName={node_name}")
    return frozenset(each["metadata"]["uid"] for each in ours)


class Slices:
    """Ready with a new slice for each GPU or, since a plugin may leave GPUs out, once they stop changing."""

    def __init__(self, api: Api, gpus: int, doomed: frozenset[str], node_name: str = NODE_NAME) -> None:
        self._api, self._gpus, self._doomed, self._node_name = api, gpus, doomed, node_name
        self._seen: frozenset[str] = frozenset()
        self._since = time.monotonic()

    def __call__(self) -> bool:
        current = slice_uids(self._api, self._node_name)
        if current != self._seen:
            self._seen, self._since = current, time.monotonic()
        settled = bool(current) and time.monotonic() - self._since > _SETTLE_SECONDS
        return settled or len(current - self._doomed) >= self._gpus


def _fetch_from_node(address: str, port: int, path: str) -> Response:
    tls = ssl.create_default_context(cafile=CONFIG / "tls.crt")
    return fetch(f"https://{address}:{port}{path}", tls=tls, timeout=5)


def _is_ok(url: str) -> bool:
    return fetch(url, timeout=5).status == 200


def _accepts(path: Path) -> bool:
    if not path.exists():
        return False
    with socket.socket(socket.AF_UNIX) as probe, linux.short_address(path) as address:
        probe.settimeout(5)
        return probe.connect_ex(address) == 0
