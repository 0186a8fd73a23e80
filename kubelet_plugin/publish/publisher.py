"""Keeps the node's ResourceSlices as the plugin wants them, and writes nothing when they already are."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dra_driver.devices import CLOSED_DEVICES, CLOSURES, NOTES, Withheld, write_closed_devices
from dra_driver.kube import NODES, SLICES, ApiError, Json, Kube, tolerating
from dra_driver.names import DRIVER, MEMORY, NO_GPU
from dra_driver.watching import Watcher
from kubelet_plugin.publish.slices import slice_name, slice_spec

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

    def publish(
        self,
        node_uid: str,
        devices_by_gpu: Mapping[str, list[Json]],
        withheld: Mapping[str, Withheld] | None = None,
        notes: Mapping[str, Mapping[str, str]] | None = None,
    ) -> bool:
        """One pass. True if the API server was seen to hold what is wanted. Raises ApiError.

        `notes` are more annotations for each GPU's slice.
        """
        wanted = _slices(self._node, node_uid, devices_by_gpu, withheld or {}, notes or {})
        stored = self.watcher.snapshot()
        differing = _differing(stored, wanted)
        now = time.monotonic()
        self._written = {name: write for name, write in self._written.items() if name in differing}
        for name in differing:
            replaced, at = self._written.get(name, (None, -ECHO_SECONDS))
            if replaced is not stored.get(name) or now - at >= ECHO_SECONDS:
                _write(self._kube, name, stored.get(name), wanted.get(name))
                self._written[name] = (stored.get(name), now)
        return not differing


def withdraw_slices(kube: Kube, node: str, because: Withheld | None = None) -> None:
    """For a plugin that can offer nothing. With `because`, one empty slice stays to say so.

    The kubelet removes a plugin's slices only while none is registered.
    """
    try:
        stored = {
            each["metadata"]["name"]: each for each in kube.items(SLICES.path(), fieldSelector=_of_node(node))
        }
        wanted: dict[str, Json] = {}
        if because:
            for owner in kube.items(NODES.path(), fieldSelector=f"metadata.name={node}"):
                wanted = _slices(node, owner["metadata"]["uid"], {}, {NO_GPU: because}, {})
        for name in _differing(stored, wanted):
            _write(kube, name, stored.get(name), wanted.get(name))
    except ApiError as error:
        log.warning("cannot withdraw the node's GPUs: %s", error)


def _differing(stored: dict[str, Json], wanted: dict[str, Json]) -> list[str]:
    """Pool by pool, and a pool's old slice goes before its new one comes, so that it never has two."""
    either = stored | wanted
    names = [name for name in either if not _same(stored.get(name), wanted.get(name))]
    return sorted(names, key=lambda name: (either[name]["spec"]["pool"]["name"], name in wanted))


def _write(kube: Kube, name: str, stored: Json | None, wanted: Json | None) -> None:
    with tolerating(404, 409):  # The watch is about to show what got there first.
        if wanted is None:
            kube.delete(SLICES.path(name=name))
        elif stored is None:
            kube.create(SLICES.path(), wanted)
        else:
            others = stored["metadata"].get("annotations", {}).items() - _note(stored).items()
            metadata = stored["metadata"] | wanted["metadata"] | {"annotations": dict(others) | _note(wanted)}
            kube.replace(SLICES.path(name=name), wanted | {"metadata": metadata})
    log.debug("wrote ResourceSlice %s", name)


def _slices(
    node: str,
    node_uid: str,
    devices_by_gpu: Mapping[str, list[Json]],
    withheld: Mapping[str, Withheld],
    notes: Mapping[str, Mapping[str, str]],
) -> dict[str, Json]:
    """A withheld GPU keeps an empty pool: Cluster Autoscaler calls a node with fewer pools unready."""
    owners = [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid, "controller": True}]
    slices = {}
    for gpu in {**devices_by_gpu, **withheld}:
        devices, why = devices_by_gpu.get(gpu, []), withheld.get(gpu)
        annotations = {**notes.get(gpu, {}), **(why.annotations if why else {})}
        if why and why.reason in CLOSURES and devices:
            annotations[CLOSED_DEVICES], devices = write_closed_devices(devices), []
        name = slice_name(node, gpu, len(devices))
        slices[name] = _slice(name, slice_spec(node, gpu, devices), owners)
        if annotations:
            slices[name]["metadata"]["annotations"] = annotations
    return slices


def _note(resource_slice: Json) -> dict[str, str]:
    annotations = resource_slice["metadata"].get("annotations", {})
    return {key: annotations[key] for key in NOTES if key in annotations}


def _of_node(node: str) -> str:
    return f"spec.driver={DRIVER},spec.nodeName={node}"


def _slice(name: str, spec: Json, owners: list[Json]) -> Json:
    metadata = {"name": name, "ownerReferences": owners}
    return {"apiVersion": SLICES.api_version, "kind": "ResourceSlice", "metadata": metadata, "spec": spec}


def _same(stored: Json | None, wanted: Json | None) -> bool:
    if stored is None or wanted is None:
        return False
    same_owner = stored["metadata"].get("ownerReferences") == wanted["metadata"]["ownerReferences"]
    return same_owner and _note(stored) == _note(wanted) and _same_spec(stored["spec"], wanted["spec"])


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
