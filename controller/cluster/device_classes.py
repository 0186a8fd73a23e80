"""The DeviceClasses that follow from a node policy, derived from the standard ones in deviceclasses/."""

import copy
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import yaml

from dra_driver import assets
from dra_driver.cel import cel_literal
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, DRIVER, Mode
from dra_driver.policy import Policy, Resource, resource_class_name, tier_class_name
from dra_driver.policy.classes import RESERVATION_ANNOTATION, reservation_of, write_reservation

GENERATED_LABEL = f"{DRIVER}/generated"
"""Written by the controller on the DeviceClasses that it made, as a label. It changes or deletes no others.
"""
RESOURCE_ANNOTATION = f"{DRIVER}/resource"
"""Written by the controller on a resource name's DeviceClass, for a replica that starts with a bad policy
file.
"""

_NO_RESOURCE = "!has(gpu.resourceName)"
_UNRESERVED = f"{_NO_RESOURCE} && !has(gpu.reserved)"


@dataclass(frozen=True)
class StoredClass:
    spec: Json
    generated: bool
    resource: str | None
    uid: str = ""
    reservation: str | None = None

    @classmethod
    def of(cls, device_class: Json) -> "StoredClass":
        metadata = device_class["metadata"]
        return cls(
            spec=device_class.get("spec") or {},
            generated=(metadata.get("labels") or {}).get(GENERATED_LABEL) == "true",
            resource=(metadata.get("annotations") or {}).get(RESOURCE_ANNOTATION),
            uid=metadata.get("uid", ""),
            reservation=reservation_of(device_class),
        )

    def matches(self, wanted: Json) -> bool:
        other = StoredClass.of(wanted)
        return (self.spec, self.resource, self.reservation) == (other.spec, other.resource, other.reservation)


def classes_for(policy: Policy) -> dict[str, Json]:
    """By name."""
    classes = [_of_tier(mode, tier, policy) for tier in sorted(policy.tiers) for mode in Mode]
    for name, resource in sorted(policy.resources.items()):
        reserved = f"has(gpu.resourceName) && gpu.resourceName == {cel_literal(name)}"
        device_class = _derived(resource.mode, resource_class_name(name), reserved)
        served = {
            "version": 1,
            "name": name,
            "mode": resource.mode.value,
            "failRequestsGreaterThanOne": resource.fail_requests_greater_than_one,
        }
        device_class["metadata"]["annotations"] = {RESOURCE_ANNOTATION: json.dumps(served)}
        classes.append(device_class)
    return {each["metadata"]["name"]: each for each in classes}


def resources_of(classes: Iterable[StoredClass]) -> dict[str, Resource]:
    """The resources of the policy that these classes were made for."""
    resources = {}
    for each in classes:
        try:
            served = json.loads(each.resource or "")
            if each.generated and served["version"] == 1:
                only_one = bool(served["failRequestsGreaterThanOne"])
                resources[str(served["name"])] = Resource(Mode(served["mode"]), only_one)
        except (ValueError, KeyError, TypeError):
            continue
    return resources


def _of_tier(mode: Mode, tier: str, policy: Policy) -> Json:
    namespaces = policy.reservations.get(tier)
    in_tier = f"gpu.tier == {cel_literal(tier)}"
    if overflow := tier in policy.overflowing:
        in_tier = f"({in_tier} || !has(gpu.reserved))"
    terms = f"{_NO_RESOURCE if namespaces else _UNRESERVED} && {in_tier}"
    device_class = _derived(mode, tier_class_name(mode, tier), terms)
    if namespaces:
        device_class["metadata"]["annotations"] = {
            RESERVATION_ANNOTATION: write_reservation(tier, namespaces, overflow=overflow)
        }
    return device_class


def _derived(mode: Mode, name: str, terms: str) -> Json:
    """The standard class of `mode`, with `terms` in place of its test for a reserved GPU."""
    device_class = copy.deepcopy(_standard(mode))
    labels = device_class["metadata"]["labels"] | {GENERATED_LABEL: "true"}
    device_class["metadata"] = {"name": name, "labels": labels}
    selectors = (each["cel"] for each in device_class["spec"]["selectors"])
    (selector,) = (each for each in selectors if _UNRESERVED in each["expression"])
    selector["expression"] = selector["expression"].replace(_UNRESERVED, terms)
    return device_class


@cache
def _standard(mode: Mode) -> Json:
    path = assets.folder("deviceclasses") / f"{CLASS_OF_MODE[mode]}.yaml"
    return dict(yaml.safe_load(path.read_text(encoding="utf-8")))
