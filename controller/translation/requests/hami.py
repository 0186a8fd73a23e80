"""What HAMi's resource names mean here, and what of HAMi cannot be honoured."""

import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

from controller.translation.model import Blocker, GpuFraction, Portion, Size, whole_gpus
from controller.translation.pods import PodSpec
from controller.translation.requests.annotations import WHOLE_GPU
from controller.translation.requests.values import Annotation, ResourceAmount, is_zero
from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from dra_driver.policy.fields import RESOURCE_NAME
from dra_driver.sizes import LARGEST_SIZE, MIB

MEMORY = "nvidia.com/gpumem"
PERCENTAGE = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
PRIORITY = "nvidia.com/priority"
NAMES = (MEMORY, PERCENTAGE, CORES, PRIORITY)
ALL_NAMES = frozenset({WHOLE_GPU, *NAMES})
# What --hami-resource calls each.
ROLES = {"count": WHOLE_GPU, "memory": MEMORY, "percentage": PERCENTAGE, "cores": CORES, "priority": PRIORITY}

SCHEDULER = "hami-scheduler"
# Passing over one of these would put the pod on a GPU that its owner has ruled out.
_CHOOSE_GPUS = tuple(
    f"nvidia.com/{use}-{what}" for use in ("use", "nouse") for what in ("gputype", "gpuuuid")
)
_CHOOSE_OTHERWISE = (
    "choose the nodes with a nodeSelector, or write a claim that selects on productName or uuid"
)
_IGNORED = (
    "nvidia.com/numa-bind",
    "nvidia.com/vgpu-mode",
    "hami.io/node-scheduler-policy",
    "hami.io/gpu-scheduler-policy",
    "hami.io/device-scoring-weights",
)


def parse_renamed(texts: Iterable[str]) -> dict[str, str]:
    """Reads `ROLE=NAME` from each, and gives the usual name of each NAME that is not the usual one."""
    renamed: dict[str, str] = {}
    for text in texts:
        role, _, name = (part.strip() for part in text.partition("="))
        if not ((usual := ROLES.get(role.lower())) and re.fullmatch(RESOURCE_NAME, name)):
            raise GpufracError(
                f"--hami-resource {text[:80]!r} is not a role and a resource name: write it like "
                f"count=nvidia.com/vgpu, with one of the roles {', '.join(ROLES)}"
            )
        if renamed.setdefault(name, name if name in ALL_NAMES else usual) != usual:
            raise GpufracError(f"--hami-resource gives {name} a second role: keep one")
    return {name: usual for name, usual in renamed.items() if name != usual}


def is_used_by(amounts: Mapping[str, Any]) -> bool:
    """A 0 counts as absent, as it does in the API server's match conditions."""
    return not all(is_zero(amounts.get(name)) for name in NAMES)


def read_container(amounts: Mapping[str, ResourceAmount], warn: Callable[[str], None]) -> GpuFraction | None:
    """None for a count of 0. As in HAMi, 0 in any other name counts as absent. Raises TranslationError."""

    def number(name: str, highest: int, what: str, default: int = 0) -> int:
        return amounts[name].within(0, highest, what) if name in amounts else default

    devices = number(WHOLE_GPU, MOST_DEVICES, "a number of GPUs", default=1)
    memory = number(MEMORY, LARGEST_SIZE // MIB, "a number of MiB, with no unit,") * MIB
    percentage = number(PERCENTAGE, 100, "a percentage")
    cores = number(CORES, 100, "a percentage")
    if not devices:
        warn(f"{amounts[WHOLE_GPU]} asks for no GPU, so HAMi's other names have no effect")
        return None
    if PRIORITY in amounts:
        warn(f"{amounts[PRIORITY]} has no effect: the containers on a GPU have equal priority")
    if memory and percentage:
        warn(f"{amounts[PERCENTAGE]} has no effect beside {MEMORY}")

    all_memory = not memory and percentage in (0, 100)
    if cores == 100 or (all_memory and not cores):
        if not all_memory:
            warn(f"{amounts[CORES]} takes a whole GPU, so the container's memory is not limited")
        return whole_gpus(devices)
    if cores:
        warn(f"{amounts[CORES]} becomes a ceiling on the SMs under sm-sharing, and reserves none")
    portion = Fraction(percentage or 100, 100)
    return GpuFraction(
        Size(memory, memory) if memory else Portion(portion, portion),
        Mode.SM_SHARING if cores else Mode.TIME_SLICING,
        devices,
        cores or None,
        origin=str(amounts[MEMORY if memory else PERCENTAGE if percentage else CORES]),
    )


def check_pod(annotations: Mapping[str, str], pod: PodSpec) -> list[str]:
    """Warnings. Raises TranslationError."""
    if choices := _choices(annotations):
        raise choices[0].refusal(f"cannot be honoured: {_CHOOSE_OTHERWISE}")
    return unheeded(annotations, pod)


def unheeded(annotations: Mapping[str, str], pod: PodSpec) -> list[str]:
    """Warnings about what only HAMi would act on."""
    warnings = [f"annotation {each} has no effect: {_CHOOSE_OTHERWISE}" for each in _choices(annotations)]
    warnings += (f"annotation {key} has no effect without HAMi" for key in _IGNORED if key in annotations)
    if pod.scheduler_name == SCHEDULER:
        warnings.append(
            Blocker(f"schedulerName: {SCHEDULER} leaves the pod waiting once HAMi is gone: remove it")
        )
    return warnings


def _choices(annotations: Mapping[str, str]) -> list[Annotation]:
    return [Annotation(key, text) for key in _CHOOSE_GPUS if (text := annotations.get(key, "").strip())]
