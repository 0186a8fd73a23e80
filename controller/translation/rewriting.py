"""Edits a pod, or a pod template, in place. Every edit changes nothing when it is made a second time."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from controller.translation.model import GpuFraction
from controller.translation.pods import PodSpec, Toleration
from controller.translation.record import RecordedClaim
from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.names import shorten

_LONGEST_CLAIM_NAME = 63
_TAINT = re.compile(r"([A-Za-z0-9][\w./-]*)(?::(NoSchedule|PreferNoSchedule|NoExecute))?", re.ASCII)


@dataclass(frozen=True)
class Taint:
    """One that GPU nodes carry. Kubernetes adds its toleration for a resource, but not for a claim."""

    key: str
    effect: str = "NoSchedule"

    def is_tolerated_by(self, toleration: Toleration) -> bool:
        return (
            toleration.operator == "Exists"
            and toleration.key in ("", self.key)
            and toleration.effect in ("", self.effect)
        )


def parse_taints(texts: Iterable[str]) -> tuple[Taint, ...]:
    """Reads `KEY[:EFFECT]` from each. An empty text stands for no taint."""
    taints = []
    for text in filter(None, map(str.strip, texts)):
        if not (match := _TAINT.fullmatch(text)):
            raise GpufracError(
                f"{text[:64]!r} is not a taint: write its key, like nvidia.com/gpu, "
                "or its key and effect, like dedicated:NoExecute"
            )
        taints.append(Taint(match[1], match[2] or Taint.effect))
    return tuple(dict.fromkeys(taints))


def claim_users(pod: PodSpec, fractions: Mapping[str, GpuFraction]) -> list[tuple[str, ...]]:
    """The containers of each claim. A share serves one running container, so they must take turns."""
    groups = [[container.name] for container in pod.containers if container.name in fractions]
    # Backwards, so that each group so far starts only after this container has started, or ended.
    for container in reversed(pod.init_containers):
        if container.name not in fractions:
            continue
        equal = [group for group in groups if fractions[group[0]] == fractions[container.name]]
        if equal and not container.is_sidecar:
            equal[0].append(container.name)
        else:
            groups.append([container.name])
    return [tuple(group) for group in groups]


def claim_name(container: str, taken: Collection[str]) -> str:
    name, attempt = f"fraction-{container}", 1
    while shorten(name, _LONGEST_CLAIM_NAME) in taken:
        attempt += 1
        name = f"fraction-{container}-{attempt}"
    return shorten(name, _LONGEST_CLAIM_NAME)


def attach_claims(template: Json, claims: Sequence[RecordedClaim], replacing: Collection[str]) -> None:
    """Makes `claims` ours in the pod, in place of any named in `replacing`. Others' claims stay."""
    spec = template["spec"]
    entries = [{"name": claim.name, "resourceClaimTemplateName": claim.template} for claim in claims]
    _merge_by_name(spec, "resourceClaims", entries, replacing)
    for container in [*(spec.get("initContainers") or ()), *spec["containers"]]:
        uses = [{"name": claim.name} for claim in claims if container["name"] in claim.containers]
        resources = container.get("resources") or {}
        _merge_by_name(resources, "claims", uses, replacing)
        if resources:
            container["resources"] = resources


def _merge_by_name(parent: Json, field: str, wanted: Sequence[Json], replacing: Collection[str]) -> None:
    """Entries keep their places, because the order of an immutable list is immutable too."""
    missing = {entry["name"]: entry for entry in wanted}
    before = parent.get(field) or []
    after = [
        missing.pop(entry["name"], entry)
        for entry in before
        if entry["name"] in missing or entry["name"] not in replacing
    ]
    if after := [*after, *missing.values()]:
        parent[field] = after
    elif before:
        del parent[field]


def tolerate(template: Json, pod: PodSpec, taints: Iterable[Taint]) -> None:
    added = [
        {"key": taint.key, "operator": "Exists", "effect": taint.effect}
        for taint in taints
        if not any(map(taint.is_tolerated_by, pod.tolerations))
    ]
    if added:
        template["spec"]["tolerations"] = [*(template["spec"].get("tolerations") or ()), *added]


def remove_resources(template: Json, names: Mapping[str, Collection[str]]) -> None:
    """`names` is by container. No node has these resources, so a pod that kept them would never be placed."""
    spec = template["spec"]
    for container in [*(spec.get("initContainers") or ()), *spec["containers"]]:
        resources, gone = container.get("resources") or {}, names.get(container["name"], ())
        for field in ("limits", "requests"):
            if gone and resources.get(field):
                resources[field] = {name: each for name, each in resources[field].items() if name not in gone}
                if not resources[field]:
                    del resources[field]


def edit_annotations(template: Json, *, remove: Collection[str], add: Mapping[str, str]) -> None:
    metadata = template["metadata"] = template.get("metadata") or {}
    kept = {key: value for key, value in (metadata.get("annotations") or {}).items() if key not in remove}
    metadata["annotations"] = kept | dict(add)
