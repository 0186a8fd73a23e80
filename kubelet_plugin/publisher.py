"""Keeps the node's ResourceSlices as the plugin wants them, and writes nothing when they already are."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dra_driver.kube import SLICES, ApiError, Json, Kube
from dra_driver.names import DRIVER, MEMORY
from dra_driver.watching import Watcher
from kubelet_plugin.slices import slice_name, slice_spec

log = logging.getLogger(__name__)

# How long to wait for the watch to show a write of ours before acting on what it shows.
ECHO_SECONDS = 1.0


@dataclass(frozen=True)
class Features:
    """What the API server keeps. With a gate off it drops the fields and reports success."""

    consumable_capacity: bool
    device_taints: bool


class Publisher:
    def __init__(
        self, kube: Kube, node: str, wake: Callable[[], None], reconnected: Callable[[], None]
    ) -> None:
        self._kube = kube
        self._node = node
        self._written: dict[str, tuple[Json | None, float]] = {}
        self.watcher: Watcher[Json] = Watcher(
            kube,
            SLICES.path(),
            lambda resource_slice: resource_slice,
            lambda key, old, new: wake(),
            on_list=reconnected,
            fieldSelector=_of_node(node),
        )

    def probe_features(self) -> Features:
        device = {
            "name": "probe",
            "allowMultipleAllocations": True,
            "capacity": {MEMORY: {"value": "1Mi"}},
            "taints": [{"key": f"{DRIVER}/probe", "effect": "NoSchedule"}],
        }
        body = _slice(slice_name(self._node, "probe"), slice_spec(self._node, "probe", [device]), [])
        (kept,) = self._kube.create(SLICES.path(), body, dryRun="All")["spec"]["devices"]
        return Features("allowMultipleAllocations" in kept, "taints" in kept)

    def publish(self, node_uid: str, devices_by_gpu: Mapping[str, list[Json]]) -> bool:
        """One pass. True if the API server was seen to hold what is wanted. Raises ApiError."""
        owners = [
            {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": node_uid, "controller": True}
        ]
        wanted = {
            (name := slice_name(self._node, gpu)): _slice(name, slice_spec(self._node, gpu, devices), owners)
            for gpu, devices in devices_by_gpu.items()
        }
        stored = self.watcher.snapshot()
        differing = [name for name in wanted | stored if not _same(stored.get(name), wanted.get(name))]
        now = time.monotonic()
        self._written = {name: write for name, write in self._written.items() if name in differing}
        for name in differing:
            replaced, at = self._written.get(name, (None, -ECHO_SECONDS))
            if replaced is not stored.get(name) or now - at >= ECHO_SECONDS:
                self._write(name, stored.get(name), wanted.get(name))
                self._written[name] = (stored.get(name), now)
        return not differing

    def _write(self, name: str, stored: Json | None, wanted: Json | None) -> None:
        try:
            if wanted is None:
                self._kube.delete(SLICES.path(name=name))
            elif stored is None:
                self._kube.create(SLICES.path(), wanted)
            else:
                metadata = stored["metadata"] | wanted["metadata"]
                self._kube.replace(SLICES.path(name=name), wanted | {"metadata": metadata})
        except ApiError as error:
            if error.status not in (404, 409):  # The watch is about to show what got there first.
                raise
        log.debug("wrote ResourceSlice %s", name)


def withdraw_slices(kube: Kube, node: str) -> None:
    """For a plugin that can offer nothing. The kubelet does this only while none is registered."""
    try:
        for stored in list(kube.items(SLICES.path(), fieldSelector=_of_node(node))):
            kube.delete(SLICES.path(name=stored["metadata"]["name"]))
    except ApiError as error:
        log.warning("cannot withdraw the node's GPUs: %s", error)


def _of_node(node: str) -> str:
    return f"spec.driver={DRIVER},spec.nodeName={node}"


def _slice(name: str, spec: Json, owners: list[Json]) -> Json:
    metadata = {"name": name, "ownerReferences": owners}
    return {"apiVersion": SLICES.api_version, "kind": "ResourceSlice", "metadata": metadata, "spec": spec}


def _same(stored: Json | None, wanted: Json | None) -> bool:
    if stored is None or wanted is None:
        return False
    same_owner = stored["metadata"].get("ownerReferences") == wanted["metadata"]["ownerReferences"]
    return same_owner and _same_spec(stored["spec"], wanted["spec"])


def _same_spec(stored: Json, wanted: Json) -> bool:
    """Compares all but the time that the API server stamps on a taint."""
    devices = [
        device
        | {"taints": [{k: v for k, v in taint.items() if k != "timeAdded"} for taint in device["taints"]]}
        if "taints" in device
        else device
        for device in stored.get("devices") or []
    ]
    return stored | {"devices": devices} == {"devices": []} | wanted
