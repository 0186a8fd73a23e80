"""Keeps each budgeted namespace's ledger in a Lease, on which the replicas agree by compare-and-swap."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from pydantic import ValidationError

from controller.admission import TIMEOUT_SECONDS
from controller.budget.accounts import Accounts
from controller.budget.rules import FORMAT, Draft, Excess, Ledger, Request
from dra_driver.claims import ApiModel
from dra_driver.errors import GpufracError
from dra_driver.kube import LEASES, ApiError, Json, Kube
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

ANNOTATION = f"{DRIVER}/budget-approvals"
_LABELS = {"app.kubernetes.io/name": "gpufrac", "app.kubernetes.io/component": "budget"}
_SUFFIX = "-budget"


class _Versioned(ApiModel):
    format: int = FORMAT


@dataclass
class _Queue:
    waiting: list[tuple[Request, Future[Excess | None]]] = field(default_factory=list)
    writing: threading.Lock = field(default_factory=threading.Lock)
    # What this replica wrote last, which its watch may not show yet.
    written: Json | None = None


class Ledgers:
    def __init__(
        self, kube: Kube, home: str, accounts: Accounts, clock: Callable[[], float] = time.time
    ) -> None:
        """`home` is the controller's own namespace, where no tenant can edit a ledger."""
        selector = ",".join(f"{key}={value}" for key, value in _LABELS.items())
        self.leases = Watcher(kube, LEASES.path(home), _ours, labelSelector=selector)
        self._kube = kube
        self._home = home
        self._accounts = accounts
        self._clock = clock
        self._lock = threading.Lock()
        self._queues: dict[str, _Queue] = defaultdict(_Queue)

    def approve(self, namespace: str, request: Request, budget: int) -> Excess | None:
        """Records `request` if there is room. Those that arrive during a write share the next one."""
        outcome: Future[Excess | None] = Future()
        with self._lock:
            queue = self._queues[namespace]
            queue.waiting.append((request, outcome))
        with queue.writing:
            if not outcome.done():
                with self._lock:
                    batch, queue.waiting = queue.waiting, []
                try:
                    answers = self._update(namespace, queue, [each for each, _ in batch], budget)
                except Exception as error:
                    for _, waiter in batch:
                        waiter.set_exception(error)
                else:
                    for (_, waiter), answer in zip(batch, answers, strict=True):
                        waiter.set_result(answer)
        return outcome.result()

    def draft(self, namespace: str) -> Draft:
        """The account as it stands, for reading and for dry runs."""
        return self._draft(namespace, _readable(self._newest(namespace)))

    def tidy(self, namespace: str) -> None:
        """Drops the entries that are settled, and makes the Lease if there is none or it is damaged."""
        with self._lock:
            queue = self._queues[namespace]
        with queue.writing:
            self._update(namespace, queue, [], 0)

    def sweep(self) -> None:
        """Deletes the Leases of namespaces that have no budget any more."""
        for lease in self.leases.snapshot().values():
            metadata = lease["metadata"]
            namespace = metadata["name"].removesuffix(_SUFFIX)
            if self._accounts.budgets.get(namespace) is None:
                preconditions = {key: metadata[key] for key in ("uid", "resourceVersion")}
                self._kube.delete(self._path(namespace), {"preconditions": preconditions})
        with self._lock:
            for namespace in self._queues.keys() - self._accounts.budgets.snapshot().keys():
                del self._queues[namespace]

    def _update(
        self, namespace: str, queue: _Queue, requests: Sequence[Request], budget: int
    ) -> list[Excess | None]:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        lease = self._newest(namespace)
        while True:
            ledger = _readable(lease)
            draft = self._draft(namespace, ledger)
            answers = [draft.admit(request, budget) for request in requests]
            # An approval is always written: only the write shows that `lease` was current.
            if all(answers) and ledger is not None and (requests or draft.ledger.entries == ledger.entries):
                return answers
            try:
                queue.written = self._write(namespace, lease, draft.ledger)
                return answers
            except ApiError as error:
                if error.status not in ((404, 409) if lease else (409,)) or time.monotonic() > deadline:
                    raise
            lease = queue.written = self._kube.find(self._path(namespace))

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

    def _write(self, namespace: str, lease: Json | None, ledger: Ledger) -> Json:
        metadata: Json = dict(lease["metadata"]) if lease else {"name": f"{namespace}{_SUFFIX}"}
        metadata.pop("managedFields", None)
        metadata["labels"] = metadata.get("labels", {}) | _LABELS
        metadata["annotations"] = metadata.get("annotations", {}) | {ANNOTATION: ledger.model_dump_json()}
        if lease:
            return self._kube.replace(self._path(namespace), {"metadata": metadata})
        return self._kube.create(LEASES.path(self._home), {"metadata": metadata})

    def _path(self, namespace: str) -> str:
        return LEASES.path(self._home, f"{namespace}{_SUFFIX}")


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
