"""Reads GPU resource names in containers' limits, as one `GpuFraction` for each container that has some."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from controller.translation.model import MOST_SLOTS, GpuFraction, Slots, TranslationError, whole_gpus
from controller.translation.pods import Container, PodSpec
from controller.translation.record import Record
from controller.translation.requests import hami
from controller.translation.requests.annotations import MOST_FRACTIONS, WHOLE_GPU, Reading
from controller.translation.requests.values import ResourceAmount, is_zero
from dra_driver.claim_specs import MOST_DEVICES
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

    @property
    def triggers(self) -> list[str]:
        """The names of which a container must have one to be translated."""
        whole = [WHOLE_GPU] if self.whole_gpus else []
        return sorted({*self.served, *(hami.NAMES if self.hami else ()), *whole})

    def remembering(self, record: Record | None) -> "ResourceNames":
        """What was once taken off a pod keeps its meaning, or a copy of the pod would run with no GPU."""
        # Only the class's name is needed, and the class has the mode.
        served = {
            claim.resource: Resource(Mode.TIME_SLICING, fail_requests_greater_than_one=False)
            for claim in (record.claims if record else ())
            if claim.resource
        }
        return replace(self, served=served | dict(self.served))


def asks_for_resources(template: Mapping[str, Any], names: ResourceNames) -> bool:
    """Of a pod template that may be malformed."""
    return any(_ours(amounts, names) for amounts in amounts_in(template))


def untranslated_hami(template: Mapping[str, Any], names: ResourceNames) -> list[str]:
    if names.hami or not any(map(hami.is_used_by, amounts_in(template))):
        return []
    return ["HAMi's resource names are left as they are: gpufrac translates them with --translate-hami"]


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
        if texts.keys() & hami.NAMES:
            _refuse_others(amounts, hami.ALL_NAMES)
            fraction = hami.read_container(amounts, warnings.append)
        else:
            fraction = _read_one(amounts, names)
        if fraction:
            fractions[container] = fraction
    if names.hami or any(map(hami.is_used_by, asked.values())):
        warnings += hami.check_pod(annotations, pod)
    warnings += (
        f"container {container.name} keeps {WHOLE_GPU}, so its node needs a device plugin too: "
        "gpufrac translates that name with --translate-whole-gpus"
        for container in pod.all_containers
        if not is_zero(container.resources.limits.get(WHOLE_GPU))
        and WHOLE_GPU not in asked.get(container.name, ())
    )
    return Reading(fractions, tuple(warnings))


def amounts_in(template: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    spec = _mapping(template, "spec")
    for containers in (spec.get("initContainers"), spec.get("containers")):
        for container in containers if isinstance(containers, list) else ():
            resources = _mapping(container, "resources")
            yield _mapping(resources, "requests") | _mapping(resources, "limits")


def _mapping(holder: object, key: str) -> dict[str, Any]:
    found = holder.get(key) if isinstance(holder, Mapping) else None
    return found if isinstance(found, dict) else {}


def _ours(amounts: Mapping[str, Any], names: ResourceNames) -> set[str]:
    ours = {name for name in names.triggers if not is_zero(amounts.get(name))}
    if not hami.is_used_by(amounts):
        return ours
    # Beside HAMi's names, nvidia.com/gpu counts the GPUs that a container spans, and is never whole ones.
    return ours | (amounts.keys() & hami.ALL_NAMES) if names.hami else ours - hami.ALL_NAMES


def _asked_by_one(container: Container, names: ResourceNames) -> dict[str, str]:
    limits, requests = container.resources.limits, container.resources.requests
    amounts = requests | limits
    asked = {name: _text(amounts[name]) for name in sorted(_ours(amounts, names))}
    for name in asked.keys() & requests.keys():
        limit = ResourceAmount(container.name, name, asked[name])
        if limit.value() != replace(limit, text=str(requests[name] or 0)).value():
            raise limit.refusal("differs from its request: remove the request")
    return asked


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
        if amount.name != WHOLE_GPU:
            raise amount.refusal("is not in the node policy: ask for a resource that is")
        return whole_gpus(amount.within(1, MOST_DEVICES))
    if resource.fail_requests_greater_than_one and amount.value() > 1:
        raise amount.refusal("is more than the policy's failRequestsGreaterThanOne allows: ask for 1")
    return GpuFraction(Slots(amount.name, amount.within(1, MOST_SLOTS, "a number of slots")), resource.mode)
