"""Which kinds of GPU a request could land on. It may count too many, but not too few."""

from collections.abc import Iterable
from dataclasses import dataclass

from dra_driver.devices import GpuKind
from dra_driver.names import Mode
from dra_driver.selector_terms import allows, means_slots, terms_of


@dataclass(frozen=True)
class Reach:
    kinds: tuple[GpuKind, ...]
    # Whether it is certain to get plain slots, to which the scheduler's faults with shares do not apply.
    slots_only: bool

    @property
    def shareable(self) -> list[GpuKind]:
        return [kind for kind in self.kinds if kind.slots is None]


def reach(mode: Mode, selectors: Iterable[str], gpus: Iterable[GpuKind]) -> Reach:
    terms = terms_of(selectors)
    kinds = [kind for kind in gpus if mode in kind.offers and all(allows(term, kind) for term in terms)]
    kinds.sort(key=lambda kind: (kind.memory, kind.product))
    plain = any(map(means_slots, terms))
    return Reach(tuple(kinds), plain or (bool(kinds) and all(kind.slots for kind in kinds)))
