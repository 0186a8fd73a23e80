"""Keeps each node's ledger in its Lease: approvals on the way in, and tidying behind them."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from controller.guard.rules import ClaimState, Conflict, Draft, read_claim
from dra_driver.approvals import ANNOTATION, Ledger, lease_name
from dra_driver.kube import CLAIMS, LEASES, Json, Kube
from dra_driver.leases import Batcher, LedgerLeases, trimmed
from dra_driver.names import pool_name
from dra_driver.shares import allocation_of, node_of, read_grants
from dra_driver.top_ups import read_top_up
from dra_driver.watching import Watcher

# Long enough for an approval to commit and show on the watch, which saves reading the claim.
_RECHECK_SECONDS = 1.0


@dataclass
class _Node:
    name: str
    # What the watch shows allocated here, by UID.
    watched: dict[str, ClaimState] = field(default_factory=dict)
    # The newest that this replica knows of. If it is stale, the write fails and it is read again.
    lease: Json | None = None
    batcher: Batcher[ClaimState, Conflict | None] = field(default_factory=Batcher)


class Ledgers:
    """Any number of replicas may each have one: they agree through compare-and-swap alone."""

    def __init__(
        self,
        kube: Kube,
        namespace: str,
        has_gpus: Callable[[str], bool],
        clock: Callable[[], float] = time.time,
        capacity: Callable[[str], int | None] = lambda pool: None,
    ) -> None:
        self._capacity = capacity
        self.claims = Watcher(kube, CLAIMS.path(), _allocated, self._claim_changed)
        self.leases = Watcher(kube, LEASES.path(namespace), _ours, self._lease_changed)
        self.work_due = threading.Event()
        self._kube = kube
        self._store = LedgerLeases(kube, namespace, "mode-guard", ANNOTATION)
        self._has_gpus = has_gpus
        self._clock = clock
        self._lock = threading.Lock()
        self._nodes: dict[str, _Node] = {}
        self._due: dict[str, float] = {}

    def approve(self, claim: ClaimState) -> Conflict | None:
        """Records `claim` unless it conflicts."""
        if conflict := self._beside_unreadable(claim):
            return conflict
        with self._lock:
            node = self._node(claim.node)
        return node.batcher.ask(claim, lambda claims: self._update(node, claims)[1])

    def rehearse(self, claim: ClaimState) -> Conflict | None:
        """What `approve` would answer."""
        ledger = self._store.read(self._store.find(lease_name(claim.node)), Ledger)
        return self._beside_unreadable(claim) or self._draft(claim.node, ledger or Ledger()).admit(claim)

    def only_shrinks(self, claim: Json) -> bool:
        """Whether it is a top-up that books no more than one which is still allocated."""
        if not (top_up := read_top_up(claim)) or top_up.grows:
            return False
        with self._lock:
            node = self._nodes.get(node_of(allocation_of(claim)) or "")
            return node is not None and top_up.replaces in node.watched

    def tidy(self) -> None:
        """Brings the ledgers that are due in line with the claims."""
        with self._lock:
            names = [name for name, due in self._due.items() if due <= self._clock()]
            for name in names:
                del self._due[name]
            nodes = [self._node(name) for name in names]
        failure = None
        for node in nodes:
            unsettled = True
            try:
                with node.batcher.turn():
                    draft, _ = self._update(node, [])
                    unsettled = bool(draft.doubts())
                    if not draft.entries and not self._has_gpus(node.name):
                        self._retire(node)
            except Exception as error:  # One node's trouble must not keep the others locked.
                failure = error
            finally:
                if unsettled:
                    self._schedule(node.name, _RECHECK_SECONDS)
        if failure:
            raise failure

    def sweep(self) -> None:
        """Has the Leases of nodes that publish no GPUs any more looked at."""
        with self._lock:
            gone = [name for name in self._nodes if not self._has_gpus(name)]
        for name in gone:
            self._schedule(name, 0)

    def _beside_unreadable(self, claim: ClaimState) -> Conflict | None:
        """A claim that cannot be read may hold all of its GPUs, in any mode."""
        for key, other in self.claims.unreadable().items():
            pools = {grant.pool for grant in read_grants(allocation_of(other))}
            for gpu in claim.gpus:
                if pool_name(claim.node, gpu) in pools and key != f"{claim.namespace}/{claim.name}":
                    return Conflict(
                        gpu, "is held by a claim that gpufrac cannot read, which its controller's log names"
                    )
        return None

    def _update(self, node: _Node, claims: Sequence[ClaimState]) -> tuple[Draft, list[Conflict | None]]:
        """Admits `claims` or, given none, settles every doubt."""

        def revise(lease: Json | None) -> tuple[Ledger | None, tuple[Draft, list[Conflict | None]]]:
            # A node gets its Lease with its first approval.
            ledger = self._store.read(lease, Ledger) if lease else Ledger()
            draft = self._draft(node.name, ledger or Ledger())
            if not claims:
                draft.settle(draft.doubts())
            conflicts = [draft.admit(claim) for claim in claims]
            stands = ledger is not None and draft.entries == ledger.claims and all(conflicts)
            return None if stands else Ledger(claims=draft.entries), (draft, conflicts)

        known = node.lease
        lease, outcome = self._store.update(
            lease_name(node.name), known, revise, {"holderIdentity": node.name}
        )
        if lease is not known:
            self._remember(node.name, lease, outdated=known)
        return outcome

    def _draft(self, name: str, ledger: Ledger) -> Draft:
        with self._lock:
            watched = dict(self._nodes[name].watched) if name in self._nodes else {}
        return Draft(name, ledger.claims, watched, self._look_up, self._clock(), self._capacity)

    def _look_up(self, namespace: str, name: str) -> ClaimState | None:
        claim = self._kube.find(CLAIMS.path(namespace, name))
        return read_claim(claim) if claim else None

    def _retire(self, node: _Node) -> None:
        if lease := node.lease:
            if (ledger := self._store.read(lease, Ledger)) and ledger.claims:
                return  # An approval has just come in through another replica.
            self._store.delete(lease)
            node.lease = None
        with self._lock:
            if not (node.watched or node.batcher.waiting or node.lease):
                self._nodes.pop(node.name, None)

    def _node(self, name: str) -> _Node:
        if name not in self._nodes:
            self._nodes[name] = _Node(name)
        return self._nodes[name]

    def _schedule(self, node: str, delay: float) -> None:
        due = self._clock() + delay
        with self._lock:
            self._due[node] = min(due, self._due.get(node, due))
        if not delay:
            self.work_due.set()

    def _remember(self, name: str, lease: Json | None, outdated: Json | None = None) -> None:
        with self._lock:
            node = self._node(name)
            # The watch echoes a write after later ones have been made.
            if not (lease and node.lease) or node.lease is outdated or _age(lease) >= _age(node.lease):
                node.lease = lease

    def _claim_changed(self, key: str, old: ClaimState | None, new: ClaimState | None) -> None:
        with self._lock:
            if old:
                self._node(old.node).watched.pop(old.uid, None)
            if new:
                self._node(new.node).watched[new.uid] = new
        if old:
            self._schedule(old.node, 0)  # Pods of another mode may be waiting for this GPU.
        if new:
            self._schedule(new.node, 0 if new.top_up else _RECHECK_SECONDS)  # The node waits for a top-up.

    def _lease_changed(self, key: str, old: Json | None, new: Json | None) -> None:
        if known := new or old:
            node = known["spec"]["holderIdentity"]
            self._remember(node, new)
            self._schedule(node, _RECHECK_SECONDS if new else 0)


def _age(lease: Json) -> tuple[int, str]:
    """Orders resourceVersions, which are decimal numbers. Only a hint: a wrong guess costs one more read."""
    version = lease["metadata"]["resourceVersion"]
    return len(version), version


def _allocated(claim: Json) -> ClaimState | None:
    return state if (state := read_claim(claim)).gpus else None


def _ours(lease: Json) -> Json | None:
    node = (lease.get("spec") or {}).get("holderIdentity")
    return trimmed(lease) if node and lease["metadata"]["name"] == lease_name(node) else None
