"""Warnings about what looks like a request for a fraction and is none, or is one that cannot be met."""

import re
from collections.abc import Iterator, Sequence

from controller.translation import keys
from controller.translation.claims.fleet import DeclaredSize, Fleet, GpuNode
from controller.translation.model import GpuFraction, Size, Slots
from controller.translation.requests.resources import amounts_in
from controller.translation.requests.values import is_zero
from controller.translation.workloads import Site, metadata_map
from dra_driver.names import CLASS_OF_MODE, Mode
from dra_driver.sizes import MIB, format_size

NODE_MEMORY_LABEL = "nvidia.com/gpu.memory"
# Our short keys in another case, with other separators, or under a domain of NVIDIA's, KAI's or ours.
LOOKALIKE_PATTERN = (
    "(?i)^((nvidia[.]com|kai[.]scheduler|fractions[.]dra[.]internal)/)?"
    "(containers?[.].*[.]gpu.*|gpu[-_.]?(fraction|memory)s?([-_.]?(limit|num|container).*)?"
    "|compute[-_.]?percent(age)?)$"
)
_LOOKALIKE = re.compile(LOOKALIKE_PATTERN)
# The resource name that Kubernetes gives every DeviceClass, for the fraction classes and their tiers'.
CLASS_RESOURCE_PATTERN = (
    "^deviceclass[.]resource[.]kubernetes[.]io/"
    f"({CLASS_OF_MODE[Mode.TIME_SLICING]}|{CLASS_OF_MODE[Mode.SM_SHARING]})(-.+)?$"
)


def misplaced_keys(site: Site) -> Iterator[str]:
    """Keys that translation passes over, because of their place or their spelling."""
    here = f"{site.path}.metadata".lstrip(".")
    for key in site.annotations:
        if key == NODE_MEMORY_LABEL:
            yield f"{key} is a node label, and has no effect in {here}.annotations: did you mean {keys.SIZE}?"
        elif _LOOKALIKE.match(key) and not keys.is_fraction_key(key):
            yield f"{key} in {here}.annotations is not a fraction annotation: check its spelling and case"

    places = {f"{here}.labels": metadata_map(site.template, "labels")} | {
        f"{path}.metadata.annotations".lstrip("."): metadata_map(holder, "annotations")
        for path, holder in site.holders.items()
    }
    for place, found in places.items():
        # After translation a pod's own keys are in its record.
        if keys.RECORD not in site.annotations:
            for key in filter(keys.is_fraction_key, found):
                if key not in site.annotations:
                    yield f"{key} has no effect in {place}: move it to {here}.annotations"


def class_resources(site: Site) -> Iterator[str]:
    """The scheduler makes a claim for such a resource, and can put no amount of memory in it."""
    for amounts in amounts_in(site.template):
        for name, amount in amounts.items():
            if re.match(CLASS_RESOURCE_PATTERN, str(name)) and not is_zero(amount):
                yield (
                    f"{name} books all of a GPU's memory or a whole slot, and Kubernetes 1.34 may run "
                    f"the pod with no GPU: for a fraction, use the annotation {keys.SIZE} instead"
                )


def misplaced_in(sites: Sequence[Site]) -> list[str]:
    warnings = (each for site in sites for each in (*misplaced_keys(site), *class_resources(site)))
    return list(dict.fromkeys(warnings))


def unread_keys(value: object, path: str = "") -> Iterator[str]:
    """Fraction annotations that a custom resource keeps outside any pod template."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from unread_keys(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        if path.lower().endswith("annotations") and (key := next(filter(keys.is_fraction_key, value), None)):
            yield f"{key} in {path} is in no pod template, so it is left for the controller to translate"
        for field, item in value.items():
            yield from unread_keys(item, f"{path}.{field}".lstrip("."))


def nominal_sizes(declared: Sequence[DeclaredSize]) -> list[str]:
    """A portion of 80Gi selects GPUs that offer 80Gi, and an "80 GB" GPU offers less."""
    return [
        f"--gpu-memory {format_size(each.memory)} may match no GPU: give the memory that its ResourceSlice "
        "offers, a multiple of 100Mi such as 80000Mi for an 80 GB H100"
        for each in declared
        if each.memory % (100 * MIB)
    ]


def never_fits(container: str, fraction: GpuFraction, reachable: Fleet, *, in_slots: bool) -> str | None:
    """Only a warning, since a node that fits may yet join."""
    amount = fraction.amount
    needed = amount.request if isinstance(amount, Size) else 0
    if any(declared.memory >= needed for declared in reachable.declared) or any(
        _holds(reachable, node, fraction, needed, in_slots) for node in reachable.nodes
    ):
        return None
    gpus = "a GPU" if fraction.devices == 1 else f"{fraction.devices} GPUs"
    size = f" of {format_size(needed)} or more" if needed else ""
    what = (
        f"{amount.count} of {amount.resource}"
        if isinstance(amount, Slots)
        else f"{gpus}{size} for {fraction.mode}"
    )
    return (
        f"container {container} needs {what}, and no node that the pod may use has that: "
        "it will wait until one joins"
    )


def _holds(fleet: Fleet, node: GpuNode, fraction: GpuFraction, needed: int, in_slots: bool) -> bool:
    amount = fraction.amount
    if isinstance(amount, Slots):
        slots = ((gpu.slots or 0) * n for gpu, n in node.gpus.items() if gpu.resource_name == amount.resource)
        return sum(slots) >= amount.count
    mode = Mode.TIME_SLICING if in_slots and fraction.mode is Mode.WHOLE else fraction.mode
    return fraction.devices <= sum(
        count
        for gpu, count in node.gpus.items()
        if fleet.serves(gpu, mode) and gpu.memory >= needed
        if in_slots or gpu.fallback or gpu.slots is None or mode is Mode.WHOLE
    )
