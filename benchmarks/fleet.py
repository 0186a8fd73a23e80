"""Many GPU nodes in one sandbox: Node objects and slices, with no kubelet or plugin behind them.

The scheduler, the controller manager and gpufrac's controller treat them as real. `Fleet` stands in for the
rest: it renews each node's heartbeat, and publishes `computeMode` from the node's Lease with the plugin's own
slice code. A pod that is bound to such a node stays bound, and Pending, until it is deleted.
"""

import hashlib
import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self, TypeVar

from dra_driver.approvals import lease_name, read_ledger
from dra_driver.errors import GpufracError
from dra_driver.kube import APPLY_PATCH, LEASES, NODES, SLICES, ApiError, Json, Kube
from dra_driver.names import DEFAULT_NAMESPACE, Mode
from dra_driver.sharing import Sharing
from dra_driver.sizes import MIB
from dra_driver.watching import Watcher
from kubelet_plugin.devices.discovery import Gpu, Machine, gpu_name
from kubelet_plugin.devices.offers import Offer, Shape, make_offer
from kubelet_plugin.host.nvml import Description
from kubelet_plugin.publish.slices import describe_devices, slice_name, slice_spec
from sandbox.nvidia.spec import RELEASES, parse_gpus
from sandbox.workload import IMAGE

log = logging.getLogger(__name__)

T = TypeVar("T")

# On the fleet's nodes, and as their taint, which keeps other pods from being bound where nothing runs.
LABEL = "gpufrac.invalid/fleet"
# The controller manager gives a node up after 50 s.
_HEARTBEAT_SECONDS = 20.0
_HEARTBEATS = "kube-node-lease"
_ALLOCATABLE = {"cpu": "192", "memory": "2000Gi", "pods": "110"}


@dataclass(frozen=True)
class FleetNode:
    name: str
    # As `gpufrac sandbox up --gpus` takes them.
    gpus: str = "h100=8"
    sharing: Sharing = field(default_factory=Sharing)
    labels: Mapping[str, str] = field(default_factory=dict)
    # In place of the usual amounts.
    allocatable: Mapping[str, str] = field(default_factory=dict)
    # Only in a sandbox with no other pods may it do without the taint.
    tainted: bool = True

    def machine(self) -> Machine:
        gpus = {}
        for spec in parse_gpus(self.gpus):
            digest = hashlib.sha256(f"{self.name}/{spec.index}".encode()).digest()
            identity, model = f"GPU-{uuid.UUID(bytes=digest[:16])}", spec.model
            description = Description(
                index=spec.index,
                uuid=identity,
                minor=spec.minor,
                product=model.name,
                architecture="",
                compute_capability=model.compute_capability,
                pci_bus_id=f"0000:{spec.pci_bus:02x}:00.0",
                mig_enabled=False,
            )
            name = gpu_name(identity, ())
            gpus[name] = Gpu(name, description, (model.total_mib - model.reserved_mib) * MIB, None, None)
        return Machine(RELEASES[615].version, (13, 4), "misc", 3, gpus, {})

    def offers(self) -> dict[str, Offer]:
        machine, shape = self.machine(), Shape(self.sharing)
        offers = (make_offer(machine, gpu, shape, allow_unenforced=False) for gpu in machine.gpus.values())
        return {offer.gpu.name: offer for offer in offers if offer}


def like_nodes(count: int, gpus: str = "h100=8") -> list[FleetNode]:
    return [FleetNode(f"fleet-{number:03}", gpus) for number in range(count)]


def fleet_pod(
    name: str,
    annotations: Mapping[str, str],
    *,
    labels: Mapping[str, str] | None = None,
    requests: Mapping[str, str] | None = None,
    **spec: Any,
) -> Json:
    """A pod for the fleet's nodes alone, with one container, `main`. A deletion needs no kubelet's word."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": dict(annotations), "labels": dict(labels or {})},
        "spec": {
            "containers": [{"name": "main", "image": IMAGE, "resources": {"requests": dict(requests or {})}}],
            "nodeSelector": {LABEL: "true"},
            "tolerations": [{"key": LABEL, "operator": "Exists"}],
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            **spec,
        },
    }


def replica_set(pod: Json, replicas: int = 1) -> Json:
    """It adopts the pods with the same label `workload`. Only a pod with an owner can be moved."""
    name = pod["metadata"]["labels"]["workload"]
    metadata = {field: pod["metadata"][field] for field in ("labels", "annotations")}
    selector, template = {"matchLabels": {"workload": name}}, {"metadata": metadata, "spec": pod["spec"]}
    spec = {"replicas": replicas, "selector": selector, "template": template}
    return {"metadata": {"name": name}, "spec": spec}


def in_parallel(work: Callable[[T], object], items: Iterable[T], threads: int = 8) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, items))


def wait_until(condition: Callable[[], object], what: str, timeout: float = 180) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise GpufracError(f"waited {timeout:g} s for {what}")
        time.sleep(0.02)


class Fleet:
    """The nodes exist, and take pods, inside a `with`. Delete their pods before leaving it."""

    def __init__(
        self,
        kube: Kube,
        nodes: Sequence[FleetNode],
        namespace: str = DEFAULT_NAMESPACE,
        *,
        tidy: bool = True,
        heartbeats: bool = True,
    ) -> None:
        """Without `tidy` the nodes stay, which saves time in a sandbox that is about to go down.

        Without `heartbeats` the controller manager must be stopped. Thousands of nodes' would fill two cores.
        """
        self._tidy, self._heartbeats = tidy, heartbeats
        self.nodes = {node.name: node for node in nodes}
        self.offers = {node.name: node.offers() for node in nodes}
        self._kube = kube
        self._namespace = namespace
        self._machines = {node.name: node.machine() for node in nodes}
        self._node_of_lease = {f"{namespace}/{lease_name(name)}": name for name in self.nodes}
        self._published: dict[str, dict[str, Mode]] = {name: {} for name in self.nodes}
        self._changed: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=each, daemon=True) for each in (self._follow, self._beat)]
        self._leases = Watcher(
            kube, LEASES.path(namespace), lambda lease: read_ledger(lease).modes(), self._modes_changed
        )

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        try:
            in_parallel(self._join, self.nodes.values())
            self._leases.start()
            wait_until(self._are_ready, "the controller manager to find the fleet's nodes ready")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._leases.stop()
        self._stopped.set()
        self._changed.put(None)
        for thread in self._threads:
            thread.join()
        in_parallel(self._leave, self.nodes if self._tidy else ())

    def modes(self) -> dict[tuple[str, str], Mode]:
        """What the slices say, by node and GPU. Idle GPUs are left out."""
        return {(node, gpu): mode for node, gpus in self._published.items() for gpu, mode in gpus.items()}

    def _join(self, node: FleetNode) -> None:
        labels = {LABEL: "true", "kubernetes.io/hostname": node.name, **node.labels}
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": _now(), "lastTransitionTime": _now()}
        amounts = {**_ALLOCATABLE, **node.allocatable}
        manifest = {
            "metadata": {"name": node.name, "labels": labels},
            "spec": {"taints": [{"key": LABEL, "effect": "NoSchedule"}] if node.tainted else []},
            "status": {"capacity": amounts, "allocatable": amounts, "conditions": [ready]},
        }
        self._kube.create(NODES.path(), manifest)
        if self._heartbeats:
            self._renew(node.name)
        else:
            self._kube.patch(NODES.path(name=node.name), {"spec": manifest["spec"]})
        for gpu in self.offers[node.name]:
            self._kube.create(SLICES.path(), self._slice(node.name, gpu, None))

    def _leave(self, node: str) -> None:
        self._kube.delete(SLICES.path(), fieldSelector=f"spec.nodeName={node}")
        self._kube.delete(NODES.path(name=node))
        self._kube.delete(LEASES.path(_HEARTBEATS, node))
        self._kube.delete(LEASES.path(self._namespace, lease_name(node)))

    def _are_ready(self) -> bool:
        """The API server taints a new node as not ready, and the controller manager takes that off."""
        nodes = self._kube.items(NODES.path(), labelSelector=LABEL)
        return all(taint["key"] == LABEL for node in nodes for taint in node["spec"].get("taints", ()))

    def _slice(self, node: str, gpu: str, mode: Mode | None) -> Json:
        devices = describe_devices(self._machines[node], self.offers[node][gpu], mode, None)
        return {"metadata": {"name": slice_name(node, gpu)}, "spec": slice_spec(node, gpu, devices)}

    def _modes_changed(self, key: str, old: object, new: object) -> None:
        if key in self._node_of_lease:
            self._changed.put(key)

    def _follow(self) -> None:
        while (key := self._changed.get()) and not self._stopped.is_set():
            node, modes = self._node_of_lease[key], self._leases.get(key) or {}
            try:
                for gpu in self.offers[node]:
                    if modes.get(gpu) != self._published[node].get(gpu):
                        path = SLICES.path(name=slice_name(node, gpu))
                        self._kube.patch(path, self._slice(node, gpu, modes.get(gpu)))
                self._published[node] = modes
            except ApiError as error:
                log.warning("cannot publish the modes of %s: %s", node, error)
                self._stopped.wait(0.5)
                self._changed.put(key)

    def _beat(self) -> None:
        while self._heartbeats and not self._stopped.wait(_HEARTBEAT_SECONDS):
            with suppress(ApiError):  # One may be missed.
                in_parallel(self._renew, self.nodes, threads=4)

    def _renew(self, node: str) -> None:
        lease = {
            "apiVersion": LEASES.api_version,
            "kind": "Lease",
            "metadata": {"name": node},
            "spec": {"holderIdentity": node, "renewTime": _now()},
        }
        self._kube.patch(LEASES.path(_HEARTBEATS, node), lease, APPLY_PATCH, fieldManager="fleet")


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
