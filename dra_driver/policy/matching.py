"""Which GPUs a rule picks, and when two rules are bound to pick the same one."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class GpuFacts:
    index: int
    uuid: str
    product: str


def fold_product(name: str) -> str:
    """NVML writes a product with spaces and node labels write it with hyphens; both mean the same."""
    return re.sub(r"[\s-]+", " ", name.lower()).strip()


@dataclass(frozen=True)
class Match:
    """A GPU must meet every criterion that is not empty, by having any one of its values."""

    node_labels: tuple[tuple[str, frozenset[str]], ...] = ()
    indices: frozenset[int] = frozenset()
    uuids: frozenset[str] = frozenset()  # GPU- and lower case
    products: frozenset[str] = frozenset()  # folded patterns
    missing_labels: frozenset[str] = frozenset()  # the node must have none of them

    def picks(self, gpu: GpuFacts, node_labels: Mapping[str, str]) -> bool:
        return (
            all(node_labels.get(key) in values for key, values in self.node_labels)
            and self.missing_labels.isdisjoint(node_labels)
            and (not self.indices or gpu.index in self.indices)
            and (not self.uuids or gpu.uuid[:4].upper() + gpu.uuid[4:].lower() in self.uuids)
            and (not self.products or bool(self._product_pattern.match(fold_product(gpu.product))))
        )

    def must_overlap(self, other: "Match") -> bool:
        """Whether some GPU that one of the two spells out is picked by the other, on any node."""
        return self._leads_into(other) or other._leads_into(self)

    def _leads_into(self, other: "Match") -> bool:
        # Every node has a GPU 0, so a rule for whole nodes spells that one out too.
        whole_nodes = self == Match(self.node_labels, missing_labels=self.missing_labels)
        mine = replace(self, indices=frozenset({0})) if whole_nodes else self
        labels = dict(self.node_labels)
        return (
            _meets(mine.indices, other.indices)
            and other.missing_labels <= self.missing_labels
            and _meets(self.uuids, other.uuids)
            and all(_meets(labels.get(key, frozenset()), values) for key, values in other.node_labels)
            and (_meets(self.products, other.products) or any(map(other._covers, self.products)))
        )

    def _covers(self, pattern: str) -> bool:
        # Matching a pattern as if it were a name proves nothing where a ? could stand for its *.
        unsure = "*" in pattern and any("?" in own for own in self.products)
        return not unsure and bool(self._product_pattern.match(pattern))

    @cached_property
    def _product_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(fnmatch.translate(own.replace("[", "[[]")) for own in self.products))


def _meets(mine: frozenset[T], wanted: frozenset[T]) -> bool:
    return not wanted or not mine.isdisjoint(wanted)
