"""What a claim is charged against its namespace's GPU-memory budget. The controller and `status` both ask.

Claims are read without pydantic, into small values that are equal for like claims, because there may be
10,000 of them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dra_driver.claim_specs import memory_of, options_of, requests_of, selectors_of
from dra_driver.devices import PublishedGpu
from dra_driver.errors import GpufracError
from dra_driver.names import CLASS_OF_MODE, DRIVER
from dra_driver.selector_terms import allows, means_another_driver, terms_of
from dra_driver.shares import read_grants
from dra_driver.sizes import MIB, ambiguity_of, parse_size, round_up_to_mib

BUDGET_ANNOTATION = f"{DRIVER}/memory-budget"
"""On a Namespace: the most GPU memory that it may claim, such as `320Gi`."""
GUARANTEE_ANNOTATION = f"{DRIVER}/memory-guarantee"
"""On a Namespace: the GPU memory that it can take back from namespaces that hold more than theirs."""
SET_ASIDE_ANNOTATION = f"{DRIVER}/budget-set-aside"
"""Written by the controller on a claim that cannot be placed, and so keeps no other out of the budget."""

_MOST_CACHED = 4096
_NEARLY_A_SIZE = re.compile(r"([0-9]{1,7}(?:\.[0-9]{1,3})?)\s*(?:([gt])b?|(m)b|(g)ig\w*|)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Budget:
    """A budget or a guarantee. One that cannot be read is zero, with the reason in `problem`."""

    memory: int
    problem: str | None = None
    warning: str | None = None


def read_budget(namespace: Mapping[str, Any]) -> Budget | None:
    """The budget on a Namespace object, if it has one."""
    return _read_amount(namespace, BUDGET_ANNOTATION, "budget")


def read_guarantee(namespace: Mapping[str, Any]) -> Budget | None:
    """The allocated memory that a Namespace is entitled to, if it says. What it holds above is borrowed."""
    return _read_amount(namespace, GUARANTEE_ANNOTATION, "guarantee")


def _read_amount(namespace: Mapping[str, Any], annotation: str, noun: str) -> Budget | None:
    metadata = namespace["metadata"]
    text = (metadata.get("annotations") or {}).get(annotation)
    if text is None:
        return None
    try:
        return Budget(_parse_budget(text), warning=ambiguity_of(text))
    except GpufracError as error:
        meant = _probably_meant(text) or "320Gi"
        fix = f"kubectl annotate --overwrite namespace {metadata['name']} {annotation}={meant}"
        return Budget(
            0, f"the GPU memory {noun} of namespace {metadata['name']} {error}: correct it, as in `{fix}`"
        )


def _probably_meant(text: str) -> str | None:
    if not (match := _NEARLY_A_SIZE.fullmatch(text.strip())):
        return None
    number, *units = match.groups()
    # A bare number as large as a GPU's MiB is in MiB, as the annotation gpu-memory has it.
    return f"{number}{next(filter(None, units), 'G' if float(number) < 8000 else 'M').upper()}i"


def _parse_budget(text: str) -> int:
    try:
        size = parse_size(text[:200])
    except ValueError:
        raise GpufracError(f"is {text[:64]!r}, which is not a size") from None
    if size and size < MIB:
        raise GpufracError(f"is {text[:64]!r}, which is neither 0 nor at least 1Mi")
    return size // MIB * MIB


@dataclass(frozen=True, slots=True)
class Option:
    """A request's `exactly`, or one of its `firstAvailable`."""

    device_class: str
    selectors: tuple[str, ...]
    memory: int | None
    # None for allocationMode: All.
    count: int | None


@dataclass(frozen=True, slots=True)
class Wanted:
    """A claim that is not allocated: the options of each request."""

    requests: tuple[tuple[Option, ...], ...]
    # Whether it has SET_ASIDE_ANNOTATION.
    set_aside: bool = False


@dataclass(frozen=True, slots=True)
class Held:
    """An allocated claim."""

    memory: int
    # The pool of each device that is charged in full: a fixed slot, or a share with no usable amount.
    slots: tuple[str, ...] = ()


Demand = Wanted | Held


def read_demand(claim: Mapping[str, Any]) -> Demand:
    allocation = (claim.get("status") or {}).get("allocation")
    if allocation is None:
        wanted = read_wanted(claim.get("spec") or {})
        marked = SET_ASIDE_ANNOTATION in ((claim.get("metadata") or {}).get("annotations") or {})
        return _shared(Wanted(wanted.requests, set_aside=True)) if marked else wanted
    memory, slots = 0, []
    for grant in read_grants(allocation):
        if amount := grant.memory:
            memory += round_up_to_mib(amount)
        else:
            slots.append(grant.pool)
    return Held(memory, tuple(slots))


def read_wanted(spec: Mapping[str, Any]) -> Wanted:
    """`spec` is a claim's, or a template's `spec.spec`."""
    return _shared(Wanted(tuple(tuple(map(_option, _chargeable(request))) for request in requests_of(spec))))


def _chargeable(request: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    return (option for option in options_of(request) if not option.get("adminAccess"))


def _option(option: Mapping[str, Any]) -> Option:
    return Option(
        device_class=option.get("deviceClassName", ""),
        selectors=selectors_of(option),
        memory=memory_of(option),
        count=None if option.get("allocationMode") == "All" else max(1, option.get("count") or 1),
    )


@lru_cache(_MOST_CACHED)
def _shared(wanted: Wanted) -> Wanted:
    return wanted


def our_classes(specs: Mapping[str, Mapping[str, Any]]) -> dict[str, tuple[str, ...]]:
    """The selectors of each DeviceClass, whatever its name, that is seen to reach this driver's GPUs.

    Any other is charged when its claim is allocated: charging it sooner would take a NIC for a GPU.
    """
    found: dict[str, tuple[str, ...]] = {name: () for name in CLASS_OF_MODE.values() if name not in specs}
    for name, spec in specs.items():
        selectors = selectors_of(spec)
        drivers = [(entry.get("opaque") or {}).get("driver") for entry in spec.get("config") or ()]
        named = not selectors or DRIVER in drivers or any(DRIVER in each for each in selectors)
        if named and not any(map(means_another_driver, terms_of(selectors))):
            found[name] = selectors
    return found


@dataclass(frozen=True, slots=True)
class Usage:
    """What a namespace's claims are charged."""

    allocated: int = 0
    waiting: int = 0
    # Those that wait and are not counted.
    set_aside: int = 0

    @property
    def counted(self) -> int:
        return self.allocated + self.waiting


class Tariff:
    """Prices claims on one state of the cluster. `classes` is from `our_classes`."""

    def __init__(
        self, gpus: Iterable[PublishedGpu], classes: Mapping[str, tuple[str, ...]], sees_gpus: bool = True
    ) -> None:
        self._sees_gpus = sees_gpus
        self._gpus = {gpu.pool: gpu for gpu in gpus}
        self._classes = classes
        self._largest_slot = max((gpu.slot_memory for gpu in self._gpus.values() if gpu.slots), default=0)
        self._price = lru_cache(_MOST_CACHED)(self._work_out)
        self._fits_a_node = lru_cache(_MOST_CACHED)(self._try_each_node)

    def charge(self, demand: Demand) -> int:
        if isinstance(demand, Wanted):
            return sum(max(map(self._price, options), default=0) for options in demand.requests)
        return demand.memory + sum(
            self._gpus[pool].slot_memory if pool in self._gpus else self._largest_slot
            for pool in demand.slots
        )

    def total(self, demands: Counter[Demand]) -> int:
        return sum(self.charge(demand) * count for demand, count in demands.items())

    def can_place(self, demand: Demand) -> bool:
        """False only if no node that there is now could serve the claim, even with all its GPUs free."""
        return isinstance(demand, Held) or not self._sees_gpus or self._fits_a_node(demand.requests)

    def counts(self, demand: Demand) -> bool:
        """Whether the claim keeps others out of the budget."""
        return isinstance(demand, Held) or (not demand.set_aside and self.can_place(demand))

    def usage(self, demands: Counter[Demand]) -> Usage:
        allocated = self.total(Counter({d: n for d, n in demands.items() if isinstance(d, Held)}))
        aside = self.total(Counter({d: n for d, n in demands.items() if not self.counts(d)}))
        return Usage(allocated, self.total(demands) - allocated - aside, aside)

    def _try_each_node(self, requests: tuple[tuple[Option, ...], ...]) -> bool:
        """Each request must fit by itself, and the least that they take must fit the node together."""
        free: Counter[str] | None = None
        for options in requests:
            reached = [(option, self._reach(option)) for option in options]
            if not options or any(gpus is None for _, gpus in reached):
                continue
            least: dict[str, int] = {}
            for option, gpus in reached:
                places: Counter[str] = Counter()
                for gpu in gpus or ():
                    places[gpu.node] += gpu.slots or gpu.memory // (option.memory or gpu.memory or 1)
                taken = (option.memory or 0) * (option.count or 1)
                for node in (node for node, count in places.items() if count >= (option.count or 1)):
                    least[node] = min(taken, least.get(node, taken))
            free = self._memory_by_node() if free is None else free
            free = Counter(
                {n: free[n] - taken for n, taken in least.items() if n in free and free[n] >= taken}
            )
        return free is None or bool(free)

    def _memory_by_node(self) -> Counter[str]:
        memory: Counter[str] = Counter()
        for gpu in self._gpus.values():
            memory[gpu.node] += gpu.memory
        return memory

    def _reach(self, option: Option) -> list[PublishedGpu] | None:
        """The GPUs that are large enough and that it may select. None if it is not seen to be ours."""
        if option.device_class not in self._classes:
            return None
        terms = terms_of([*self._classes[option.device_class], *option.selectors])
        if any(map(means_another_driver, terms)):
            return None
        return [
            gpu
            for gpu in self._gpus.values()
            if gpu.slot_memory >= (option.memory or 0) and all(allows(term, gpu) for term in terms)
        ]

    def _work_out(self, option: Option) -> int:
        if (gpus := self._reach(option)) is None:
            return 0
        if option.count is None:
            by_node: dict[str, int] = defaultdict(int)
            for gpu in gpus:
                by_node[gpu.node] += gpu.memory if gpu.slots else option.memory or gpu.memory
            return max(by_node.values(), default=0)
        # A slot rounds a request up, but one GPU with large slots must not raise the price of every claim.
        if option.memory and not (gpus and all(gpu.slots for gpu in gpus)):
            return option.memory * option.count
        return max((gpu.slot_memory for gpu in gpus), default=0) * option.count
