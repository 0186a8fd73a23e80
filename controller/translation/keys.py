"""The annotation keys that translation reads and writes. The API server matches on the same patterns."""

import re
from collections.abc import Mapping

from dra_driver.names import DRIVER

PORTION = "gpu-fraction"
PORTION_LIMIT = "gpu-fraction.limit"
SIZE = "gpu-memory"
SIZE_LIMIT = "gpu-memory.limit"
DEVICES = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
# Too common a word to be ours by itself: it counts only beside another key.
MPS = "mps"

# What follows "nvidia.com/container.<name>." or, for the portion limit, "kai.scheduler/container.<name>.".
REQUEST = "gpu-memory.request"
LIMIT = "gpu-memory.limit"
MODE = "gpu-compute.mode"
CONTAINER_PORTION_LIMIT = "gpu-memory.portion.limit"
NVIDIA, KAI = "nvidia.com", "kai.scheduler"

COMPUTE_PERCENT = f"{DRIVER}/compute-percent"
RECORD = f"{DRIVER}/translation"
TRANSLATED_FROM = f"{DRIVER}/translated-from"

POD_KEYS = (PORTION, PORTION_LIMIT, SIZE, SIZE_LIMIT, DEVICES, CONTAINER, COMPUTE_PERCENT)
# In the syntax that Python and RE2 share, with no backslash to escape in CEL.
CONTAINER_KEY_PATTERN = "^(nvidia[.]com|kai[.]scheduler)/container[.](.+?)[.](gpu-.*|gpus[.]devices)$"
CONTAINER_KEY = re.compile(CONTAINER_KEY_PATTERN)


def container_key(container: str, field: str) -> str:
    return f"{KAI if field == CONTAINER_PORTION_LIMIT else NVIDIA}/container.{container}.{field}"


def is_fraction_key(key: str) -> bool:
    return key in POD_KEYS or CONTAINER_KEY.match(key) is not None


def fraction_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """The annotations that translation reads, all of which it takes off a pod."""
    found = {key: value for key, value in annotations.items() if is_fraction_key(key)}
    if found and MPS in annotations:
        found[MPS] = annotations[MPS]
    return found
