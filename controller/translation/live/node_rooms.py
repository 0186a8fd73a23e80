"""The room on each GPU node, kept current for `node_choice`.

Every watch but the one on pods is shared with other parts. Of a pod only its node and requests are kept.
"""

import operator
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from controller.cluster.gpus import Inventory
from controller.translation.node_choice import Amounts, GpuGroup, NodeRoom, Opening, is_cpu_short
from controller.translation.packing import HOSTNAME
from controller.translation.requests.annotations import WHOLE_GPU
from dra_driver.cluster.node_selectors import NodeConstraints
from dra_driver.cluster.pods import LIVE_PODS, read_spec
from dra_driver.cluster.snapshot import ClaimSummary, Share, read_node, summarise_claim
from dra_driver.devices import GpuKind
from dra_driver.kube import CLAIMS, NODES, PODS, SLICES, Json, Kube
from dra_driver.names import DRIVER, SPARE_ATTRIBUTE, gpu_of_pool
from dra_driver.sizes import MIB
from dra_driver.watching import Watcher

# After this long without a working watch, as when RBAC forbids it, the pods are taken to be unknown.
_STALE_SECONDS = 60.0
_VERDICT_SECONDS = 1.0


class NodeRooms:
    """Safe to use from any thread."""

    def __init__(self, kube: Kube, inventory: Inventory) -> None:
        self._inventory = inventory
        self._nodes = Watcher(kube, NODES.path(), read_node, self._node_changed)
        # Not the guard's ledgers, which show room as free too late for the pods that replace its tenants.
        self._claims = Watcher(kube, CLAIMS.path(), summarise_claim, self._claim_changed)
        self._spares = Watcher(
            kube, SLICES.path(), _read_spare, self._spare_changed, fieldSelector=f"spec.driver={DRIVER}"
        )
        self.watchers: list[Watcher[Any]] = [self._nodes, self._claims, self._spares]
        self._pods = Watcher(kube, PODS.path(), _read_bound, self._pod_changed, fieldSelector=LIVE_PODS)
        self._follows_pods = False
        self._lock = threading.Lock()
        self._requested: dict[str, Amounts] = {}
        self._shares: dict[str, list[Share]] = defaultdict(list)
        self._spare: dict[tuple[str, str], int] = {}
        self._rooms: dict[str, NodeRoom] = {}
        self._outdated: set[str] = set()
        self._built_for: object = None
        self._verdict = False, 0.0
        self._reachable = lru_cache(32)(self._find_reachable)

    def follow_pods(self) -> None:
        """Apart from `watchers`, so that a replica is ready whether or not it may watch pods."""
        if not self._follows_pods:
            self._follows_pods = True
            self._pods.start()

    def knows_pods(self) -> bool:
        return self._pods.synced.is_set() and self._pods.age() < _STALE_SECONDS

    def has_borrowers(self) -> bool:
        return bool(self._spare)

    def is_cpu_short(self) -> bool:
        verdict, until = self._verdict
        if time.monotonic() >= until:
            verdict = is_cpu_short(self._current().values())
            self._verdict = verdict, time.monotonic() + _VERDICT_SECONDS
        return verdict

    def open_to(self, spec: Json) -> list[NodeRoom]:
        """The GPU nodes on which a pod with this spec may run, going by their labels and taints."""
        rooms = self._current()
        return [rooms[name] for name in self._names_open_to(spec) if name in rooms]

    def others_open_to(self, spec: Json) -> Iterator[NodeRoom]:
        """The same of the nodes without GPUs, ours or the device plugin's, in a random order."""
        rooms = self._current()
        names = [name for name in self._names_open_to(spec) if name not in rooms]
        random.shuffle(names)
        for name in names:
            node = self._nodes.get(name)
            if node and HOSTNAME in node.labels and not node.allocatable.get(WHOLE_GPU):
                has, requested = amounts_in(node.allocatable), self._requested.get(name, Amounts())
                yield NodeRoom(node.labels[HOSTNAME], (), 0, 0, has, requested)

    def _names_open_to(self, spec: Json) -> list[str]:
        tolerations = tuple(tuple(each.items()) for each in spec.get("tolerations") or ())
        return self._reachable(NodeConstraints.of_pod(spec), tolerations)

    def _find_reachable(
        self, constraints: NodeConstraints, tolerations: Iterable[Iterable[tuple[str, str]]]
    ) -> list[str]:
        tolerated = list(map(dict, tolerations))
        return [
            name
            for name, node in self._nodes.snapshot().items()
            if not node.cordoned
            and all(taint.tolerated_by(tolerated) for taint in node.taints)
            and constraints.fit(name, node.labels)
        ]

    def _current(self) -> Mapping[str, NodeRoom]:
        knows_pods = self.knows_pods()
        with self._lock:
            if self._built_for != (wanted := (self._inventory.revision, knows_pods)):
                self._built_for, self._rooms, self._outdated = wanted, {}, set(self._inventory.nodes())
            if self._outdated:
                # Replaced and never changed, because readers hold it without the lock.
                rooms = self._rooms.copy()
                for name in self._outdated:
                    if room := self._room(name, knows_pods):
                        rooms[name] = room
                    else:
                        rooms.pop(name, None)
                self._rooms, self._outdated = rooms, set()
            return self._rooms

    def _room(self, name: str, knows_pods: bool) -> NodeRoom | None:
        kinds = {kind: count for kind, count in self._inventory.kinds_on(name).items() if not kind.profile}
        known = self._nodes.get(name)
        if not kinds or not known or HOSTNAME not in known.labels:
            return None
        idle, parts = Counter(kinds), 0.0
        openings: dict[GpuKind, list[Opening]] = defaultdict(list)
        shares = self._shares.get(name, ())
        for pool, mode in {each.pool: each.mode for each in shares if each.mode}.items():
            if (gpu := self._inventory.in_pool(pool)) and not gpu.mig:
                idle[kind := GpuKind.of(gpu)] -= 1
                free = kind.memory - sum(each.memory or 0 for each in shares if each.pool == pool)
                if free > 0 and not kind.slots:
                    openings[kind].append(Opening(mode, free, self._spare.get((name, gpu.name))))
                    parts += free / kind.memory
        idle = +idle
        return NodeRoom(
            hostname=known.labels[HOSTNAME],
            groups=tuple(GpuGroup(kind, idle[kind], tuple(openings[kind])) for kind in kinds),
            gpus=sum(kinds.values()),
            unbooked=idle.total() + parts,
            allocatable=amounts_in(known.allocatable),
            requested=self._requested.get(name, Amounts()) if knows_pods else Amounts(),
        )

    def _node_changed(self, name: str, old: object, new: object) -> None:
        # A new cache, since a search that is under way would fill a cleared one with what was.
        self._reachable = lru_cache(32)(self._find_reachable)
        with self._lock:
            self._outdated.add(name)

    def _claim_changed(self, key: str, old: ClaimSummary | None, new: ClaimSummary | None) -> None:
        with self._lock:
            for share in old.shares if old else ():
                self._shares[share.node].remove(share)
                self._outdated.add(share.node)
                if not self._shares[share.node]:
                    del self._shares[share.node]
            for share in new.shares if new else ():
                self._shares[share.node].append(share)
                self._outdated.add(share.node)

    def _spare_changed(
        self, key: str, old: tuple[str, str, int] | None, new: tuple[str, str, int] | None
    ) -> None:
        with self._lock:
            if old:
                self._spare.pop(old[:2], None)
            if new:
                self._spare[new[:2]] = new[2]
            self._outdated.update(each[0] for each in (old, new) if each)

    def _pod_changed(
        self, key: str, old: tuple[str, Amounts] | None, new: tuple[str, Amounts] | None
    ) -> None:
        with self._lock:
            for bound, change in ((old, operator.sub), (new, operator.add)):
                if bound:
                    node, requests = bound
                    total = Amounts(*map(change, self._requested.pop(node, Amounts()), requests))
                    if total.pods:
                        self._requested[node] = total
                    if self._inventory.kinds_on(node):
                        self._outdated.add(node)


def amounts_in(thousandths: Mapping[str, int]) -> Amounts:
    return Amounts(*(thousandths.get(name, 0) for name in Amounts._fields))


def _read_spare(resource_slice: Json) -> tuple[str, str, int] | None:
    spec = resource_slice["spec"]
    spare = (spec.get("devices") or [{}])[0].get("attributes", {}).get(SPARE_ATTRIBUTE)
    return (spec["nodeName"], gpu_of_pool(spec["pool"]["name"]), spare["int"] * MIB) if spare else None


def _read_bound(pod: Json) -> tuple[str, Amounts] | None:
    if not (node := pod["spec"].get("nodeName")):
        return None
    return node, amounts_in(read_spec(pod).requests)
