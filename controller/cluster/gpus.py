"""The cluster's GPUs, as their slices describe them, with summaries that cost nothing to read."""

import threading
from collections import Counter
from collections.abc import Mapping

from dra_driver.devices import GpuKind, PublishedGpu, read_slice
from dra_driver.kube import SLICES, Kube
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher


class Inventory:
    """Safe to read from any thread."""

    def __init__(self, kube: Kube) -> None:
        self.watcher = Watcher(
            kube, SLICES.path(), read_slice, self._update, fieldSelector=f"spec.driver={DRIVER}"
        )
        self.kinds: frozenset[GpuKind] = frozenset()
        # Rises when a GPU comes, goes or changes kind, but not with its mode: a key for derived caches.
        self.revision = 0
        self._lock = threading.Lock()
        self._by_pool: dict[str, PublishedGpu] = {}
        self._total: Counter[GpuKind] = Counter()
        self._by_node: dict[str, Counter[GpuKind]] = {}

    def in_pool(self, pool: str) -> PublishedGpu | None:
        return self._by_pool.get(pool)

    def kinds_on(self, node: str) -> Mapping[GpuKind, int]:
        """How many GPUs of each kind `node` has."""
        return self._by_node.get(node, {})

    def nodes(self) -> Mapping[str, Mapping[GpuKind, int]]:
        """`kinds_on` for every node. This copies, so cache what follows from it under `revision`."""
        with self._lock:
            return dict(self._by_node)

    def _update(self, key: str, old: PublishedGpu | None, new: PublishedGpu | None) -> None:
        if new:
            self._by_pool[new.pool] = new
        elif old and self._by_pool.get(old.pool) is old:
            del self._by_pool[old.pool]
        before, after = (gpu and (gpu.node, GpuKind.of(gpu)) for gpu in (old, new))
        if before == after:
            return
        with self._lock:
            for place, change in ((before, -1), (after, 1)):
                if place:
                    self._count(*place, change)
            self.kinds = frozenset(self._total)
            self.revision += 1

    def _count(self, node: str, kind: GpuKind, change: int) -> None:
        # Counters are replaced and never changed, because readers hold them without the lock.
        self._total = self._total + Counter({kind: change})
        if on_node := self._by_node.get(node, Counter()) + Counter({kind: change}):
            self._by_node[node] = on_node
        else:
            del self._by_node[node]
