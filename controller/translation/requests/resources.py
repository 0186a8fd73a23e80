"""Reads GPU resource names in containers' limits, as one `GpuFraction` for each container that has some."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from controller.translation.model import MOST_SLOTS, GpuFraction, Slots, TranslationError, whole_gpus
from controller.translation.pods import Container, PodSpec
from controller.translation.record import Record
from controller.translation.requests import hami
from controller.translation.requests.annotations import MOST_FRACTIONS, WHOLE_GPU, Reading
from controller.translation.requests.gpu_names import (
    HAMI_IS_OFF,
    is_gpu_name,
    is_other_vendors,
    not_translated,
)
from controller.translation.requests.values import ResourceAmount, is_zero
from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.mig import RESOURCE_PATTERN, profile_of_resource
from dra_driver.names import Mode
from dra_driver.policy import Resource

# The text of each amount, by container and then by resource name.
Asked = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class ResourceNames:
    """Those that the administrator has handed to gpufrac. Any other may be a device plugin's."""

    served: Mapping[str, Resource] = field(default_factory=dict)
    hami: bool = False
    whole_gpus: bool = False
    # For each name that HAMi was given in place of one of its own, the usual one.
    renamed: Mapping[str, str] = field(default_factory=dict)
    mig: bool = False

    @classmethod
    def of_options(
        cls,
        served: Mapping[str, Resource],
        with_hami: bool,
        whole_gpus: bool,
        hami_resources: Sequence[str],
        mig: bool = False,
    ) -> "ResourceNames":
        """To name one of HAMi's resources is to opt in. Raises GpufracError."""
        return cls(
            served, with_hami or bool(hami_resources), whole_gpus, hami.parse_renamed(hami_resources), mig
        )

    @property
    def triggers(self) -> list[str]:
        """The names of which a container must have one to be translated."""
        whole = [WHOLE_GPU] if self.whole_gpus else []
        return sorted({*self.served, *((*hami.NAMES, *self.renamed) if self.hami else ()), *whole})

    @property
    def pattern(self) -> str:
        """For more such names, if there are any that cannot be listed."""
        return RESOURCE_PATTERN if self.mig else ""

    def remembering(self, record: Record | None) -> "ResourceNames":
        """What was once taken off a pod keeps its meaning, or a copy of the pod would run with no GPU."""
        # Only the class's name is needed, and the class has the mode.
        served = {
            claim.resource: Resource(Mode.TIME_SLICING, fail_requests_greater_than_one=False)
            for claim in (record.claims if record else ())
            if claim.resource
        }
        renamed = (
            {name: usual for name, usual in record.renamed.items() if usual in hami.ALL_NAMES}
            if record
            else {}
        )
        return replace(self, served=served | dict(self.served), renamed=renamed | dict(self.renamed))

    def means_hami(self, amounts: Mapping[str, Any]) -> bool:
        return hami.is_used_by(amounts) or not all(is_zero(amounts.get(name)) for name in self.renamed)


def asks_for_resources(template: Mapping[str, Any], names: ResourceNames) -> bool:
    """Of a pod template that may be malformed."""
    return bool(translated_names(template, names))


def translated_names(template: Mapping[str, Any], names: ResourceNames) -> list[str]:
    return sorted({name for amounts in amounts_in(template) for name in _ours(amounts, names)})


def untranslated_hami(template: Mapping[str, Any], names: ResourceNames) -> list[str]:
    if names.hami or not any(map(hami.is_used_by, amounts_in(template))):
        return []
    return [HAMI_IS_OFF]


def left_behind(amounts: Mapping[str, Any], names: ResourceNames) -> list[str]:
    """The GPU resource names that one container would still have after translation."""
    ours = _ours(amounts, names)
    return [name for name in amounts if name not in ours and is_gpu_name(name) and not is_zero(amounts[name])]


def asked_by(pod: PodSpec, names: ResourceNames, record: Record | None) -> Asked:
    """What translation takes off the containers, and what it took before."""
    earlier = record.resources if record else {}
    asked = {
        container.name: earlier.get(container.name, {}) | _asked_by_one(container, names)
        for container in pod.all_containers
    }
    return {name: amounts for name, amounts in asked.items() if amounts}


def asked_again(pod: PodSpec, record: Record) -> Asked:
    """Of containers that cannot change: only the names in `record`, whatever has been opted in to since."""
    asked = {}
    for container in pod.all_containers:
        amounts = container.resources.requests | container.resources.limits
        if earlier := record.resources.get(container.name):
            asked[container.name] = {name: _text(amounts.get(name, old)) for name, old in earlier.items()}
    return asked


def read_resources(
    asked: Asked, pod: PodSpec, annotations: Mapping[str, str], names: ResourceNames
) -> Reading:
    """Raises TranslationError."""
    if len(asked) > MOST_FRACTIONS:
        raise TranslationError(f"more than {MOST_FRACTIONS} containers ask for a GPU: split the pod")
    fractions: dict[str, GpuFraction] = {}
    warnings: list[str] = []
    for container, texts in asked.items():
        amounts = {name: ResourceAmount(container, name, text) for name, text in sorted(texts.items())}
        if texts.keys() & {*hami.NAMES, *names.renamed}:
            _refuse_others(amounts, hami.ALL_NAMES.union(names.renamed))
            fraction = hami.read_container(_by_usual_name(amounts, names), warnings.append)
        else:
            fraction = _read_one(amounts, names)
        if fraction:
            fractions[container] = fraction
    is_hamis = names.hami or any(map(names.means_hami, asked.values()))
    warnings += (hami.check_pod if is_hamis else hami.unheeded)(annotations, pod)
    warnings += (
        not_translated(container.name, WHOLE_GPU)
        for container in pod.all_containers
        if not is_zero(container.resources.limits.get(WHOLE_GPU))
        and WHOLE_GPU not in asked.get(container.name, ())
    )
    return Reading(fractions, tuple(warnings))


def containers_in(template: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Of a pod template that may be malformed."""
    spec = _mapping(template, "spec")
    for containers in (spec.get("initContainers"), spec.get("containers")):
        yield from (
            (each for each in containers if isinstance(each, dict)) if isinstance(containers, list) else ()
        )


def amounts_of(container: Mapping[str, Any]) -> Mapping[str, Any]:
    resources = _mapping(container, "resources")
    return _mapping(resources, "requests") | _mapping(resources, "limits")


def amounts_in(template: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    return map(amounts_of, containers_in(template))


def _mapping(holder: object, key: str) -> dict[str, Any]:
    found = holder.get(key) if isinstance(holder, Mapping) else None
    return found if isinstance(found, dict) else {}


def _ours(amounts: Mapping[str, Any], names: ResourceNames) -> set[str]:
    instances = filter(profile_of_resource, amounts) if names.mig else ()
    ours = {name for name in (*names.triggers, *instances) if not is_zero(amounts.get(name))}
    if not names.means_hami(amounts):
        return ours
    # Beside HAMi's names, nvidia.com/gpu counts the GPUs that a container spans, and is never whole ones.
    hamis = hami.ALL_NAMES.union(names.renamed)
    return ours | (amounts.keys() & hamis) if names.hami else ours - hamis


def _asked_by_one(container: Container, names: ResourceNames) -> dict[str, str]:
    limits, requests = container.resources.limits, container.resources.requests
    amounts = requests | limits
    asked = {name: _text(amounts[name]) for name in sorted(_ours(amounts, names))}
    for name in asked.keys() & requests.keys():
        limit = ResourceAmount(container.name, name, asked[name])
        if limit.value() != replace(limit, text=str(requests[name] or 0)).value():
            raise limit.refusal("differs from its request: remove the request")
    # It may well be the count or the amount of this very GPU, and the claim would then be the wrong one.
    for name in left_behind(amounts, names) if asked else ():
        if not is_other_vendors(name) and name not in hami.ALL_NAMES:
            raise ResourceAmount(container.name, name, _text(amounts[name])).refusal(
                f"is not translated, and cannot go with {min(asked)}: remove it or, if it is one of HAMi's "
                f"names renamed, say which, as in --hami-resource {_likely_role(name)}={name:.320}"
            )
    return asked


def _likely_role(name: str) -> str:
    words = {"percent": "percentage", "mem": "memory", "core": "cores", "prio": "priority"}
    return next((role for word, role in words.items() if word in name), "count")


def _by_usual_name(amounts: Mapping[str, ResourceAmount], names: ResourceNames) -> dict[str, ResourceAmount]:
    found: dict[str, ResourceAmount] = {}
    for name, amount in amounts.items():
        if (other := found.setdefault(names.renamed.get(name, name), amount)) is not amount:
            raise amount.refusal(f"sets the same thing as {other.name}: keep one")
    return found


def _text(amount: object) -> str:
    return str(amount or 0).strip()


def _refuse_others(amounts: Mapping[str, ResourceAmount], allowed: frozenset[str]) -> None:
    if others := [amount for name, amount in amounts.items() if name not in allowed]:
        beside = next(name for name in amounts if name in allowed)
        raise others[0].refusal(f"cannot go with {beside:.320}: keep one kind of GPU for each container")


def _read_one(amounts: Mapping[str, ResourceAmount], names: ResourceNames) -> GpuFraction:
    amount = next(iter(amounts.values()))
    _refuse_others(amounts, frozenset({amount.name}))
    resource = names.served.get(amount.name)
    if resource is None:
        if profile := profile_of_resource(amount.name):
            count = amount.within(1, MOST_SLOTS, "a number of MIG instances")
            return GpuFraction(Slots(amount.name, count, profile), Mode.WHOLE)
        if amount.name != WHOLE_GPU:
            raise amount.refusal("is not in the node policy: ask for a resource that is")
        return whole_gpus(amount.within(1, MOST_DEVICES))
    if resource.fail_requests_greater_than_one and amount.value() > 1:
        raise amount.refusal("is more than the policy's failRequestsGreaterThanOne allows: ask for 1")
    return GpuFraction(Slots(amount.name, amount.within(1, MOST_SLOTS, "a number of slots")), resource.mode)
