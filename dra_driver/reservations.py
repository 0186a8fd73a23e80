"""Which GPUs a namespace's claims may reach, as pure functions of the reservations.

The standard classes do not select reserved GPUs, which needs no feature gate and keeps the scheduler from
ever trying them. What is left is to send a tier's own namespaces there, and to keep other classes off.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dra_driver.cel import cel_literal
from dra_driver.claim_specs import all_options, selectors_of
from dra_driver.devices import GpuKind
from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, DRIVER, Mode
from dra_driver.policy import tier_class_name
from dra_driver.selector_terms import leaves_out_reserved, terms_of

_MODE_OF_CLASS = {name: mode for mode, name in CLASS_OF_MODE.items()}
_GPU = f"device.attributes[{cel_literal(DRIVER)}]"
_FENCE = f"!has({_GPU}.reserved) || {_GPU}.tier in "


@dataclass(frozen=True)
class Reservations:
    # The namespaces of each reserved tier.
    tiers: Mapping[str, Collection[str]]
    gpus: Collection[GpuKind] = ()

    def of(self, namespace: str) -> list[str]:
        return sorted(tier for tier, namespaces in self.tiers.items() if namespace in namespaces)

    def home_of(self, namespace: str, mode: Mode) -> str | None:
        """The first of its tiers that offers `mode`. One with no GPUs yet may be scaling up, so it counts."""
        for tier in self.of(namespace):
            gpus = [gpu for gpu in self.gpus if gpu.tier == tier]
            if not gpus or any(mode in gpu.offers for gpu in gpus):
                return tier
        return None

    def keeps_out(self, namespace: str, tier: str) -> str:
        return (
            f"the tier {tier} is reserved, and not for namespace {namespace}: use a standard class such as "
            f"{CLASS_OF_MODE[Mode.TIME_SLICING]}, or have the namespace added to the tier's reservedFor"
        )


def check(spec: Json, namespace: str, reservations: Reservations) -> None:
    """Raises GpufracError if a claim's spec names the class of someone else's tier."""
    others = reservations.tiers.keys() - set(reservations.of(namespace))
    closed = {tier_class_name(mode, tier): tier for tier in others for mode in Mode}
    for option in all_options(spec):
        if (tier := closed.get(option.get("deviceClassName", ""))) and not option.get("adminAccess"):
            raise GpufracError(reservations.keeps_out(namespace, tier))


def steer(
    spec: Json, namespace: str, reservations: Reservations, classes: Mapping[str, tuple[str, ...]]
) -> Json:
    """`classes` has the selectors of each class that reaches our GPUs."""
    spec, own = copy.deepcopy(spec), reservations.of(namespace)
    own_classes = {tier_class_name(mode, tier) for tier in own for mode in Mode}
    for option in all_options(spec):
        name = option.get("deviceClassName", "")
        if option.get("adminAccess") or name in own_classes or name not in classes:
            continue
        if name in _MODE_OF_CLASS and (tier := reservations.home_of(namespace, _MODE_OF_CLASS[name])):
            option["deviceClassName"] = tier_class_name(_MODE_OF_CLASS[name], tier)
        elif not any(map(leaves_out_reserved, terms_of(classes[name]))):
            # An administrator's own class, which the scheduler would otherwise try on reserved GPUs for ever.
            fence = {"cel": {"expression": _FENCE + cel_literal(own)}}
            option["selectors"] = [*_unfenced(option), fence]
    return spec


def as_stored(spec: Json, stored: Json) -> Json:
    """A claim's spec cannot change, so a manifest that is applied again gets what was done to it before."""
    spec = copy.deepcopy(spec)
    for option, old in zip(all_options(spec), all_options(stored), strict=False):
        name, old_name = option.get("deviceClassName", ""), old.get("deviceClassName", "")
        if name in _MODE_OF_CLASS and old_name.startswith(f"{name}-"):
            option["deviceClassName"] = old_name
        if old.get("selectors") and _unfenced(old) == (option.get("selectors") or []):
            option["selectors"] = old["selectors"]
    return spec


def _unfenced(option: Json) -> list[Json]:
    pairs = zip(option.get("selectors") or (), selectors_of(option), strict=True)
    return [selector for selector, expression in pairs if not expression.startswith(_FENCE)]
