"""Each namespace's use of its GPU-memory budget and guarantee, and the reserved tiers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dra_driver.charges import (
    Budget,
    Demand,
    Tariff,
    Wanted,
    our_classes,
    read_budget,
    read_demand,
    read_guarantee,
)
from dra_driver.cluster.idle_timeouts import IdleTimeout, read_idle_timeout
from dra_driver.devices import GpuKind, PublishedGpu
from dra_driver.kube import Json
from dra_driver.policy.classes import read_reservations, reservation_of
from dra_driver.reservations import Reservations, steer
from dra_driver.sizes import format_size
from dra_driver.wording import comparable


@dataclass(frozen=True, slots=True)
class WaitingClaim:
    name: str
    # None if it was written by hand, and so belongs to no pod.
    pod: str | None
    memory: int
    # Whether it keeps other claims out of the budget.
    counted: bool


@dataclass(frozen=True)
class Account:
    budget: Budget
    # What is allocated, and what the claims ask that wait and are counted.
    used: int
    waiting: tuple[WaitingClaim, ...] = ()
    set_aside: int = 0

    @property
    def allocated(self) -> int:
        return self.used - sum(claim.memory for claim in self.waiting if claim.counted)


@dataclass(frozen=True)
class Teams:
    # By namespace. None if no Namespace can be read.
    accounts: Mapping[str, Account] | None = None
    # The namespaces of each reserved tier.
    reservations: Mapping[str, frozenset[str]] = field(default_factory=dict)
    tariff: Tariff | None = None
    kinds: frozenset[GpuKind] = frozenset()
    # The selectors of each class that reaches our GPUs.
    classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # By namespace. Measured against allocated memory.
    guarantees: Mapping[str, Budget] = field(default_factory=dict)
    # The allocated memory of each namespace that has a guarantee, and the memory of all GPUs.
    allocated: Mapping[str, int] = field(default_factory=dict)
    capacity: int | None = None
    # By namespace.
    idle_timeouts: Mapping[str, IdleTimeout] = field(default_factory=dict)

    def steered(self, spec: Json, namespace: str) -> Json:
        """The spec of a claim that is created with `spec` now."""
        return steer(spec, namespace, Reservations(self.reservations, self.kinds), self.classes)


class Demands:
    """Counts claims as they are listed, so that budgets need no list of their own."""

    def __init__(self) -> None:
        self.by_namespace: dict[str, Counter[Demand]] = defaultdict(Counter)
        # Each claim that is not allocated: its name, its pod's, and what it asks.
        self.waiting: dict[str, list[tuple[str, str | None, Wanted]]] = defaultdict(list)

    def note(self, claim: Json) -> None:
        metadata, demand = claim["metadata"], read_demand(claim)
        self.by_namespace[metadata["namespace"]][demand] += 1
        if isinstance(demand, Wanted):
            pods = (each["name"] for each in metadata.get("ownerReferences") or () if each["kind"] == "Pod")
            self.waiting[metadata["namespace"]].append((metadata["name"], next(pods, None), demand))

    def account(self, namespace: str, budget: Budget, tariff: Tariff) -> Account:
        usage = tariff.usage(self.by_namespace[namespace])
        waiting = tuple(
            WaitingClaim(name, pod, memory, tariff.counts(wanted))
            for name, pod, wanted in self.waiting[namespace]
            if (memory := tariff.charge(wanted))
        )
        return Account(budget, usage.counted, waiting, usage.set_aside)


def assemble_teams(
    namespaces: Iterable[Json] | None,
    classes: Iterable[Json],
    gpus: Iterable[PublishedGpu],
    demands: Demands,
    sees_gpus: bool = True,
) -> Teams:
    """`namespaces` are those whose claims were seen."""
    by_name = {each["metadata"]["name"]: each for each in classes}
    gpus, ours = list(gpus), our_classes({name: each["spec"] for name, each in by_name.items()})
    tariff, kinds = Tariff(gpus, ours, sees_gpus), frozenset(map(GpuKind.of, gpus))
    named = {each["metadata"]["name"]: each for each in namespaces or ()}
    budgets = {name: read_budget(each) for name, each in named.items()}
    guarantees = {name: found for name in sorted(named) if (found := read_guarantee(named[name]))}
    accounts = {
        name: demands.account(name, budget, tariff) for name, budget in sorted(budgets.items()) if budget
    }
    notes = map(reservation_of, by_name.values())
    return Teams(
        accounts=None if namespaces is None else accounts,
        reservations=read_reservations(notes),
        tariff=tariff,
        kinds=kinds,
        classes=ours,
        guarantees=guarantees,
        allocated={name: tariff.usage(demands.by_namespace[name]).allocated for name in guarantees},
        capacity=sum(gpu.memory for gpu in gpus) if sees_gpus else None,
        idle_timeouts={name: given for name in sorted(named) if (given := read_idle_timeout(named[name]))},
    )


def above_budget(namespace: str, guarantee: Budget | None, budget: Budget | None) -> str | None:
    """A warning, if the namespace can never have all of its guarantee."""
    if not (guarantee and budget) or budget.problem or guarantee.memory <= budget.memory:
        return None
    return comparable(
        f"The guarantee of {namespace}, {format_size(guarantee.memory)}, is above its budget of "
        f"{format_size(budget.memory)}, which is all that it can get: lower the one or raise the other."
    )


def overpromised(guarantees: Mapping[str, Budget], capacity: int | None) -> str | None:
    """A warning, if the guarantees cannot all be kept at once."""
    total = sum(each.memory for each in guarantees.values())
    if capacity is None or total <= capacity:
        return None
    return comparable(
        f"Guarantees add up to {format_size(total)}, but the cluster's GPUs have {format_size(capacity)} "
        "now, so not all can be kept at once: lower some, or add GPUs."
    )
