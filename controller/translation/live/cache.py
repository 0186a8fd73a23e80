"""Translates a new pod once for all its replicas.

A pod is stripped of what differs between replicas, and what is left is both the cache's key and all that
translation sees. So a remembered answer is the one that would be worked out again.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

from pydantic_core import from_json

from controller.serving.json_patch import patch_between
from controller.translation.claims.fleet import Fleet
from controller.translation.packing import Packing, place
from controller.translation.translator import Settings, Translation, translate
from dra_driver.kube import Json

_REMEMBERED = 128
_LARGEST_REMEMBERED = 1 << 15
_IDENTITY = ("name", "generateName", "uid", "creationTimestamp", "managedFields")
_CONTAINER_LISTS = ("containers", "initContainers")


@dataclass(frozen=True)
class Answer:
    patch: tuple[Json, ...]
    warnings: tuple[str, ...]
    # The patch is good only while these exist.
    template_names: tuple[str, ...]
    # The stripped pod with the patch applied, for what must be worked out afresh for each replica.
    placed: Translation | None = None


class Replicas:
    """The answers for one fleet under one set of settings. Safe to use from any thread."""

    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self.fleet = fleet
        self.settings = settings
        self._remembered: Callable[[str, Packing, str], Answer] = lru_cache(_REMEMBERED)(
            partial(_answer, fleet, settings)
        )

    def answer(self, pod: Json, namespace: str, packing: Packing) -> Answer | None:
        """None for a pod that is too large to remember, or malformed. Raises TranslationError."""
        if not _is_well_formed(pod):
            return None
        text = json.dumps(_without_identity(pod))
        return self._remembered(namespace, packing, text) if len(text) <= _LARGEST_REMEMBERED else None


def _answer(fleet: Fleet, settings: Settings, namespace: str, packing: Packing, text: str) -> Answer:
    pod = from_json(text)
    placed = place(translate(pod, fleet.seen_from(namespace), settings), packing)
    names = tuple(template.name for template in placed.templates)
    return Answer(tuple(patch_between(pod, placed.manifest)), placed.warnings, names, placed)


def _is_well_formed(pod: Json) -> bool:
    if not (isinstance(pod.get("metadata"), dict) and isinstance(spec := pod.get("spec"), dict)):
        return False
    lists = [spec.get(field) or [] for field in _CONTAINER_LISTS]
    return all(isinstance(each, list) and all(isinstance(item, dict) for item in each) for each in lists)


def _without_identity(pod: Json) -> Json:
    """Volumes go too: each pod's service account token has one of a random name."""
    spec = _without(pod["spec"], "volumes")
    for field in _CONTAINER_LISTS:
        if spec.get(field):
            spec[field] = [_without(container, "volumeMounts") for container in spec[field]]
    return pod | {"metadata": _without(pod["metadata"], *_IDENTITY), "spec": spec}


def _without(holder: Json, *fields: str) -> Json:
    return {field: value for field, value in holder.items() if field not in fields}
