"""Which GPUs a pod could land on, going by its namespace, node name, node selector and required affinity."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from controller.translation.pods import PodSpec
from controller.translation.requests.values import parse_size
from dra_driver.cluster.node_selectors import NodeConstraints
from dra_driver.devices import GpuKind
from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from dra_driver.reservations import Reservations
from dra_driver.sharing import FALLBACK_SLOTS

_LABEL = re.compile(r"\s*([\w./-]+)\s*=\s*([\w.-]*)\s*", re.ASCII)


@dataclass(frozen=True)
class GpuNode:
    name: str
    labels: Mapping[str, str]
    # How many of each kind.
    gpus: Mapping[GpuKind, int]


@dataclass(frozen=True)
class DeclaredSize:
    """A GPU size that the administrator vouches for, with those of its nodes' labels that are known."""

    memory: int
    labels: Mapping[str, str] = field(default_factory=dict)


def parse_declared_size(text: str) -> DeclaredSize:
    """Reads `SIZE[,LABEL=VALUE...]`."""
    size, *pairs = text.split(",")
    try:
        memory = parse_size(size)
    except ValueError as error:
        raise GpufracError(f"the GPU memory {size[:64]!r} {error}") from None
    labels = {}
    for pair in pairs:
        if not (match := _LABEL.fullmatch(pair)):
            raise GpufracError(f"{pair[:64]!r} is not a node label: write it like 80000Mi,pool=h100")
        labels[match[1]] = match[2]
    return DeclaredSize(memory, labels)


@dataclass(frozen=True)
class Fleet:
    nodes: Sequence[GpuNode] = ()
    declared: Sequence[DeclaredSize] = ()
    consumable_capacity: bool = True
    # Without that, the slots of a declared GPU. This is the plugin's default.
    fallback_slots: int = FALLBACK_SLOTS
    # Whether the policy makes slots that a fraction's class selects, even if no node has them yet.
    expects_slots: bool = False
    # The namespaces of each reserved tier.
    reservations: Mapping[str, Collection[str]] = field(default_factory=dict)
    # The reserved tier that claims are steered to, for each mode that has one. `seen_from` sets it.
    homes: Mapping[Mode, str] = field(default_factory=dict)
    # Whether something in the cluster cannot read `firstAvailable`, so that no preference may use it.
    plain_claims: bool = False
    # The reserved tiers whose claims may also go to GPUs that are not reserved.
    overflowing: frozenset[str] = frozenset()

    def seen_from(self, namespace: str) -> "Fleet":
        reservations = Reservations(self.reservations, self._kinds)
        homes = tuple((mode, tier) for mode in Mode if (tier := reservations.home_of(namespace, mode)))
        return self._at_home(homes) if homes else self

    def serves(self, gpu: GpuKind, mode: Mode) -> bool:
        """Whether a claim of the standard class of `mode`, which is what a fraction gets, can get `gpu`."""
        home = self.homes.get(mode)
        is_open = gpu.tier == home or (not gpu.reserved and (home is None or home in self.overflowing))
        return is_open and mode in gpu.offers and gpu.resource_name is None

    @cached_property
    def slotted(self) -> Mapping[Mode, Sequence[GpuKind]]:
        """For each mode, the kinds of GPU that hand it out in slots."""
        kinds = {mode: [gpu for gpu in self._kinds if gpu.slots and self.serves(gpu, mode)] for mode in Mode}
        if not self.consumable_capacity:
            for mode in set(Mode) - {Mode.WHOLE}:
                kinds[mode] += (GpuKind(each.memory, slots=self.fallback_slots) for each in self.declared)
        return kinds

    @cached_property
    def sizes(self) -> Mapping[Mode, tuple[int, ...]]:
        """For each mode, the distinct sizes that a portion can be taken of, smallest first."""
        declared = {each.memory for each in self.declared}
        divisible = [gpu for gpu in self._kinds if gpu.slots is None]
        return {
            mode: tuple(sorted(declared | {gpu.memory for gpu in divisible if self.serves(gpu, mode)}))
            for mode in Mode
        }

    @cached_property
    def kinds(self) -> frozenset[GpuKind]:
        """Those that are published, and those that are declared."""
        return self._kinds | {GpuKind(each.memory) for each in self.declared}

    def reachable_by(self, pod: PodSpec) -> "Fleet":
        """Taints are left aside: they come and go while a pod waits."""
        return self._narrowed(NodeConstraints.of(pod.node_name, pod.node_selector, pod.affinity))

    @cached_property
    def _kinds(self) -> frozenset[GpuKind]:
        return frozenset(gpu for node in self.nodes for gpu in node.gpus)

    @cached_property
    def _at_home(self) -> Callable[[tuple[tuple[Mode, str], ...]], "Fleet"]:
        # The namespaces of a tier share one view, and so what it has worked out.
        fleet = replace(self)
        return lru_cache(maxsize=32)(lambda homes: replace(fleet, homes=dict(homes)))

    @cached_property
    def _narrowed(self) -> Callable[[NodeConstraints], "Fleet"]:
        # Replicas ask the same question, and the answer costs a pass over every node.
        nodes, declared, empty = self.nodes, self.declared, replace(self, nodes=(), declared=())
        return lru_cache(maxsize=32)(
            lambda wanted: replace(
                empty,
                nodes=[node for node in nodes if wanted.fit(node.name, node.labels)],
                declared=[size for size in declared if wanted.may_fit(size.labels)],
            )
        )
