"""The names that users, the scheduler and both halves of the driver rely on. They never change."""

import hashlib
from enum import StrEnum

# No driver or class name may contain "gpu": KAI Scheduler would count each share as a whole GPU.
DRIVER = "fractions.dra.internal"
CONFIG_API_VERSION = f"{DRIVER}/v1alpha1"
CONFIG_KIND = "FractionConfig"
DEFAULT_NAMESPACE = "gpufrac"
# In the controller's namespace.
LEADER_LEASE = "gpufrac-leader"

# Kubernetes releases a claim after its last pod only if it has this.
FINALIZER = "resource.kubernetes.io/delete-protection"

MEMORY = "memory"
SHARES = "shares"
IDLE = "idle"
# An attribute of the slots that are kept for a resource name: which of its GPU's slots each is.
SLOT_NUMBER = "slotNumber"
# Only on a GPU with a container above its request: what a new share could take at nobody's cost.
SPARE_ATTRIBUTE = "spareMemoryMiB"
# Only on a GPU whose running shares can be resized.
RESIZABLE_ATTRIBUTE = "resizable"
# In place of a GPU's name, for the one empty slice of a node whose driver shows none.
NO_GPU = "none"

_LONGEST_NAME = 253


class Mode(StrEnum):
    """How the tenants of one GPU use its compute."""

    TIME_SLICING = "time-slicing"
    SM_SHARING = "sm-sharing"
    WHOLE = "whole"


class Enforcement(StrEnum):
    """What keeps a container within its memory, strongest first."""

    CGROUP = "cgroup"
    MPS = "mps"
    NONE = "none"


class Burst(StrEnum):
    """The modes in which memory above a request can be taken back."""

    ALL = "all"
    SM_SHARING = "sm-sharing"
    NONE = "none"

    def covers(self, mode: Mode) -> bool:
        return self is Burst.ALL or (self is Burst.SM_SHARING and mode is Mode.SM_SHARING)


CLASS_OF_MODE = {
    Mode.TIME_SLICING: "fraction-time-slicing",
    Mode.SM_SHARING: "fraction-sm-sharing",
    Mode.WHOLE: "whole-device",
}

# Boolean attributes: whether the GPU can enforce a mode and its policy allows it.
OFFER_ATTRIBUTE = {
    Mode.TIME_SLICING: "offersTimeSlicing",
    Mode.SM_SHARING: "offersSmSharing",
    Mode.WHOLE: "offersWhole",
}


def shorten(name: str, longest: int) -> str:
    """`name` itself if it fits, or else its start and a hash of the whole."""
    if len(name) <= longest:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:10]
    return f"{name[: longest - len(digest) - 1].rstrip('.-')}-{digest}"


def object_name(node: str, suffix: str, separator: str = "-") -> str:
    """A valid name for something that belongs to `node`, however long the node's own name is."""
    return f"{shorten(node, _LONGEST_NAME - len(suffix) - 1)}{separator}{suffix}"


def pool_name(node: str, gpu: str) -> str:
    """Each GPU is a pool of its own, so a pool's name identifies the GPU behind any device in it."""
    return object_name(node, gpu, "/")


def gpu_of_pool(pool: str) -> str:
    return pool.rpartition("/")[2]
