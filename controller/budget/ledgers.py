"""Keeps each budgeted namespace's ledger in a Lease, on which the replicas agree by compare-and-swap."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pydantic import ValidationError

from controller.admission import TIMEOUT_SECONDS
from controller.budget.accounts import Accounts
from controller.budget.rules import FORMAT, Draft, Excess, Ledger, Request
from controller.leases import Batcher, LedgerLeases
from dra_driver.claims import ApiModel
from dra_driver.errors import GpufracError
from dra_driver.kube import LEASES, ApiError, Json, Kube
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

ANNOTATION = f"{DRIVER}/budget-approvals"
_SUFFIX = "-budget"


class _Versioned(ApiModel):
    format: int = FORMAT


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
        selector = ",".join(f"{key}={value}" for key, value in self._store.labels.items())
        self.leases = Watcher(kube, LEASES.path(home), _ours, labelSelector=selector)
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
        return self._draft(namespace, _readable(self._newest(namespace)))

    def tidy(self, namespace: str) -> None:
        """Drops the entries that are settled, and makes the Lease if there is none or it is damaged."""
        with self._lock:
            queue = self._queues[namespace]
        with queue.batcher.writing:
            self._update(namespace, queue, [], 0)

    def sweep(self) -> None:
        """Deletes the Leases of namespaces that have no budget any more."""
        for lease in self.leases.snapshot().values():
            if self._accounts.budgets.get(lease["metadata"]["name"].removesuffix(_SUFFIX)) is None:
                self._store.delete(lease)
        with self._lock:
            for namespace in self._queues.keys() - self._accounts.budgets.snapshot().keys():
                del self._queues[namespace]

    def _update(
        self, namespace: str, queue: _Queue, requests: Sequence[Request], budget: int
    ) -> list[Excess | None]:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        name, lease = f"{namespace}{_SUFFIX}", self._newest(namespace)
        while True:
            ledger = _readable(lease)
            draft = self._draft(namespace, ledger)
            answers = [draft.admit(request, budget) for request in requests]
            # An approval is always written: only the write shows that `lease` was current.
            if all(answers) and ledger is not None and (requests or draft.ledger.entries == ledger.entries):
                return answers
            if stored := self._store.swap(name, lease, draft.ledger.model_dump_json(), {}):
                queue.written = stored
                return answers
            if time.monotonic() > deadline:
                raise ApiError(409, f"Lease {name} keeps changing")
            lease = queue.written = self._store.find(name)

    def _draft(self, namespace: str, ledger: Ledger | None) -> Draft:
        now = self._clock()
        # A watch may be far behind, so only a fresh list shows that an approval never committed.
        trusted = ledger is not None and not any(entry.expired(now) for entry in ledger.entries.values())
        view = self._accounts.watched(namespace, ledger.seen) if ledger and trusted else None
        if ledger is None or view is None:
            view = self._accounts.listed(namespace)
            newest = max((claim.version for claim in view.claims.values()), default=0)
            ledger = Ledger(seen=newest, entries=ledger.entries if ledger else {})
        return Draft(ledger, view, self._accounts.tariff(), now)

    def _newest(self, namespace: str) -> Json | None:
        queue = self._queues.get(namespace)
        watched = self.leases.get(f"{self._home}/{namespace}{_SUFFIX}")
        known = [lease for lease in (watched, queue.written if queue else None) if lease]
        return max(known, key=lambda lease: int(lease["metadata"]["resourceVersion"]), default=None)


def _ours(lease: Json) -> Json | None:
    lease["metadata"].pop("managedFields", None)
    return lease if lease["metadata"]["name"].endswith(_SUFFIX) else None


def _readable(lease: Json | None) -> Ledger | None:
    """None if it has to be built again. Raises GpufracError for one from a newer version."""
    if lease is None:
        return None
    name, text = lease["metadata"]["name"], (lease["metadata"].get("annotations") or {}).get(ANNOTATION, "")
    try:
        if (found := _Versioned.model_validate_json(text).format) <= FORMAT:
            return Ledger.model_validate_json(text)
    except ValidationError:
        log.warning("Lease %s is damaged, and is built again", name)
        return None
    raise GpufracError(
        f"Lease {name} has format {found}, from a newer gpufrac: upgrade this one or, after a rollback, "
        "delete the Lease"
    )
