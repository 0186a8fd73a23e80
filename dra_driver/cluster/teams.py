"""Each namespace's use of its GPU-memory budget, and the reserved tiers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dra_driver.charges import Budget, Demand, Tariff, our_classes, read_budget, read_demand, read_guarantee
from dra_driver.devices import GpuKind, PublishedGpu
from dra_driver.kube import Json
from dra_driver.policy.classes import read_reservations, reservation_of
from dra_driver.reservations import Reservations, steer


@dataclass(frozen=True)
class Account:
    budget: Budget
    used: int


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

    def steered(self, spec: Json, namespace: str) -> Json:
        """The spec of a claim that is created with `spec` now."""
        return steer(spec, namespace, Reservations(self.reservations, self.kinds), self.classes)


class Demands:
    """Counts claims as they are listed, so that budgets need no list of their own."""

    def __init__(self) -> None:
        self.by_namespace: dict[str, Counter[Demand]] = defaultdict(Counter)

    def note(self, claim: Json) -> None:
        self.by_namespace[claim["metadata"]["namespace"]][read_demand(claim)] += 1


def assemble_teams(
    namespaces: Iterable[Json] | None, classes: Iterable[Json], gpus: Iterable[PublishedGpu], demands: Demands
) -> Teams:
    """`namespaces` are those whose claims were seen."""
    by_name = {each["metadata"]["name"]: each for each in classes}
    gpus, ours = list(gpus), our_classes({name: each["spec"] for name, each in by_name.items()})
    tariff, kinds = Tariff(gpus, ours), frozenset(map(GpuKind.of, gpus))
    named = {each["metadata"]["name"]: each for each in namespaces or ()}
    budgets = {name: read_budget(each) for name, each in named.items()}
    guarantees = {name: found for name in sorted(named) if (found := read_guarantee(named[name]))}
    accounts = {
        name: Account(budget, tariff.total(demands.by_namespace[name]))
        for name, budget in sorted(budgets.items())
        if budget
    }
    notes = map(reservation_of, by_name.values())
    return Teams(
        None if namespaces is None else accounts, read_reservations(notes), tariff, kinds, ours, guarantees
    )
