"""Keeps each budgeted namespace's ledger in a Lease, on which the replicas agree by compare-and-swap."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from controller.budget.accounts import Accounts
from controller.budget.rules import Draft, Excess, Ledger, Request, Turn
from dra_driver.kube import LEASES, Json, Kube
from dra_driver.leases import Batcher, LedgerLeases, trimmed
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher

ANNOTATION = f"{DRIVER}/budget-approvals"
"""Written by the controller on the Lease `NAMESPACE-budget`: the claims that it has just approved."""
_SUFFIX = "-budget"


@dataclass
class _Queue:
    batcher: Batcher[Request, Excess | None] = field(default_factory=Batcher)
    # What this replica wrote last, which its watch may not show yet.
    written: Json | None = None


class Ledgers:
    def __init__(
        self, kube: Kube, home: str, accounts: Accounts, clock: Callable[[], float] = time.time
    ) -> None:
        """`home` is the controller's own namespace, where no tenant can edit a ledger."""
        self._store = LedgerLeases(kube, home, "budget", ANNOTATION)
        self.leases = Watcher(kube, LEASES.path(home), self._ours)
        self._home = home
        self._accounts = accounts
        self._clock = clock
        self._lock = threading.Lock()
        self._queues: dict[str, _Queue] = defaultdict(_Queue)

    def approve(self, namespace: str, request: Request, budget: int) -> Excess | None:
        """Records `request` if there is room."""
        with self._lock:
            queue = self._queues[namespace]
        return queue.batcher.ask(request, lambda requests: self._update(namespace, queue, requests, budget))

    def draft(self, namespace: str) -> Draft:
        """The account as it stands, for reading and for dry runs."""
        return self._draft(namespace, self._store.read(self._newest(namespace), Ledger))

    def tidy(self, namespace: str) -> None:
        """Drops the entries that are settled, and makes the Lease if there is none or it is damaged."""
        self.amend(namespace, lambda draft: None)

    def announce(self, namespace: str, old: Turn | None, new: Turn | None) -> None:
        if old or new:
            self.amend(namespace, lambda draft: draft.put_first(new, instead_of=old))

    def amend(self, namespace: str, change: Callable[[Draft], None]) -> None:
        """Tidies, and stores what `change` does to the draft. It may be called more than once."""
        with self._lock:
            queue = self._queues[namespace]
        with queue.batcher.turn():
            self._update(namespace, queue, [], 0, change)

    def sweep(self) -> None:
        """Deletes the Leases of namespaces that have no budget any more."""
        for lease in self.leases.snapshot().values():
            if self._accounts.budgets.get(lease["metadata"]["name"].removesuffix(_SUFFIX)) is None:
                self._store.delete(lease)
        with self._lock:
            for namespace in self._queues.keys() - self._accounts.budgets.snapshot().keys():
                del self._queues[namespace]

    def _update(
        self,
        namespace: str,
        queue: _Queue,
        requests: Sequence[Request],
        budget: int,
        change: Callable[[Draft], None] = lambda draft: None,
    ) -> list[Excess | None]:
        def revise(lease: Json | None) -> tuple[Ledger | None, list[Excess | None]]:
            ledger = self._store.read(lease, Ledger)
            draft = self._draft(namespace, ledger)
            change(draft)
            answers = [draft.admit(request, budget) for request in requests]
            stands = (
                all(answers)
                and ledger is not None
                and draft.first == ledger.first
                and (requests or draft.ledger.entries == ledger.entries)
            )
            return None if stands else draft.ledger, answers

        known = self._newest(namespace)
        lease, answers = self._store.update(f"{namespace}{_SUFFIX}", known, revise, {})
        if lease is not known:
            queue.written = lease
        return answers

    def _draft(self, namespace: str, ledger: Ledger | None) -> Draft:
        now = self._clock()
        # A watch may be far behind, so only a fresh list shows that an approval never committed.
        trusted = ledger is not None and not any(entry.expired(now) for entry in ledger.entries.values())
        view = self._accounts.watched(namespace, ledger.seen) if ledger and trusted else None
        if ledger is None or view is None:
            view = self._accounts.listed(namespace)
            newest = max((claim.version for claim in view.claims.values()), default=0)
            ledger = (ledger or Ledger()).model_copy(update={"seen": newest})
        return Draft(ledger, view, self._accounts.tariff(), now)

    def _newest(self, namespace: str) -> Json | None:
        queue = self._queues.get(namespace)
        watched = self.leases.get(f"{self._home}/{namespace}{_SUFFIX}")
        known = [lease for lease in (watched, queue.written if queue else None) if lease]
        return max(known, key=lambda lease: int(lease["metadata"]["resourceVersion"]), default=None)

    def _ours(self, lease: Json) -> Json | None:
        labelled = self._store.labels.items() <= (lease["metadata"].get("labels") or {}).items()
        return trimmed(lease) if labelled and lease["metadata"]["name"].endswith(_SUFFIX) else None
