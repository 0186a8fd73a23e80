"""The cluster's GPU nodes with their labels: followed by the controller, read once by `gpufrac translate`."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from controller.cluster.feature_gates import CapacityGate
from controller.cluster.gpus import Inventory
from controller.cluster.policy import PolicyKeeper
from controller.translation.claims.fleet import DeclaredSize, Fleet, GpuNode
from dra_driver.devices import GpuKind, read_slice
from dra_driver.errors import GpufracError
from dra_driver.kube import CLASSES, NODES, SLICES, Json, Kube
from dra_driver.names import DRIVER
from dra_driver.policy.classes import read_overflowing, read_reservations, reservation_of
from dra_driver.watching import Watcher


def _labels(node: Json) -> Mapping[str, str]:
    return dict(node["metadata"].get("labels") or {})


def _fleet(
    nodes: Sequence[GpuNode], declared: Sequence[DeclaredSize] = (), gate: bool | None = None
) -> Fleet:
    """Where the gate's state is not known, the slices tell what the plugins have found."""
    kinds = {gpu for node in nodes for gpu in node.gpus}
    fallback = [gpu.slots for gpu in kinds if gpu.fallback and gpu.slots]
    if gate is None:
        gate = not fallback or any(gpu.slots is None for gpu in kinds)
    return Fleet(nodes, declared, gate, max(fallback, default=Fleet.fallback_slots))


class LiveFleet:
    """Safe to read from any thread."""

    def __init__(
        self,
        kube: Kube,
        inventory: Inventory,
        gate: CapacityGate,
        policy: PolicyKeeper,
        declared: Sequence[DeclaredSize],
        plain_claims: bool = False,
    ) -> None:
        self._plain_claims = plain_claims
        self.watcher = Watcher(kube, NODES.path(), _labels, self._relabelled)
        self._inventory = inventory
        self._gate = gate
        self._policy = policy
        self._declared = declared
        self._revisions = itertools.count(1)
        self._revision = 0
        self._cached: tuple[object, Fleet] = None, Fleet()

    def current(self) -> Fleet:
        gate, reservations, slots = (
            self._gate.is_on,
            self._policy.reservations(),
            self._policy.has_open_slots(),
        )
        overflowing = self._policy.overflowing()
        revision = self._inventory.revision, self._revision, gate, reservations, overflowing, slots
        cached_at, fleet = self._cached
        if cached_at != revision:
            nodes = self._inventory.nodes().items()
            fleet = _fleet(
                [GpuNode(name, self.watcher.get(name) or {}, gpus) for name, gpus in nodes],
                self._declared,
                gate,
            )
            fleet = replace(
                fleet,
                expects_slots=slots,
                reservations=reservations,
                overflowing=overflowing,
                plain_claims=self._plain_claims,
            )
            self._cached = revision, fleet
        return fleet

    def _relabelled(self, name: str, old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> None:
        self._revision = next(self._revisions)


def read_fleet(kube: Kube) -> Fleet:
    """Raises GpufracError."""
    gpus: dict[str, Counter[GpuKind]] = defaultdict(Counter)
    for resource_slice in kube.items(SLICES.path(), fieldSelector=f"spec.driver={DRIVER}"):
        try:
            gpu = read_slice(resource_slice)
        except (KeyError, ValueError, TypeError):
            name = resource_slice["metadata"]["name"]
            raise GpufracError(f"ResourceSlice {name} was not written by this version of gpufrac") from None
        if gpu:
            gpus[gpu.node][GpuKind.of(gpu)] += 1
    labels = {node["metadata"]["name"]: _labels(node) for node in kube.items(NODES.path())}
    fleet = _fleet([GpuNode(name, labels.get(name, {}), kinds) for name, kinds in gpus.items()])
    if not any(gpu.reserved for kinds in gpus.values() for gpu in kinds):
        return fleet
    notes = list(map(reservation_of, kube.items(CLASSES.path())))
    return replace(fleet, reservations=read_reservations(notes), overflowing=read_overflowing(notes))
