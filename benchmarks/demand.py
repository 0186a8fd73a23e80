"""A seeded stream of pods for the packing benchmark, and how many of them other schemes would hold."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dra_driver.names import Mode
from dra_driver.sizes import MIB

GIB = 1024 * MIB
# An H100's MIG instances have 1, 2, 4 or 8 eighths of its memory. Real ones offer a little less than this.
_MIG_EIGHTH = 10 * GIB
_MIG_INSTANCES = 7


@dataclass(frozen=True)
class Kind:
    name: str
    percent: int
    mode: Mode
    # Each as likely as the next.
    sizes_gib: tuple[int, ...]
    cpu: str
    # Its pods are replicas of this many Services, which the scheduler spreads by default.
    services: int = 0


MIX = (
    Kind("notebook", 40, Mode.TIME_SLICING, (4, 8, 16), "1"),
    Kind("embedding", 25, Mode.SM_SHARING, (2, 3, 6), "1", services=30),
    Kind("model", 35, Mode.SM_SHARING, (12, 18, 24, 36), "4", services=40),
)


@dataclass(frozen=True)
class Demand:
    name: str
    kind: Kind
    memory: int
    service: str | None


def arrivals(seed: int) -> Iterator[Demand]:
    chance = random.Random(seed)
    for number in itertools.count():
        (kind,) = chance.choices(MIX, [each.percent for each in MIX])
        which = chance.randrange(kind.services or len(kind.sizes_gib))
        memory = kind.sizes_gib[which % len(kind.sizes_gib)] * GIB
        yield Demand(f"{kind.name}-{number}", kind, memory, f"{kind.name}-{which}" if kind.services else None)


def baselines(sizes: Sequence[int], nodes: int, gpus_per_node: int, capacity: int) -> dict[str, int]:
    """How many of `sizes`, taken from the front, each scheme holds if it is laid out knowing them all."""
    gpus = nodes * gpus_per_node
    fits: dict[str, Callable[[Sequence[int]], bool]] = {
        "whole_gpus": lambda some: len(some) <= gpus,
        "equal_replicas": lambda some: len(some) <= gpus * (capacity // max(some)),
        "equal_replicas_by_node": lambda some: replica_nodes(some, gpus_per_node, capacity) <= nodes,
        "best_mig": lambda some: mig_gpus(some) <= gpus,
        "memory_alone": lambda some: sum(some) <= gpus * capacity,
    }
    return {name: _longest_start(sizes, holds) for name, holds in fits.items()}


def replica_nodes(sizes: Sequence[int], gpus_per_node: int, capacity: int) -> int:
    """The fewest nodes, when each has its own replica count and a pod must fit in one replica's part."""
    largest_first, placed, nodes = sorted(sizes, reverse=True), 0, 0
    while placed < len(largest_first):
        placed += gpus_per_node * (capacity // largest_first[placed])
        nodes += 1
    return nodes


def mig_gpus(sizes: Sequence[int]) -> int:
    """The fewest H100s, when each has its own layout and a pod takes the smallest instance that holds it."""
    eighths = Counter(next(each for each in (1, 2, 4, 8) if size <= each * _MIG_EIGHTH) for size in sizes)
    whole = eighths.pop(8, 0)
    # Instances of two or four eighths tile a GPU, but seven of one eighth leave the last one unused.
    memory = sum(size * count for size, count in eighths.items())
    return whole + max(math.ceil(memory / 8), math.ceil((memory - eighths[2] - eighths[4]) / _MIG_INSTANCES))


def _longest_start(sizes: Sequence[int], holds: Callable[[Sequence[int]], bool]) -> int:
    fitting, too_many = 0, len(sizes) + 1
    while too_many - fitting > 1:
        middle = (fitting + too_many) // 2
        fitting, too_many = (middle, too_many) if holds(sizes[:middle]) else (fitting, middle)
    return fitting
