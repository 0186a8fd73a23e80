"""The answers that `explain` gives. Scripts match on the reasons, so they never change."""

from dataclasses import dataclass
from enum import StrEnum

from dra_driver.wording import in_one_unit


class Reason(StrEnum):
    # Before the scheduler looks for GPUs.
    NOT_TRANSLATED = "NotTranslated"
    """The pod has a fraction annotation, or a misspelling of one, but no claim."""
    TEMPLATE_MISSING = "TemplateMissing"
    """It names a ResourceClaimTemplate that does not exist."""
    CLAIM_MISSING = "ClaimMissing"
    """It names a ResourceClaim that does not exist."""
    CLAIM_NOT_CREATED = "ClaimNotCreated"
    """Something other than a budget, such as a ResourceQuota, refuses its claim."""
    OVER_BUDGET = "OverBudget"
    """Its namespace's budget has no room for its claim."""
    CLASS_MISSING = "ClassMissing"
    """Its claim names a DeviceClass that does not exist."""
    SCHEDULING_GATED = "SchedulingGated"
    """It has a scheduling gate."""
    SCHEDULER_BYPASSED = "SchedulerBypassed"
    """It sets `nodeName`, so no scheduler allocates its claim."""
    # It would not fit an empty cluster.
    NO_GPUS = "NoGpus"
    """No GPU is published."""
    NO_NODE_MATCHES = "NoNodeMatches"
    """Its node selector or affinity rules out every GPU node."""
    NO_GPU_MATCHES = "NoGpuMatches"
    """Its device selectors rule out every GPU."""
    SELECTOR_FAILS = "SelectorFails"
    """A selector reads an attribute that a GPU lacks."""
    CANNOT_ENFORCE = "CannotEnforce"
    """NVIDIA's driver on those nodes cannot limit a container's memory."""
    MODE_NOT_OFFERED = "ModeNotOffered"
    """No GPU offers its mode, because of the node policy or because MPS is missing."""
    TOO_LARGE = "TooLarge"
    """No GPU has that much memory."""
    TOO_FEW_GPUS = "TooFewGpus"
    """No node has that many GPUs."""
    GATE_OFF = "GateOff"
    """`DRAConsumableCapacity` is off, so GPUs are split into slots, and slots cannot serve its claim."""
    # It does not fit now.
    TAINT_NOT_TOLERATED = "TaintNotTolerated"
    """The only room is on a node or device with a taint that it does not tolerate."""
    GPU_UNHEALTHY = "GpuUnhealthy"
    """The only room is on an unhealthy GPU, or the GPU that it runs on is unhealthy."""
    GPU_CLOSED = "GpuClosed"
    """The only room is on a GPU that is cordoned, is being excluded or is being reserved."""
    GPU_WITHDRAWN = "GpuWithdrawn"
    """There may be room on a GPU that is withheld."""
    OTHER_MODE = "OtherMode"
    """The only room is on GPUs that run another mode."""
    SHARES_LIMIT = "SharesLimit"
    """The only room is on GPUs that have as many shares as they may."""
    NO_FREE_SLOT = "NoFreeSlot"
    """Other pods hold the slots."""
    MEMORY_SPLIT = "MemorySplit"
    """Enough memory is free, but not on any one GPU."""
    TIER_RESERVED = "TierReserved"
    """The only room is in a tier that is reserved for other namespaces."""
    KEPT_TO_TIER = "KeptToTier"
    """The only room is outside its own reserved tier, which does not overflow."""
    ROLLOUT_DEADLOCK = "RolloutDeadlock"
    """Its Deployment's old pods hold the memory or the budget, and end only once it is ready."""
    NO_ROOM = "NoRoom"
    """Other pods hold the memory."""
    ROOM_HELD = "RoomHeld"
    """Room is held for it, and it will get that room."""
    HELD_FOR_ANOTHER = "HeldForAnother"
    """The only GPUs that it fits are held for another pod."""
    GPUS_AVAILABLE = "GpusAvailable"
    """The GPUs are not the cause. The scheduler's own message follows."""
    UNDECIDED = "Undecided"
    """gpufrac cannot tell, and says why."""
    # On the node.
    PREPARE_FAILED = "PrepareFailed"
    """The plugin could not prepare its claim."""
    CONTAINER_REFUSED = "ContainerRefused"
    """The plugin kept a container from starting."""
    CANNOT_START = "CannotStart"
    """The kubelet cannot make its sandbox, mount a volume, pull an image or create a container."""
    OUT_OF_GPU_MEMORY = "OutOfGpuMemory"
    """A container failed, and its log says that GPU memory ran out or its peak was within 10% of its limit.
    """
    CONTAINER_FAILED = "ContainerFailed"
    """A container with a share failed for another cause, or the kubelet ended the pod."""
    BURST_CAPPED = "BurstCapped"
    """It runs, but its GPU cannot burst, so it is limited to its request."""
    MEMORY_RECLAIMED = "MemoryReclaimed"
    """It was above its request, and a neighbour took the memory back. This lasts as long as the event."""
    MPS_LOST = "MpsLost"
    """MPS failed under it. This lasts as long as the event."""
    LIMIT_LOST = "LimitLost"
    """It lost its limit, and was stopped. This lasts as long as the event."""


@dataclass(frozen=True)
class Finding:
    reason: Reason
    message: str
    fix: str

    def __post_init__(self) -> None:
        for name, text in zip(("message", "fix"), in_one_unit(self.message, self.fix), strict=True):
            object.__setattr__(self, name, text)
