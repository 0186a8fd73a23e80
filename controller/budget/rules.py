"""Whether a namespace has room, given its claims and the approvals that may not show among them yet.

The ledger holds only approvals in flight, so its size does not depend on how many claims the namespace has.
Whoever drops an entry, having seen its claim, records that claim's resourceVersion in `seen`. Nobody may
count from a view of the claims that is older than that.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from controller.cluster.withdrawal import POD_CLAIM, owner_of
from dra_driver.charges import Demand, Tariff, read_demand
from dra_driver.claims import ApiModel
from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.leases import COMMIT_SECONDS
from dra_driver.top_ups import TopUp

FORMAT = 1
# An entry takes at most 500 bytes, of the 256 KiB that an object's annotations may have.
MOST_ENTRIES = 500
# The leader says again who is first well within this time. Without a leader, no pod stays first for good.
TURN_SECONDS = 120.0


@dataclass(frozen=True, slots=True)
class ClaimState:
    uid: str
    # The same for every attempt to create it, so that retries replace one another's approvals.
    key: str
    version: int
    demand: Demand
    name: str = ""
    created: str = ""
    deleted: bool = False
    # The UID of the pod for which it was made from a template.
    pod: str = ""


def pod_claim_key(pod_uid: str, name: str) -> str:
    return f"{pod_uid}/{name}"


def owning_pod(claim: Json) -> Json | None:
    return owner_of(claim, ["Pod"])


def read_claim(claim: Json) -> ClaimState:
    metadata = claim["metadata"]
    key = metadata["name"]
    if owner := owner_of(claim):
        key = pod_claim_key(owner["uid"][:36], metadata["annotations"][POD_CLAIM][:63])
    return ClaimState(
        uid=metadata["uid"],
        key=key,
        version=int(metadata.get("resourceVersion") or 0),
        demand=read_demand(claim),
        name=metadata["name"],
        created=metadata.get("creationTimestamp") or "",
        deleted="deletionTimestamp" in metadata,
        pod=owner["uid"] if owner and owner["kind"] == "Pod" else "",
    )


class Entry(ApiModel):
    memory: int
    time: float
    # Empty for a claim that its pod is yet to be given.
    uid: str = ""
    # For an allocation, the claim's resourceVersion on top of which it would commit.
    allocates: int = 0
    # Where `memory` is that of an earlier attempt: when that was, and the most that any has asked since.
    earlier: tuple[float, int] | None = None

    def after(self, old: "Entry") -> "Entry":
        """Either attempt may be the one that commits, so the greater is held, but only for its own time."""
        peak, (asked_at, since) = old.memory, old.earlier or (old.time, 0)
        if abs(self.time - asked_at) >= COMMIT_SECONDS:
            peak, asked_at, since = since, old.time, 0
        held = {"memory": peak, "earlier": (asked_at, max(since, self.memory))} if peak > self.memory else {}
        # No two attempts have the same time, so that undoing one never undoes another.
        time = math.nextafter(old.time, math.inf) if 0 <= old.time - self.time < 1 else self.time
        return self.model_copy(update={**held, "time": time, "allocates": max(old.allocates, self.allocates)})

    def expired(self, now: float) -> bool:
        # abs(), so that a writer whose clock ran ahead cannot hold the memory for long.
        return abs(now - self.time) >= COMMIT_SECONDS


class Turn(ApiModel):
    """A pod's place among those that wait for the budget. By default, that of a claim which has no pod."""

    priority: int = 0
    created: str = "9999"
    name: str = ""
    # In the ledger: what it needs, and when that was last said.
    memory: int = 0
    time: float = 0

    @property
    def rank(self) -> tuple[int, str, str]:
        return -self.priority, self.created, self.name

    def keeps_out(self, other: "Turn", needed: int, room: int) -> bool:
        """A pod of the same priority may pass, unless it would take the room that this one could have now."""
        takes_its_room = self.rank < other.rank and room - needed < self.memory <= room
        return self.priority > other.priority or takes_its_room


class Ledger(ApiModel):
    format: int = FORMAT
    seen: int = 0
    entries: dict[str, Entry] = {}  # noqa: RUF012 - pydantic copies defaults
    # Only for the order: a controller that does not know this field drops it, and no budget is passed.
    first: Turn | None = None


@dataclass
class View:
    """One namespace's claims at one moment."""

    claims: dict[str, ClaimState] = field(default_factory=dict)
    # The same claims by key, and counted by what they ask.
    keys: dict[str, ClaimState] = field(default_factory=dict)
    demands: Counter[Demand] = field(default_factory=Counter)
    # The last versions of claims that went a short while ago, by UID and by key.
    gone: dict[str, int] = field(default_factory=dict)

    def add(self, claim: ClaimState) -> None:
        self.claims[claim.uid] = self.keys[claim.key] = claim
        self.demands[claim.demand] += 1

    def remove(self, claim: ClaimState) -> None:
        del self.claims[claim.uid]
        if self.keys.get(claim.key) is claim:
            del self.keys[claim.key]
        self.demands[claim.demand] -= 1
        if not self.demands[claim.demand]:
            del self.demands[claim.demand]

    def copy(self) -> "View":
        return View(self.claims.copy(), self.keys.copy(), self.demands.copy(), self.gone.copy())

    def outcome_at(self, key: str, entry: Entry) -> int | None:
        """A version at which the approved write has either committed or lost its chance, if this has one."""
        claim = self.claims.get(entry.uid) if entry.uid else self.keys.get(key)
        if claim is None:
            return self.gone.get(entry.uid or key)
        return claim.version if claim.version > entry.allocates else None


@dataclass(frozen=True)
class Creation:
    claim: ClaimState
    # The pod's other claims, by key. Room is set aside for all at once, or pods that each got half of what
    # they need could wait for one another for ever.
    siblings: Mapping[str, Demand] = field(default_factory=dict)
    turn: Turn = field(default_factory=Turn)
    # Whether Kubernetes tries it again, so that there is a place to keep.
    waits: bool = False
    # Whether its pod cannot be placed at present, which has it count the claims that are set aside.
    stuck: bool = False


@dataclass
class Receipt:
    """What an approval did to the ledger."""

    written: Entry | None = None
    replaced: Entry | None = None


@dataclass(frozen=True)
class Allocation:
    """`claim` has the version on top of which it would commit."""

    claim: ClaimState
    receipt: Receipt = field(default_factory=Receipt, compare=False)
    top_up: TopUp | None = None

    @property
    def key(self) -> str:
        return f"@{self.claim.uid}"


Request = Creation | Allocation


@dataclass(frozen=True)
class Excess:
    needed: int
    used: int
    budget: int
    # The part of `used` that is not allocated.
    waiting: int = 0
    # If there is room, the pod that it is kept for.
    behind: Turn | None = None


class Draft:
    """The next version of one namespace's ledger. Nothing it decides holds until that is stored by CAS.

    `view` is no older than `ledger.seen`. If an entry has expired, it was read after the ledger.
    """

    def __init__(self, ledger: Ledger, view: View, tariff: Tariff, now: float) -> None:
        self._view, self._tariff, self._now = view, tariff, now
        self._seen = ledger.seen
        self._entries: dict[str, Entry] = {}
        for key, entry in ledger.entries.items():
            if (version := view.outcome_at(key, entry)) is not None:
                self._seen = max(self._seen, version)
            elif not entry.expired(now):
                self._entries[key] = entry
        usage = tariff.usage(view.demands)
        self._charged, self.allocated, self.set_aside = usage.counted, usage.allocated, usage.set_aside
        self.first = ledger.first if ledger.first and abs(now - ledger.first.time) < TURN_SECONDS else None

    @property
    def ledger(self) -> Ledger:
        return Ledger(seen=self._seen, entries=self._entries, first=self.first)

    @property
    def used(self) -> int:
        return self._charged + self._in_flight(allocations=False)

    def holds(self, key: str) -> bool:
        """Whether that claim is in `used` already."""
        return key in self._view.keys or key in self._entries

    def claim(self, key: str) -> ClaimState | None:
        return self._view.keys.get(key)

    def claims(self) -> Iterable[ClaimState]:
        return self._view.claims.values()

    def put_first(self, turn: Turn | None, instead_of: Turn | None = None) -> None:
        """A pod that has become first since `instead_of` was read stays so, unless `turn` is ahead of it."""
        old = self.first
        if old and old.rank != (instead_of and instead_of.rank) and not (turn and turn.rank < old.rank):
            return
        unchanged = old and turn and (old.rank, old.memory) == (turn.rank, turn.memory)
        if not (old and unchanged and abs(self._now - old.time) < TURN_SECONDS / 2):
            self.first = turn and turn.model_copy(update={"time": self._now})

    def admit(self, request: Request, budget: int) -> Excess | None:
        """Records `request`, or says why not. Raises GpufracError."""
        claim = request.claim
        memory = self._tariff.charge(claim.demand)
        if isinstance(request, Allocation):
            new = {request.key: Entry(memory=memory, time=self._now, uid=claim.uid, allocates=claim.version)}
            used = self.allocated + self._in_flight(allocations=True, but=[*new])
            # Any other claim was let into the budget as it was created. A top-up comes after all of those.
            waiting = self._admitted_and_waiting() if request.top_up else 0
            used += waiting
        else:
            new = {
                key: Entry(memory=self._tariff.charge(demand), time=self._now)
                for key, demand in request.siblings.items()
                if not self.holds(key)
            } | {claim.key: Entry(memory=memory, time=self._now, uid=claim.uid)}
            used = self._charged + self._in_flight(allocations=False, but=[*new])
            used += self.set_aside if request.stuck else 0
        for key in new.keys() & self._entries.keys():
            new[key] = new[key].after(self._entries[key])
        needed = sum(entry.memory for entry in new.values())
        if isinstance(request, Allocation):
            if replaced := self._view.claims.get(request.top_up.replaces if request.top_up else ""):
                needed -= self._tariff.charge(replaced.demand)
            if used + needed > budget:
                return Excess(needed, used, budget, waiting)
        elif excess := self._take_turn(request, Excess(needed, used, budget, used - self.allocated)):
            return excess
        if len(self._entries | new) > MOST_ENTRIES:
            raise GpufracError(f"over {MOST_ENTRIES} claims are being admitted in this namespace: try again")
        if isinstance(request, Allocation):
            request.receipt.written = new[request.key]
            request.receipt.replaced = self._entries.get(request.key)
        self._entries |= new
        return None

    def undo(self, refused: Allocation) -> None:
        """An earlier attempt may still commit, so its entry is put back. A later attempt's is left alone."""
        if refused.key in self._entries and self._entries[refused.key] == refused.receipt.written:
            del self._entries[refused.key]
            if refused.receipt.replaced:
                self._entries[refused.key] = refused.receipt.replaced

    def _take_turn(self, request: Creation, figures: Excess) -> Excess | None:
        first, turn, room = self.first, request.turn, figures.budget - figures.used
        if figures.needed > room:
            if request.waits and not request.stuck and figures.needed <= figures.budget:
                self.put_first(turn.model_copy(update={"memory": figures.needed}))
            return figures
        if first and first.rank == turn.rank:
            self.first = first.model_copy(update={"memory": 0})
        # A pod's later claims have had their room since its first.
        elif first and request.claim.key not in self._entries and first.keeps_out(turn, figures.needed, room):
            return replace(figures, behind=first)
        return None

    def _admitted_and_waiting(self) -> int:
        """Less those whose allocations are in flight, which count as allocated."""
        claims = (self._view.claims.get(entry.uid) for entry in self._entries.values() if entry.allocates)
        moving = sum(self._tariff.charge(c.demand) for c in claims if c and self._tariff.counts(c.demand))
        return self.used - self.allocated - moving

    def _in_flight(self, *, allocations: bool, but: Sequence[str] = ()) -> int:
        entries = (entry for key, entry in self._entries.items() if key not in but)
        return sum(entry.memory for entry in entries if bool(entry.allocates) is allocations)
