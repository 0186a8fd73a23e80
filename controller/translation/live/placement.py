"""Applies `packing` at admission, and gives up whatever part of it would get a pod refused."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace

from controller.cluster.match_conditions import LiveClasses
from controller.cluster.steering import Steering
from controller.component import Shared
from controller.serving.review import Review
from controller.translation.live.node_rooms import NodeRooms, amounts_in
from controller.translation.model import TranslationError
from controller.translation.node_choice import Wish, away_from_borrowers, best_nodes
from controller.translation.packing import (
    Packing,
    Placement,
    may_name_nodes,
    mode_of_class,
    naming_nodes,
    place_at_admission,
)
from controller.translation.templates import Template
from controller.translation.translator import Translation
from controller.translation.workloads import is_pod
from dra_driver.claim_specs import memory_of, options_of, requests_of, selectors_of
from dra_driver.cluster.pods import read_spec
from dra_driver.devices import GpuKind
from dra_driver.kube import Json, Kube, Resource
from dra_driver.selector_terms import allows
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

QUOTAS = Resource("v1", "resourcequotas")


class NodeNamer:
    """Gives a new pod the node affinity that follows from the room in the cluster now."""

    def __init__(self, rooms: NodeRooms, shared: Shared) -> None:
        self.rooms = rooms
        self._inventory = shared.inventory
        self._steering = Steering(shared.policy, shared.inventory)
        self._classes = LiveClasses(shared.policy)

    def named(self, pod: Json, claim_spec: Json, namespace: str, packing: Packing) -> Json:
        """It goes by one of the pod's claims."""
        is_auto = packing.placement is Placement.AUTO
        if not ((is_auto or packing.around_borrowers) and may_name_nodes(pod)):
            return pod
        nodes = self.rooms.open_to(pod["spec"])
        if len(nodes) < 2 or not (wish := self._wish(pod, self._steering.steered(claim_spec, namespace))):
            return pod
        best = best_nodes(wish, nodes, packing.cpu_is_short, random.random) if is_auto else []
        avoided = away_from_borrowers(wish, nodes) if packing.around_borrowers else []
        return naming_nodes(pod, [*best, *avoided])

    def _wish(self, pod: Json, claim_spec: Json) -> Wish | None:
        """None for slots, which all fit equally well."""
        requests, classes = requests_of(claim_spec), self._classes()
        options = options_of(requests[0])
        device_class = options[0]["deviceClassName"]
        memory: dict[GpuKind, int] = {}
        for option in options:
            if option["deviceClassName"] == device_class and device_class in classes:
                terms = (*classes[device_class], *selectors_of(option))
                for kind in self._inventory.kinds - memory.keys():
                    wanted = memory_of(option) or kind.memory
                    if not kind.slots and wanted <= kind.memory and all(allows(each, kind) for each in terms):
                        memory[kind] = wanted
        if not (memory and (mode := mode_of_class(device_class))):
            return None
        gpus = sum(options_of(request)[0].get("count", 1) for request in requests)
        return Wish(mode, memory, gpus, amounts_in(read_spec(pod).requests))


class Placer:
    """Safe to use from any thread."""

    def __init__(self, kube: Kube, packing: Packing, namer: NodeNamer | None = None) -> None:
        self._namer = namer
        self.watcher = Watcher(kube, QUOTAS.path(), _confined_namespace, self._quotas_changed)
        self._packing = packing
        self._confined: frozenset[str] = frozenset()

    def packing_in(self, namespace: str) -> Packing:
        packing = replace(self._packing, across_namespaces=namespace not in self._confined)
        if not self._namer or packing.placement is Placement.NONE:
            return packing
        rooms = self._namer.rooms
        is_short = packing.placement is Placement.AUTO and rooms.is_cpu_short()
        return replace(packing, around_borrowers=rooms.has_borrowers(), cpu_is_short=is_short)

    def with_nodes_named(self, pod: Json, claim_spec: Json, namespace: str) -> Json:
        """A copy, or `pod` itself."""
        if not self._namer:
            return pod
        try:
            return self._namer.named(pod, claim_spec, namespace, self.packing_in(namespace))
        except (ValueError, LookupError, ArithmeticError) as error:
            # The API server has yet to validate the pod, and says better what is wrong with it.
            log.warning("a pod in %s gets no node affinity: %r", namespace, error)
            return pod

    def name_nodes(self, placed: Translation, namespace: str) -> Json:
        """For a new pod. The manifest of `placed` is not changed."""
        if not (placed.templates and is_pod(placed.manifest)):
            return placed.manifest
        return self.with_nodes_named(placed.manifest, placed.templates[0].claim_spec, namespace)

    def place(
        self, translation: Translation, review: Review, ensure: Callable[[Template], None]
    ) -> Translation:
        """`ensure` makes a template exist. Raises what it does, if even the plain ones cannot."""

        def attempt(packing: Packing) -> Translation:
            placed = place_at_admission(translation, packing, review.old_object)
            for template in placed.templates:
                ensure(template)
            if review.old_object:
                return placed
            return replace(placed, manifest=self.name_nodes(placed, review.namespace))

        packing = self.packing_in(review.namespace)
        try:
            return attempt(packing)
        except TranslationError as error:
            # For one, the gate DRAPrioritizedList may be off.
            plain = attempt(replace(packing, plain_claims=True))
            log.warning("a pod in %s gets no preference among a node's GPUs: %s", review.namespace, error)
            return plain

    def _quotas_changed(self, key: str, old: str | None, new: str | None) -> None:
        self._confined = frozenset(self.watcher.snapshot().values())


def _confined_namespace(quota: Json) -> str | None:
    """The quota's namespace, if it limits the pods whose affinity looks at other namespaces."""
    spec = quota.get("spec") or {}
    selected = (each["scopeName"] for each in (spec.get("scopeSelector") or {}).get("matchExpressions") or ())
    limited = "CrossNamespacePodAffinity" in (*(spec.get("scopes") or ()), *selected)
    return str(quota["metadata"]["namespace"]) if limited else None
