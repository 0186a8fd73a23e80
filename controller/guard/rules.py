"""Which allocations a node's ledger admits, and which of its entries still stand.

A watch may lag, so it only ever raises a doubt. An entry is dropped, and an allocation refused, on the word
of `look_up`, which reads the claim from the API server after the ledger was read.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dra_driver.approvals import Approval, Attempt
from dra_driver.kube import Json
from dra_driver.leases import COMMIT_SECONDS
from dra_driver.mig import is_instance
from dra_driver.names import FINALIZER, Mode, gpu_of_pool, pool_name
from dra_driver.shares import allocation_of, node_of, read_grants
from dra_driver.sizes import format_size
from dra_driver.top_ups import TopUp, read_top_up
from dra_driver.wording import comparable


@dataclass(frozen=True, slots=True)
class ClaimState:
    """A claim at one resourceVersion, and the GPUs to which its allocation gives a mode."""

    uid: str
    namespace: str
    name: str
    version: str = field(compare=False)
    node: str = ""
    gpus: Mapping[str, Mode] = field(default_factory=dict)
    # A GPU to which it gives two.
    mixes: str | None = None
    lacks_finalizer: bool = False
    memory: Mapping[str, int] = field(default_factory=dict)
    # Each as its GPU's name and its own.
    slots: tuple[tuple[str, str], ...] = ()
    top_up: TopUp | None = None

    def approval(self, now: float, *, is_allocated: bool = False) -> Approval:
        return Approval(
            namespace=self.namespace,
            name=self.name,
            gpus=dict(self.gpus),
            time=now,
            version=self.version,
            memory=dict(self.memory),
            top_up=self.top_up if is_allocated else None,
        )


def read_claim(claim: Json) -> ClaimState:
    node, mixes = "", None
    gpus: dict[str, Mode] = {}
    memory: dict[str, int] = {}
    slots = []
    for grant in read_grants(allocation_of(claim)):
        # Prepare refuses a bad config or amount, with an event. Refused here, it would be retried for ever.
        if (mode := grant.mode) is None:
            continue
        node, gpu = grant.node, grant.gpu
        if gpus.setdefault(gpu, mode) is not mode:
            mixes = gpu
        if amount := grant.memory:
            memory[gpu] = memory.get(gpu, 0) + amount
        elif grant.amount is None and (grant.device != gpu or is_instance(gpu)):
            slots.append((gpu, grant.device))
    if top_up := read_top_up(claim):  # It may book no memory at all, and the node must still learn of it.
        node = node_of(allocation_of(claim)) or ""
        gpus = {gpu_of_pool(size.pool): top_up.mode for size in top_up.sizes}
    meta = claim["metadata"]
    identity = meta["uid"], meta["namespace"], meta["name"], meta["resourceVersion"]
    return ClaimState(*identity, node, gpus, mixes, lacks_finalizer(claim), memory, tuple(slots), top_up)


def lacks_finalizer(claim: Json) -> bool:
    """Whether it is in use without FINALIZER, and can still be given it."""
    meta = claim["metadata"]
    in_use = bool((claim.get("status") or {}).get("reservedFor"))
    return in_use and FINALIZER not in meta.get("finalizers", ()) and not meta.get("deletionTimestamp")


@dataclass(frozen=True)
class Conflict:
    gpu: str
    # Follows the GPU's name in a sentence.
    reason: str


LookUp = Callable[[str, str], ClaimState | None]


class Draft:
    """The next version of one node's ledger. Nothing it decides holds until `entries` is stored by CAS."""

    def __init__(
        self,
        node: str,
        entries: Mapping[str, Approval],
        watched: Mapping[str, ClaimState],
        look_up: LookUp,
        now: float,
        capacity: Callable[[str], int | None],
    ) -> None:
        """`watched` is what the watch shows allocated on the node, by UID. `capacity` is that of a pool."""
        self._capacity = capacity
        self.entries = dict(entries)
        self._node = node
        self._watched = watched
        self._look_up = look_up
        self._now = now
        self._live: dict[str, ClaimState | None] = {}

    def doubts(self) -> list[str]:
        """The claims on which the ledger and the watch differ."""
        recorded = {uid: (entry.gpus, entry.top_up) for uid, entry in self.entries.items()}
        seen = {uid: (claim.gpus, claim.top_up) for uid, claim in self._watched.items()}
        return [uid for uid in recorded | seen if recorded.get(uid) != seen.get(uid)]

    def settle(self, uids: Iterable[str]) -> None:
        """Makes these claims' entries true: adds, corrects or drops each."""
        for uid in uids:
            entry = self.entries.get(uid)
            known = entry or self._watched.get(uid)
            if known is None:
                continue
            if uid not in self._live:
                live = self._look_up(known.namespace, known.name)
                self._live[uid] = live if live and live.uid == uid else None
            if standing := self._standing(entry, self._live[uid]):
                self.entries[uid] = standing
            else:
                self.entries.pop(uid, None)

    def admit(self, claim: ClaimState) -> Conflict | None:
        """Records `claim`, which is about to be allocated on top of `claim.version`, or says why not."""
        earlier = self.entries.get(claim.uid)
        # Only the claim itself shows that an attempt whose time is up did not commit.
        if earlier and (earlier.version != claim.version or any(map(self._expired, _attempts(earlier)))):
            self.settle([claim.uid])
            if (kept := self.entries.get(claim.uid)) and kept.version != claim.version:
                return self._conflict(claim)  # A late request, which must not displace its successor's entry.
        if conflict := self._conflict(claim):
            return conflict
        approval = claim.approval(self._now)
        if earlier := self.entries.get(claim.uid):
            # Any request on one version may be the one that commits, but each only in its own time.
            others = [
                each for each in _attempts(earlier) if (each.gpus, each.memory) != (claim.gpus, claim.memory)
            ]
            approval = _covering(approval, [*others, *_attempts(approval)])
        self.entries[claim.uid] = approval
        return None

    def _conflict(self, claim: ClaimState) -> Conflict | None:
        holders: Iterable[tuple[str, Approval | ClaimState]] = [*self.entries.items(), *self._watched.items()]
        for uid, holder in holders:
            if _clash(holder.gpus, claim.gpus):
                # It may just have been released. And if the ledger lacks it, the plugin has yet to publish
                # its mode, without which the scheduler would make the same choice again.
                self.settle([uid])
                if uid in self.entries and (conflict := _clash(self.entries[uid].gpus, claim.gpus)):
                    return conflict
        overbooked = (self._overbooking(claim, gpu) for gpu in claim.memory)
        return self._slot_taken(claim) or next(filter(None, overbooked), None)

    def _slot_taken(self, claim: ClaimState) -> Conflict | None:
        """The scheduler may have chosen a slot just before a hold's pod was given it."""
        for uid, holder in self._watched.items() if claim.slots else ():
            if uid != claim.uid and not set(holder.slots).isdisjoint(claim.slots):
                self.settle([uid])
                if (live := self._live[uid]) and (taken := set(live.slots).intersection(claim.slots)):
                    gpu, slot = min(taken)
                    return Conflict(gpu, f"has given {slot} to another claim")
        return None

    def _overbooking(self, claim: ClaimState, gpu: str) -> Conflict | None:
        """Schedulers before 1.34.4 and 1.35.1 can book memory twice, and prepare would strand the pod."""
        if (capacity := self._capacity(pool_name(self._node, gpu))) is None:
            return None
        replaced = claim.top_up.replaces if claim.top_up else ""

        def others() -> dict[str, int]:
            entries = self.entries.items()
            return {uid: each.memory[gpu] for uid, each in entries if gpu in each.memory and uid != claim.uid}

        def wanted() -> int:
            return claim.memory[gpu] - others().get(replaced, 0)

        # Those that the watch no longer shows are the likeliest to have gone, so they are read first.
        unread = sorted(others(), key=self._watched.__contains__, reverse=True)
        while wanted() > (free := max(0, capacity - sum(others().values()))):
            if not unread:
                amount = format_size(wanted()) + (" more" if claim.top_up else "")
                return Conflict(gpu, comparable(f"has {format_size(free)} free, so it cannot take {amount}"))
            self.settle([unread.pop()])
        return None

    def _standing(self, entry: Approval | None, live: ClaimState | None) -> Approval | None:
        if live is None:
            return None
        if live.node == self._node:
            return (
                entry
                if entry and (entry.gpus, entry.memory, entry.top_up) == (live.gpus, live.memory, live.top_up)
                else live.approval(self._now, is_allocated=True)
            )
        if entry is None or entry.version != live.version:
            return None
        pending = [each for each in _attempts(entry) if not self._expired(each)]
        return _covering(entry, pending) if pending else None

    def _expired(self, attempt: Attempt) -> bool:
        # abs(), so that a writer whose clock ran ahead cannot lock a GPU for long.
        return abs(self._now - attempt.time) >= COMMIT_SECONDS


def _attempts(entry: Approval) -> Sequence[Attempt]:
    return entry.attempts or [Attempt(gpus=entry.gpus, time=entry.time, memory=entry.memory)]


def _covering(entry: Approval, attempts: Sequence[Attempt]) -> Approval:
    """`entry`, holding just what it takes for any one of `attempts` to commit."""
    gpus: dict[str, Mode] = {}
    memory: dict[str, int] = {}
    for attempt in attempts:
        gpus |= attempt.gpus
        memory |= {gpu: max(amount, memory.get(gpu, 0)) for gpu, amount in attempt.memory.items()}
    time, several = max(each.time for each in attempts), tuple(attempts) if len(attempts) > 1 else ()
    return entry.model_copy(update={"gpus": gpus, "memory": memory, "time": time, "attempts": several})


def _clash(held: Mapping[str, Mode], wanted: Mapping[str, Mode]) -> Conflict | None:
    for gpu, mode in wanted.items():
        if held.get(gpu, mode) is not mode:
            return Conflict(gpu, f"already runs {held[gpu]}, so it cannot take {mode}")
    return None
