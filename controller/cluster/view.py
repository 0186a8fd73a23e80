"""Keeps a `Snapshot` of the whole cluster from watches, and rebuilds only the nodes that changed."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dra_driver.cluster.disruption_budgets import DISRUPTION_BUDGETS, read_disruption_budget
from dra_driver.cluster.pods import LIVE_PODS, Pod, read_pod
from dra_driver.cluster.snapshot import (
    ClaimSummary,
    Gpu,
    Node,
    Snapshot,
    assemble,
    read_gpu,
    read_node,
    summarise_claim,
    with_their_pods,
)
from dra_driver.cluster.taint_rules import TaintRule, read_taint_rule, taint_rules_path, tainted
from dra_driver.cluster.teams import Demands, Teams, assemble_teams
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, CLASSES, NAMESPACES, NODES, PODS, SLICES, Json, Kube
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher, start_together

T = TypeVar("T")

_SPREAD_SECONDS = 0.5
# A watch is renewed every few minutes, and takes a second to prove that it works.
_STALE_SECONDS = 3.0
# An upgrade of the cluster may bring the API of DeviceTaintRules, or move it to another version.
_DISCOVERY_SECONDS = 60.0


@dataclass
class _Parts:
    """What one node is put together from, each by its key in the watch."""

    gpus: dict[str, Gpu] = field(default_factory=dict)
    claims: dict[str, ClaimSummary] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)


class ClusterView:
    """Safe to use from any thread. Readiness does not wait for it, so admission needs none of its rights."""

    def __init__(self, kube: Kube) -> None:
        # Rises with every change.
        self.revision = 0
        # The UIDs of the pods for which the scheduler has found no node.
        self.waiting: set[str] = set()
        # Also those that have no claim, since the scheduler writes an extended resource's only if it fits.
        self.unschedulable: set[str] = set()
        # Each is called after every change, and must be quick.
        self.listeners: list[Callable[[], None]] = []
        self._kube = kube
        self._nodes = Watcher(kube, NODES.path(), read_node, self._node_changed)
        self._claims = Watcher(kube, CLAIMS.path(), summarise_claim, self._claim_changed)
        self._classes = Watcher(kube, CLASSES.path(), _trimmed, self._class_changed)
        self._namespaces = Watcher(kube, NAMESPACES.path(), _trimmed, self._teams_changed)
        self._budgets = Watcher(kube, DISRUPTION_BUDGETS.path(), read_disruption_budget, self._changed)
        self.watchers: list[Watcher[Any]] = [
            *(self._nodes, self._claims, self._classes, self._namespaces, self._budgets),
            Watcher(kube, SLICES.path(), read_gpu, self._gpu_changed, fieldSelector=f"spec.driver={DRIVER}"),
            Watcher(kube, PODS.path(), read_pod, self._pod_changed, fieldSelector=LIVE_PODS),
        ]
        self._rules: Watcher[TaintRule] | None = None
        self._discovered_at = -math.inf
        self._starting = threading.Lock()
        self._lock = threading.Lock()
        self._parts: dict[str, _Parts] = defaultdict(_Parts)
        self._outdated: set[str] = set()
        self._assembled: dict[str, Node] = {}
        self._claims_by_key: dict[str, ClaimSummary] = {}
        self._pods: dict[str, Pod] = {}
        self._teams: Teams | None = None

    def start(self) -> None:
        """Call it before each use. Raises ApiError."""
        with self._starting:
            if time.monotonic() - self._discovered_at < _DISCOVERY_SECONDS:
                return
            path = taint_rules_path(self._kube.find)
            if self._discovered_at < 0:
                start_together(self.watchers, _SPREAD_SECONDS)
            if path != (self._rules and self._rules.path):
                self._watch_rules(path)
            self._discovered_at = time.monotonic()

    def _watch_rules(self, path: str | None) -> None:
        old = self._rules
        self._rules = new = Watcher(self._kube, path, read_taint_rule, self._rules_changed) if path else None
        self.watchers = [each for each in (*self.watchers, new) if each and each is not old]
        if old:
            old.stop()
        if new:
            start_together([new], _SPREAD_SECONDS)
        self._rules_changed()

    def is_current(self) -> bool:
        """Raises GpufracError if an object cannot be read, since it could be what protects a pod."""
        for watcher in self.watchers:
            if unreadable := watcher.unreadable():
                raise GpufracError(
                    f"preemption and WaitingForGpu events are paused while {min(unreadable)} in "
                    f"{watcher.path} cannot be read"
                )
        return all(each.synced.is_set() and each.age() < _STALE_SECONDS for each in self.watchers)

    def snapshot(self) -> Snapshot:
        with self._lock:
            classes, namespaces = self._classes.snapshot(), self._namespaces.snapshot()
            rules = list(self._rules.snapshot().values()) if self._rules else []
            while self._outdated:
                self._assemble(self._outdated.pop(), rules, classes)
            # What claims are charged plays no part here, so no GPUs and no demands are given.
            self._teams = self._teams or assemble_teams(namespaces.values(), classes.values(), (), Demands())
            return Snapshot(
                nodes=tuple(self._assembled.values()),
                teams=self._teams,
                pods=self._pods.copy(),
                claims=self._claims_by_key.copy(),
                classes=classes,
                disruption_budgets=tuple(self._budgets.snapshot().values()),
                node_labels={name: node.labels for name, node in self._nodes.snapshot().items()},
                namespace_labels={name: each["metadata"]["labels"] for name, each in namespaces.items()},
            )

    def _assemble(self, name: str, rules: list[TaintRule], classes: dict[str, Json]) -> None:
        parts, node = self._parts[name], self._nodes.get(name)
        shares = (share for claim in parts.claims.values() for share in claim.shares)
        gpus = (tainted(gpu, rules, classes) for gpu in parts.gpus.values())
        self._assembled.pop(name, None)
        for each in with_their_pods(assemble([node] if node else [], gpus, shares), parts.pods.values()):
            self._assembled[each.name] = each
        if not (parts.gpus or parts.claims or parts.pods):
            del self._parts[name]

    def _file(
        self, shelf: Callable[[_Parts], dict[str, T]], key: str, old_node: str, node: str, item: T | None
    ) -> None:
        if old_node:
            del shelf(self._parts[old_node])[key]
        if node and item:
            shelf(self._parts[node])[key] = item
        self._outdated.update(filter(None, (old_node, node)))

    def _gpu_changed(self, key: str, old: Gpu | None, new: Gpu | None) -> None:
        with self._lock:
            self._file(lambda parts: parts.gpus, key, old.node if old else "", new.node if new else "", new)
        self._changed()

    def _claim_changed(self, key: str, old: ClaimSummary | None, new: ClaimSummary | None) -> None:
        before, after = (each.shares[0].node if each and each.shares else "" for each in (old, new))
        with self._lock:
            self._file(lambda parts: parts.claims, key, before, after, new)
            self._claims_by_key.pop(key, None)
            if new:
                self._claims_by_key[key] = new
        self._changed()

    def _pod_changed(self, key: str, old: Pod | None, new: Pod | None) -> None:
        with self._lock:
            self._file(lambda parts: parts.pods, key, old.node if old else "", new.node if new else "", new)
            if old:
                del self._pods[old.uid]
                self.waiting.discard(old.uid)
                self.unschedulable.discard(old.uid)
            if new:
                self._pods[new.uid] = new
                if new.is_waiting:
                    self.waiting.add(new.uid)
                if new.is_unschedulable:
                    self.unschedulable.add(new.uid)
        self._changed()

    def _node_changed(self, key: str, old: Node | None, new: Node | None) -> None:
        with self._lock:
            self._outdated.add(key)
        self._changed()

    def _teams_changed(self, key: str, old: Json | None, new: Json | None) -> None:
        with self._lock:
            self._teams = None
        self._changed()

    def _class_changed(self, key: str, old: Json | None, new: Json | None) -> None:
        self._teams_changed(key, old, new)
        if self._rules and any(
            "deviceClassName" in each.selector for each in self._rules.snapshot().values()
        ):
            self._rules_changed()

    def _rules_changed(self, *_: object) -> None:
        with self._lock:
            self._outdated.update(self._parts)
        self._changed()

    def _changed(self, *_: object) -> None:
        self.revision += 1
        for listener in self.listeners:
            listener()


def _trimmed(item: Json) -> Json:
    """A Namespace or a DeviceClass, with no annotations but gpufrac's."""
    metadata = item["metadata"]
    ours = {key: text for key, text in metadata.get("annotations", {}).items() if key.startswith(DRIVER)}
    kept = {"name": metadata["name"], "labels": metadata.get("labels", {}), "annotations": ours}
    return {"metadata": kept, "spec": item.get("spec", {})}
