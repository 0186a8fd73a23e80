"""Warnings about what looks like a request for a fraction and is none, or is one that cannot be met."""

import re
from collections.abc import Iterator, Sequence

from controller.translation import keys
from controller.translation.claims.fleet import DeclaredSize, Fleet, GpuNode
from controller.translation.model import Blocker, GpuFraction, Size, Slots
from controller.translation.requests.resources import amounts_in
from controller.translation.requests.values import is_zero
from controller.translation.workloads import Site, metadata_map
from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION
from dra_driver.cluster.idle_timeouts import IDLE_TIMEOUT_ANNOTATION
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, Mode
from dra_driver.sizes import MIB, format_size

NODE_MEMORY_LABEL = "nvidia.com/gpu.memory"
LOOKALIKE_PATTERN = keys.LOOKALIKE_PATTERN
_RESOURCE_AS_KEY = (
    r"(?i)[^/]+/(v?gpus?(\.shared|-?(count|number|mem|cores?)(-percentage)?)?|vgpu-?(memory|cores)\S*"
    r"|vcuda-(core|memory))|nvidia\.com/(mig-[0-9]\S*|priority)"
)
# What may be meant for one of a Namespace's annotations.
NAMESPACE_KEY_PATTERN = (
    "(?i)^([^/]*(fractions|dra[.]int|gpufrac)[^/]*/)?(gpu.?)?"
    f"({keys.one_slip_from('memory-budget', 'memory-guarantee')}|mem.?(budget|guarantee))"
    f"|(fractions|dra[.]int)[^/]*/{keys.one_slip_from('idle-timeout')}"
)
NAMESPACE_KEYS = (BUDGET_ANNOTATION, GUARANTEE_ANNOTATION, IDLE_TIMEOUT_ANNOTATION)
# The resource name that Kubernetes gives every DeviceClass, for the fraction classes and their tiers'.
CLASS_RESOURCE_PATTERN = (
    "^deviceclass[.]resource[.]kubernetes[.]io/"
    f"({CLASS_OF_MODE[Mode.TIME_SLICING]}|{CLASS_OF_MODE[Mode.SM_SHARING]})(-.+)?$"
)


def misplaced_keys(site: Site) -> Iterator[str]:
    """Keys that translation passes over, because of their place or their spelling."""
    here = f"{site.path}.metadata".lstrip(".")
    for key, value in site.annotations.items():
        place = site.places.get(key, f"{here}.annotations")
        if key == NODE_MEMORY_LABEL:
            yield f"{key} is a node label, and has no effect in {place}: did you mean {keys.SIZE}?"
        elif _is_resource(key, value):
            yield f"{key:.320} has no effect in {place}: it belongs in a container's resources.limits"
        elif key in (BUDGET_ANNOTATION, GUARANTEE_ANNOTATION):
            yield f"{key} has no effect in {place}: move it to the Namespace's annotations"
        elif meant := keys.meant_key(key):
            yield f"{key} in {place} is not a fraction annotation: check its spelling. Did you mean {meant}?"

    places = {f"{here}.labels": metadata_map(site.template, "labels")} | {
        f"{path}.metadata.annotations".lstrip("."): metadata_map(holder, "annotations")
        for path, holder in site.holders.items()
    }
    # After translation a pod's own keys are in its record.
    for place, found in places.items() if keys.RECORD not in site.annotations else ():
        for key, value in found.items():
            if key in site.annotations:
                continue
            if keys.is_fraction_key(key):
                yield f"{key} has no effect in {place}: move it to {here}.annotations"
            elif _is_resource(key, value):
                yield f"{key:.320} has no effect in {place}: move it to a container's resources.limits"
            elif _is_amount(value) and (meant := keys.meant_key(key)) and meant not in site.annotations:
                yield f"{key} has no effect in {place}: did you mean {meant}, in {here}.annotations?"


def namespace_keys(namespace: Json) -> Iterator[str]:
    """Keys that leave a Namespace without the budget, guarantee or timeout that it was meant to have."""
    annotations = metadata_map(namespace, "annotations")
    for field in ("annotations", "labels"):
        for key in metadata_map(namespace, field):
            meant = re.match(NAMESPACE_KEY_PATTERN, key) and keys.nearest(key, NAMESPACE_KEYS)
            if meant and (meant not in annotations or (key != meant and field == "annotations")):
                yield f"{key:.320} has no effect in metadata.{field}: did you mean the annotation {meant}?"


def _is_amount(value: object) -> bool:
    return re.match(r"\s*\.?[0-9]", str(value)) is not None


def _is_resource(key: str, value: object) -> bool:
    """Systems note much under like names, such as a GPU's product or a time, but they ask by a number."""
    return (
        re.fullmatch(_RESOURCE_AS_KEY, key[:320]) is not None
        and re.fullmatch(r"\s*[0-9.]{1,9}\s*[A-Za-z%]{0,3}\s*", str(value)) is not None
    )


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
    return Blocker(
        f"container {container} needs {what}, and no node that the pod may use has that: "
        "it will wait until one joins"
    )


def _holds(fleet: Fleet, node: GpuNode, fraction: GpuFraction, needed: int, in_slots: bool) -> bool:
    amount = fraction.amount
    if isinstance(amount, Slots) and amount.profile:
        return sum(n for gpu, n in node.gpus.items() if gpu.profile == amount.profile) >= amount.count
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
