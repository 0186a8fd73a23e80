"""What budgets are counted from: the namespaces with one or a guarantee, their claims, and the prices."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from controller.budget.rules import ClaimState, View, read_claim
from controller.cluster.gpus import Inventory
from dra_driver.charges import Tariff, read_budget, read_guarantee
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, NAMESPACES, Kube
from dra_driver.leases import COMMIT_SECONDS
from dra_driver.watching import Watcher

# How long to wait for the watch before reading the claims instead.
_LAG_SECONDS = 0.5
_POLL_SECONDS = 0.005

Classes = Mapping[str, tuple[str, ...]]


class Accounts:
    """Safe to read from any thread."""

    def __init__(self, kube: Kube, inventory: Inventory, classes: Callable[[], Classes]) -> None:
        self.budgets = Watcher(kube, NAMESPACES.path(), read_budget)
        self.guarantees = Watcher(kube, NAMESPACES.path(), read_guarantee)
        self.claims = Watcher(kube, CLAIMS.path(), read_claim, self._claim_changed)
        self.classes = classes
        self._kube = kube
        self._inventory = inventory
        self._lock = threading.Lock()
        self._following = False
        self._views: dict[str, View] = defaultdict(View)
        self._departures: deque[tuple[float, str, ClaimState]] = deque()
        self._priced: tuple[tuple[int, Classes], Tariff] | None = None

    def follow_if_needed(self) -> None:
        """A cluster with no budget or guarantee is spared a copy of every claim."""
        if not self._following and (self.budgets.snapshot() or self.guarantees.snapshot()):
            self._following = True
            self.claims.start()

    def tariff(self) -> Tariff:
        state, priced = (self._inventory.revision, self.classes()), self._priced
        if priced is None or priced[0] != state:
            priced = self._priced = state, Tariff(self._inventory.watcher.snapshot().values(), state[1])
        return priced[1]

    def allocated(self, namespace: str) -> int | None:
        """As the watch shows it. None until that has begun."""
        view = self.watched(namespace, 0)
        return self.tariff().usage(view.demands).allocated if view else None

    def watched(self, namespace: str, since: int) -> View | None:
        """None if the watch does not reach the version `since` soon, or lacks a claim that it cannot read."""
        deadline = time.monotonic() + _LAG_SECONDS
        while self.claims.version and int(self.claims.version) < since and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if not self.claims.version or int(self.claims.version) < since:
            return None
        if any(key.startswith(f"{namespace}/") for key in self.claims.unreadable()):
            return None
        with self._lock:
            return self._views[namespace].copy() if namespace in self._views else View()

    def listed(self, namespace: str) -> View:
        """As the API server has them now. Raises GpufracError."""
        view = View()
        for claim in self._kube.items(CLAIMS.path(namespace)):
            try:
                view.add(read_claim(claim))
            except Exception as error:
                raise GpufracError(
                    f"the GPU memory of namespace {namespace} cannot be counted, because its ResourceClaim "
                    f"{claim['metadata']['name']} cannot be read ({error!r:.200}): delete that claim"
                ) from error
        return view

    def _claim_changed(self, key: str, old: ClaimState | None, new: ClaimState | None) -> None:
        namespace, now = key.partition("/")[0], time.monotonic()
        with self._lock:
            view = self._views[namespace]
            if old:
                view.remove(old)
            if new:
                view.add(new)
            if old and not (new and new.uid == old.uid):
                view.gone |= dict.fromkeys((old.uid, old.key), old.version)
                self._departures.append((now, namespace, old))
            while self._departures and now - self._departures[0][0] > COMMIT_SECONDS:
                self._forget(*self._departures.popleft()[1:])

    def _forget(self, namespace: str, claim: ClaimState) -> None:
        view = self._views[namespace]
        view.gone.pop(claim.uid, None)
        view.gone.pop(claim.key, None)
        if not (view.claims or view.gone):
            del self._views[namespace]
