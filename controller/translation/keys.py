"""The annotation keys that translation reads and writes. The API server matches on the same patterns."""

import difflib
import re
from collections.abc import Iterable, Mapping

from dra_driver.cluster.idle_timeouts import IDLE_TIMEOUT_ANNOTATION
from dra_driver.names import DRIVER

PORTION = "gpu-fraction"
"""On a pod: a portion of a GPU, above 0 and below 1, such as `0.25`."""
PORTION_LIMIT = "gpu-fraction.limit"
"""On a pod: the portion that `gpu-fraction` may burst to. The default is no burst."""
SIZE = "gpu-memory"
"""On a pod: an amount of GPU memory, with a unit (`16Gi`) or as a number of MiB (`16384`)."""
SIZE_LIMIT = "gpu-memory.limit"
"""On a pod: the amount that `gpu-memory` may burst to, with a unit. The default is no burst."""
DEVICES = "gpu-fraction-num-devices"
"""On a pod: how many different GPUs each container with a fraction gets, 1 to 32. The default is 1."""
CONTAINER = "gpu-fraction-container-name"
"""On a pod: the container that `gpu-memory` or `gpu-fraction` is for. The default is the one that the
`nvidia.com/container.` keys name, or else the first.
"""
# Too common a word to be ours by itself: it counts only beside another key.
MPS = "mps"

# What follows "nvidia.com/container.<name>." or, for the portion limit, "kai.scheduler/container.<name>.".
REQUEST = "gpu-memory.request"
"""On a pod: the memory that this container is guaranteed, such as `40Gi`. The default is its limit."""
LIMIT = "gpu-memory.limit"
"""On a pod: the memory that this container may burst to. The default is its request."""
MODE = "gpu-compute.mode"
"""On a pod: `time-slicing` (the default, also spelled `time-sharing`) or `sm-sharing`."""
CONTAINER_PORTION_LIMIT = "gpu-memory.portion.limit"
"""On a pod: the same as `gpu-fraction.limit`, for this container."""
NVIDIA, KAI = "nvidia.com", "kai.scheduler"

COMPUTE_PERCENT = f"{DRIVER}/compute-percent"
"""On a pod: a ceiling on the GPU's SMs for each `sm-sharing` container, 1 to 100. The default is the limit of
a portion, rounded down, and no ceiling for an amount.
"""
RECORD = f"{DRIVER}/translation"
"""Written by the controller on a pod: the annotations and resource names that it replaced with claims."""
TRANSLATED_FROM = f"{DRIVER}/translated-from"
"""Written by `gpufrac translate` on a pod template: what it replaced. You may delete it."""

POD_KEYS = (PORTION, PORTION_LIMIT, SIZE, SIZE_LIMIT, DEVICES, CONTAINER, COMPUTE_PERCENT)
# In the syntax that Python and RE2 share, with no backslash to escape in CEL.
CONTAINER_KEY_PATTERN = "^(nvidia[.]com|kai[.]scheduler)/container[.](.+?)[.](gpu-.*|gpus[.]devices)$"
CONTAINER_KEY = re.compile(CONTAINER_KEY_PATTERN)
_CONTAINER_FIELDS = (REQUEST, LIMIT, MODE, CONTAINER_PORTION_LIMIT)


def one_slip_from(*words: str) -> str:
    """A pattern for any of `words` with a letter lost, added or changed, or with two letters swapped."""
    slips = (f"{word[:at]}.{{0,3}}{word[at + 2 :]}" for word in words for at in range(len(word) - 1))
    return f"(?:{'|'.join(slips).replace('-', '[-_.]?')})"


# What may be one of our keys, mistyped or under another domain. It is loose: `meant_key` has the last word.
LOOKALIKE_PATTERN = (
    "(?i)^([^/]*(nvidia|kai|run[.]?ai|fractions|dra[.]int)[^/]*/)?"
    f"(gpus?[-_.]?(fr|mem|comp)|{one_slip_from(PORTION, SIZE)}|memory-(budget|guarantee)$)"
    f"|(fractions|dra[.]int)[^/]*/{one_slip_from('idle-timeout')}"
    f"|containers?[-_.].*gpu[-_.]?[mc]|{one_slip_from('compute-percent')}"
    f"|{one_slip_from(SIZE, 'gpu-compute')}[-_.]?(request|limit|mode|portion)"
)
_LOOKALIKE = re.compile(LOOKALIKE_PATTERN)
_OF_A_CONTAINER = re.compile(r"(?i)(?:[^/]*/)?[a-z]{7,11}[-_.](.+)[-_./]([gpu]{2,4}[-_.]?[mc][^/]*)")


def container_key(container: str, field: str) -> str:
    return f"{KAI if field == CONTAINER_PORTION_LIMIT else NVIDIA}/container.{container}.{field}"


def is_fraction_key(key: str) -> bool:
    return key in POD_KEYS or CONTAINER_KEY.match(key) is not None


def meant_key(key: str) -> str | None:
    """The annotation of a pod that `key` is nearly."""
    if key == IDLE_TIMEOUT_ANNOTATION or is_fraction_key(key):
        return None
    if len(key) > 320 or not _LOOKALIKE.search(key) or "cpu-" in key.lower():
        return None
    if (match := _OF_A_CONTAINER.fullmatch(key)) and (field := nearest(match[2], _CONTAINER_FIELDS, 0.65)):
        return container_key(match[1], field)
    long_keys = [container_key("<name>", field) for field in _CONTAINER_FIELDS]
    # A typo may hide where the container's name ends.
    ending = key[-len(REQUEST) :] if "container" in key else ""
    return nearest(key, [*POD_KEYS, IDLE_TIMEOUT_ANNOTATION, *long_keys]) or nearest(ending, long_keys)


def nearest(key: str, known: Iterable[str], cutoff: float = 0.77) -> str | None:
    """Whatever the domains, the case and the separators."""

    def letters(name: str) -> str:
        return re.sub(r".*/|container\.<name>|[^a-z]", "", name.lower()[:320])

    by_letters = {letters(each): each for each in reversed(list(known))}
    found = difflib.get_close_matches(letters(key), by_letters, n=1, cutoff=cutoff)
    return by_letters[found[0]] if found else None


def fraction_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """The annotations that translation reads, all of which it takes off a pod."""
    found = {key: value for key, value in annotations.items() if is_fraction_key(key)}
    if found and MPS in annotations:
        found[MPS] = annotations[MPS]
    return found
