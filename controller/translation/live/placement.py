"""Applies `packing` at admission, and gives up whatever part of it would get a pod refused."""

import logging
from collections.abc import Callable
from dataclasses import replace

from controller.serving.review import Review
from controller.translation.model import TranslationError
from controller.translation.packing import Packing, place_at_admission
from controller.translation.templates import Template
from controller.translation.translator import Translation
from dra_driver.kube import Json, Kube, Resource
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

QUOTAS = Resource("v1", "resourcequotas")


class Placer:
    """Safe to use from any thread."""

    def __init__(self, kube: Kube, packing: Packing) -> None:
        self.watcher = Watcher(kube, QUOTAS.path(), _confined_namespace, self._quotas_changed)
        self._packing = packing
        self._confined: frozenset[str] = frozenset()

    def packing_in(self, namespace: str) -> Packing:
        return replace(self._packing, across_namespaces=namespace not in self._confined)

    def place(
        self, translation: Translation, review: Review, ensure: Callable[[Template], None]
    ) -> Translation:
        """`ensure` makes a template exist. Raises what it does, if even the plain ones cannot."""

        def attempt(packing: Packing) -> Translation:
            placed = place_at_admission(translation, packing, review.old_object)
            for template in placed.templates:
                ensure(template)
            return placed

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
