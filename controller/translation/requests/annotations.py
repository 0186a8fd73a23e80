"""Reads KAI Scheduler's annotations as one `GpuFraction` for each container that has one."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeVar

from controller.translation import keys
from controller.translation.model import GpuFraction, Portion, Size, TranslationError
from controller.translation.pods import PodSpec
from controller.translation.requests.values import Annotation, is_zero
from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.names import Mode

Amount = TypeVar("Amount", int, Fraction)
Fields = Mapping[str, Annotation]

WHOLE_GPU = "nvidia.com/gpu"
# Each may cost a request to the API server, within one admission.
MOST_FRACTIONS = 64

_NVIDIA_FIELDS = (keys.REQUEST, keys.LIMIT, keys.MODE)
_SHORT_AMOUNTS = (keys.PORTION, keys.PORTION_LIMIT, keys.SIZE, keys.SIZE_LIMIT)
_COMPUTE_SHARE = f"set a ceiling on the SMs with {keys.COMPUTE_PERCENT}"
_IGNORED_FIELDS = {
    "gpus.devices": "the GPUs come from the claim's allocation",
    "gpu-compute.portion": _COMPUTE_SHARE,
    "gpu-compute.min-guaranteed": _COMPUTE_SHARE,
    "gpu-compute.max-allowed": _COMPUTE_SHARE,
}
_NEEDS_REQUEST = f"add {keys.PORTION}, {keys.SIZE} or {keys.container_key('<name>', keys.REQUEST)}"


@dataclass(frozen=True)
class Reading:
    # By container name.
    fractions: Mapping[str, GpuFraction]
    warnings: tuple[str, ...] = ()


def read_fractions(annotations: Mapping[str, str], pod: PodSpec, first: str | None = None) -> Reading:
    """Raises TranslationError. `first` stands in for the first container, the default target."""
    names = [container.name for container in pod.all_containers]
    short, long, warnings = _sort(annotations, names)
    target = _target(short, long, names) or first or pod.containers[0].name

    fractions: dict[str, GpuFraction] = {}
    for name in names:
        fields = long.get(name, {})
        mode = fields[keys.MODE].mode() if keys.MODE in fields else Mode.TIME_SLICING
        if amount := _amount(short if name == target else {}, fields):
            fractions[name] = GpuFraction(amount, mode)
        elif keys.MODE in fields:
            request = keys.container_key(name, keys.REQUEST)
            warnings.append(f"{fields[keys.MODE].key} has no effect: add {request} to get a GPU")

    if len(fractions) > MOST_FRACTIONS:
        raise TranslationError(f"more than {MOST_FRACTIONS} containers ask for a fraction: split the pod")
    if fractions:
        _refuse_whole_gpus(pod)
    elif keys.CONTAINER in short:
        warnings.append(f"{keys.CONTAINER} has no effect: add {keys.PORTION} or {keys.SIZE} to get a GPU")
    return Reading(_with_compute_percent(_with_devices(fractions, short), short), tuple(warnings))


def _sort(
    annotations: Mapping[str, str], names: Sequence[str]
) -> tuple[Fields, dict[str, dict[str, Annotation]], list[str]]:
    """The pod's own keys, each container's by field, and warnings about the rest."""
    short: dict[str, Annotation] = {}
    long: dict[str, dict[str, Annotation]] = {}
    warnings: list[str] = []
    for key, value in sorted(keys.fraction_annotations(annotations).items()):
        annotation = Annotation(key, value.strip())
        match = keys.CONTAINER_KEY.match(key)
        if match and match[3] in _IGNORED_FIELDS:
            warnings.append(f"{key} has no effect: {_IGNORED_FIELDS[match[3]]}")
        elif match and match[1] == keys.KAI and match[3] != keys.CONTAINER_PORTION_LIMIT:
            warnings.append(f"{key} has no effect: {_did_you_mean(match[2], match[3])}")
        elif match and match[1] == keys.NVIDIA and match[3] not in _NVIDIA_FIELDS:
            raise annotation.refusal(f"is not a known key: {_did_you_mean(match[2], match[3])}")
        elif not annotation.text:
            warnings.append(f"{key} is empty, so it counts as absent")
        elif match:
            _require_container(annotation, match[2], names)
            long.setdefault(match[2], {})[match[3]] = annotation
        else:
            short[key] = annotation
    return short, long, warnings


def _did_you_mean(container: str, field: str) -> str:
    known = [*_NVIDIA_FIELDS, keys.CONTAINER_PORTION_LIMIT]
    closest = difflib.get_close_matches(field[:64], known, n=1, cutoff=0)[0]
    return f"did you mean {keys.container_key(container, closest)}?"


def _require_container(annotation: Annotation, name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise annotation.refusal(f"names no container of this pod: use one of {', '.join(names):.200}")


def _target(short: Fields, long: Mapping[str, Fields], names: Sequence[str]) -> str | None:
    """The container that the short keys apply to, if any key says so."""
    named = [name for name, fields in long.items() if fields.keys() & _NVIDIA_FIELDS]
    if chosen := short.get(keys.CONTAINER):
        _require_container(chosen, chosen.text, names)
        if len(named) == 1 and named[0] != chosen.text:
            other = long[named[0]]
            if not (keys.PORTION in short and other.keys() & {keys.REQUEST, keys.LIMIT}):
                raise chosen.refusal(
                    f"disagrees with {next(iter(other.values())).key}: name the same container in both, "
                    f"or give each its own {keys.container_key('<name>', keys.REQUEST)}"
                )
        return chosen.text
    if len(named) > 1 and (ambiguous := [short[key] for key in _SHORT_AMOUNTS if key in short]):
        raise ambiguous[0].refusal(
            f"could be for any of {', '.join(named):.200}: say which with {keys.CONTAINER}"
        )
    return named[0] if named else None


def _amount(short: Fields, long: Fields) -> Size | Portion | None:
    portion, size = _portion(short, long), _size(short, long)
    if portion and size:
        other = short.get(keys.SIZE) or long.get(keys.REQUEST) or long[keys.LIMIT]
        raise short[keys.PORTION].refusal(
            f"and {other} give one container both a portion and a size: keep one"
        )
    return portion or size


def _portion(short: Fields, long: Fields) -> Portion | None:
    request = _given(short.get(keys.PORTION), Annotation.portion)
    limit = _agreed(
        _given(short.get(keys.PORTION_LIMIT), Annotation.portion),
        _given(long.get(keys.CONTAINER_PORTION_LIMIT), Annotation.portion),
    )
    if request:
        return Portion(request[1], _at_least(request, limit))
    if limit:
        raise limit[0].refusal(
            f"needs {keys.PORTION} for the same container: add that, "
            f"or limit a size with {keys.container_key('<name>', keys.LIMIT)}"
        )
    return None


def _size(short: Fields, long: Fields) -> Size | None:
    if keys.SIZE_LIMIT in short and keys.SIZE not in short:
        raise short[keys.SIZE_LIMIT].refusal(
            f"needs {keys.SIZE}: add that, or use {keys.PORTION_LIMIT} with a portion "
            f"and {keys.container_key('<name>', keys.LIMIT)} with a container's own request"
        )
    limit = _agreed(
        _given(short.get(keys.SIZE_LIMIT), Annotation.size), _given(long.get(keys.LIMIT), Annotation.size)
    )
    request = _agreed(
        _given(short.get(keys.SIZE), Annotation.size_in_mib), _given(long.get(keys.REQUEST), Annotation.size)
    )
    request = request or limit
    return Size(request[1], _at_least(request, limit)) if request else None


def _given(
    annotation: Annotation | None, read: Callable[[Annotation], Amount]
) -> tuple[Annotation, Amount] | None:
    return (annotation, read(annotation)) if annotation else None


def _agreed(
    short: tuple[Annotation, Amount] | None, long: tuple[Annotation, Amount] | None
) -> tuple[Annotation, Amount] | None:
    if short and long and short[1] != long[1]:
        raise short[0].refusal(f"differs from {long[0]}, which sets the same thing: keep one")
    return short or long


def _at_least(request: tuple[Annotation, Amount], limit: tuple[Annotation, Amount] | None) -> Amount:
    if limit and limit[1] < request[1]:
        raise limit[0].refusal(f"is below the request, {request[0]}: raise the limit or remove it")
    return (limit or request)[1]


def _with_devices(fractions: dict[str, GpuFraction], short: Fields) -> dict[str, GpuFraction]:
    if not (annotation := short.get(keys.DEVICES)):
        return fractions
    devices = annotation.whole_number(MOST_DEVICES)
    if not fractions:
        raise annotation.refusal(f"needs a request for each GPU: {_NEEDS_REQUEST}")
    return {name: replace(fraction, devices=devices) for name, fraction in fractions.items()}


def _with_compute_percent(fractions: dict[str, GpuFraction], short: Fields) -> dict[str, GpuFraction]:
    if not (annotation := short.get(keys.COMPUTE_PERCENT)):
        return fractions
    percent = annotation.whole_number(100)
    capped = {
        name: replace(fraction, compute_percent=percent)
        for name, fraction in fractions.items()
        if fraction.mode is Mode.SM_SHARING
    }
    if not capped:
        raise annotation.refusal(
            f"needs a fraction with {keys.container_key('<name>', keys.MODE)}: sm-sharing: "
            "add that, or remove the percentage"
        )
    return fractions | capped


def _refuse_whole_gpus(pod: PodSpec) -> None:
    for container in pod.all_containers:
        for amounts in (container.resources.limits, container.resources.requests):
            if not is_zero(count := str(amounts.get(WHOLE_GPU) or 0)):
                raise TranslationError(
                    f"container {container.name} has {WHOLE_GPU}: {count[:64]!r} in its resources, and a pod "
                    "cannot have both whole GPUs and fractions: remove that or the fraction annotations"
                )
