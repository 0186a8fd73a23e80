"""Which nodes a new pod should prefer, as a pure function of the room that each has left.

The scheduler sees whether a claim fits a node, but not how well. So the controller names a few nodes in a
preferred node affinity. They are as of the pod's admission, and a stale name costs nothing but tightness.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.devices import GpuKind
from dra_driver.names import Mode

# Enough for a burst of pods not to use them all up, and for the scheduler's sample of nodes to hold some.
_NAMED = 8
_MOST_AVOIDED = 100
# Enough to leave the choice among nodes without GPUs to the scheduler.
_OTHERS_NAMED = 50
# Added to a node's free GPUs, so that full nodes are still told apart by their CPU.
_SLIVER = 0.05
# Pods vary, so a node's CPU strands GPUs well before the average pod would use it all.
_TIGHT = 0.7
_TIGHT_GPUS = 0.25
# The first few pods, and those of the system, say little about what a GPU needs.
_UNTOLD_GPUS = 8
# Against a mismatch of CPU by a factor of e: the same of RAM, and each GPU of a node that is still empty.
_RAM_WEIGHT = 0.3
_EMPTY_WEIGHT = 0.05
# In GPUs left over. If a burst has taken the room for which a node was named, the pod opens an idle GPU
# there. On a node with none, it goes on to the next name.
_BESIDE_IDLE = 0.25


class Amounts(NamedTuple):
    """Of a node's own resources, in thousandths."""

    cpu: int = 0
    memory: int = 0
    pods: int = 0


class Opening(NamedTuple):
    """What is not booked of a GPU in use."""

    mode: Mode
    free: int
    # None unless a container is above its request there.
    spare: int | None = None


@dataclass(frozen=True, slots=True)
class GpuGroup:
    """A node's GPUs of one kind. Those that are full are in neither field."""

    kind: GpuKind
    idle: int
    openings: tuple[Opening, ...] = ()


@dataclass(frozen=True, slots=True)
class NodeRoom:
    hostname: str
    groups: tuple[GpuGroup, ...]
    gpus: int
    # In GPUs, parts of them included.
    unbooked: float
    allocatable: Amounts
    requested: Amounts = Amounts()  # noqa: RUF009 - a tuple


@dataclass(frozen=True)
class Wish:
    mode: Mode
    # The memory that it takes of each kind of GPU that it can get.
    memory: Mapping[GpuKind, int]
    gpus: int
    requests: Amounts


@dataclass(frozen=True)
class Preference:
    weight: int
    hostnames: tuple[str, ...]
    # Whether the weight goes to all other nodes.
    avoid: bool = False


def is_cpu_short(nodes: Iterable[NodeRoom]) -> bool:
    """Whether full nodes would run out of CPU or RAM before their GPUs, at the rate at which pods use them.

    Pods without a GPU count, since they fill whichever nodes are kept empty.
    """
    nodes = list(nodes)
    booked = sum(node.gpus - node.unbooked for node in nodes) + _UNTOLD_GPUS
    cpu = sum(node.requested.cpu for node in nodes) / booked
    memory = sum(node.requested.memory for node in nodes) / booked
    tight = (
        node.gpus
        for node in nodes
        if cpu * node.gpus > _TIGHT * node.allocatable.cpu
        or memory * node.gpus > _TIGHT * node.allocatable.memory
    )
    return sum(tight) > _TIGHT_GPUS * sum(node.gpus for node in nodes)


def best_nodes(
    wish: Wish, nodes: Iterable[NodeRoom], cpu_is_short: bool, chance: Callable[[], float]
) -> list[Preference]:
    """First those whose GPUs in use it would fill best. Where CPU is short, then those that suit its needs.

    `chance` decides among equals, so that the pods of a burst do not all name the same nodes.
    """
    joining, opening = [], []
    for node in nodes:
        if not _has_room(node, wish.requests):
            continue
        left, idle, part = [], 0, 0.0
        for group in node.groups:
            if wanted := wish.memory.get(group.kind):
                idle, part = idle + group.idle, wanted / group.kind.memory
                left += [
                    (each.free - wanted) / group.kind.memory
                    for each in group.openings
                    if each.free >= wanted and each.mode is wish.mode and each.spare is None
                ]
        if len(left) >= wish.gpus:
            # The mean, because the scheduler takes any of them.
            leftover = sum(left) / len(left) + (_BESIDE_IDLE if idle and not cpu_is_short else 0)
            joining.append((leftover, chance(), node.hostname))
        elif cpu_is_short and len(left) + idle >= wish.gpus:
            opening.append((_mismatch(node, wish.requests, part * wish.gpus), chance(), node.hostname))
    joined, opened = ([name for *_, name in heapq.nsmallest(_NAMED, each)] for each in (joining, opening))
    return [
        *(_best_first(joined) if cpu_is_short else _best_by_far(joined)),
        *(Preference(40 - 4 * rank, tuple(opened[rank : rank + 2])) for rank in range(0, len(opened), 2)),
    ]


def away_from_borrowers(wish: Wish, nodes: Iterable[NodeRoom]) -> list[Preference]:
    """Against nodes that have room only beside a borrower, and most where that one would lose memory."""
    beside, harmful = [], []
    for node in nodes:
        idle = sum(group.idle for group in node.groups if group.kind in wish.memory)
        spares = [
            None if each.spare is None else each.spare >= wanted
            for group in node.groups
            if (wanted := wish.memory.get(group.kind))
            for each in group.openings
            if each.free >= wanted and each.mode is wish.mode
        ]
        if idle + spares.count(None) < wish.gpus <= idle + len(spares):
            beside.append(node.hostname)
            if idle + len(spares) - spares.count(False) < wish.gpus:
                harmful.append(node.hostname)
    weighted: Sequence[tuple[int, list[str]]] = ((70, beside), (30, harmful))
    return [
        Preference(weight, tuple(names[:_MOST_AVOIDED]), avoid=True) for weight, names in weighted if names
    ]


def away_from_free_gpus(
    requests: Amounts, nodes: Sequence[NodeRoom], others: Iterable[NodeRoom], chance: Callable[[], float]
) -> list[Preference]:
    """For a pod without a GPU: `others`, which have none, or else the most CPU left for each free GPU."""
    fitting = [node for node in nodes if _has_room(node, requests)]
    if not any(node.unbooked for node in fitting):
        return []
    roomy = (node.hostname for node in others if _has_room(node, requests))
    if names := tuple(itertools.islice(roomy, _OTHERS_NAMED)):
        return [Preference(100, names)]

    def rank(node: NodeRoom) -> tuple[float, float]:
        left = node.allocatable.cpu - node.requested.cpu - requests.cpu
        return left / (node.unbooked + _SLIVER), chance()

    return _best_first(node.hostname for node in heapq.nlargest(_NAMED, fitting, key=rank))


def _best_first(hostnames: Iterable[str]) -> list[Preference]:
    return [Preference(100 - 8 * rank, (name,)) for rank, name in enumerate(hostnames)]


def _best_by_far(hostnames: Iterable[str]) -> list[Preference]:
    """The scheduler scales these to the best node that fits, so each keeps its lead over the next."""
    return [Preference(round(100 * 0.55**rank), (name,)) for rank, name in enumerate(hostnames)]


def _has_room(node: NodeRoom, wanted: Amounts) -> bool:
    has, used = node.allocatable, node.requested
    return (
        used.cpu + wanted.cpu <= has.cpu
        and used.memory + wanted.memory <= has.memory
        and used.pods + wanted.pods <= has.pods
    )


def _mismatch(node: NodeRoom, wanted: Amounts, gpus: float) -> float:
    """How far the CPU and RAM that the node has left for each GPU are from what the pod takes for each.

    A pod that needs much then goes where there is much, and one that needs little leaves those nodes to it.
    """

    def distance(free: int, asked: int) -> float:
        return abs(math.log((free / node.unbooked + 1) / (asked / gpus + 1)))

    return (
        distance(node.allocatable.cpu - node.requested.cpu, wanted.cpu)
        + _RAM_WEIGHT * distance(node.allocatable.memory - node.requested.memory, wanted.memory)
        # Only an empty node can take a pod that needs all of its GPUs.
        + (_EMPTY_WEIGHT * node.gpus if node.unbooked == node.gpus else 0)
    )
