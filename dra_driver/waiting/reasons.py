"""The answers that `explain` gives. Scripts match on the reasons, so they never change."""

from dataclasses import dataclass
from enum import StrEnum

from dra_driver.wording import in_one_unit


class Reason(StrEnum):
    # Before the scheduler looks for GPUs.
    NOT_TRANSLATED = "NotTranslated"
    TEMPLATE_MISSING = "TemplateMissing"
    CLAIM_MISSING = "ClaimMissing"
    CLAIM_NOT_CREATED = "ClaimNotCreated"
    OVER_BUDGET = "OverBudget"
    CLASS_MISSING = "ClassMissing"
    SCHEDULING_GATED = "SchedulingGated"
    SCHEDULER_BYPASSED = "SchedulerBypassed"
    # It would not fit an empty cluster.
    NO_GPUS = "NoGpus"
    NO_NODE_MATCHES = "NoNodeMatches"
    NO_GPU_MATCHES = "NoGpuMatches"
    SELECTOR_FAILS = "SelectorFails"
    CANNOT_ENFORCE = "CannotEnforce"
    MODE_NOT_OFFERED = "ModeNotOffered"
    TOO_LARGE = "TooLarge"
    TOO_FEW_GPUS = "TooFewGpus"
    GATE_OFF = "GateOff"
    # It does not fit now.
    TAINT_NOT_TOLERATED = "TaintNotTolerated"
    GPU_UNHEALTHY = "GpuUnhealthy"
    GPU_CLOSED = "GpuClosed"
    GPU_WITHDRAWN = "GpuWithdrawn"
    OTHER_MODE = "OtherMode"
    SHARES_LIMIT = "SharesLimit"
    NO_FREE_SLOT = "NoFreeSlot"
    MEMORY_SPLIT = "MemorySplit"
    TIER_RESERVED = "TierReserved"
    KEPT_TO_TIER = "KeptToTier"
    ROLLOUT_DEADLOCK = "RolloutDeadlock"
    NO_ROOM = "NoRoom"
    ROOM_HELD = "RoomHeld"
    HELD_FOR_ANOTHER = "HeldForAnother"
    GPUS_AVAILABLE = "GpusAvailable"
    UNDECIDED = "Undecided"
    # On the node.
    PREPARE_FAILED = "PrepareFailed"
    CONTAINER_REFUSED = "ContainerRefused"
    CANNOT_START = "CannotStart"
    OUT_OF_GPU_MEMORY = "OutOfGpuMemory"
    CONTAINER_FAILED = "ContainerFailed"
    BURST_CAPPED = "BurstCapped"
    MEMORY_RECLAIMED = "MemoryReclaimed"
    MPS_LOST = "MpsLost"
    LIMIT_LOST = "LimitLost"


@dataclass(frozen=True)
class Finding:
    reason: Reason
    message: str
    fix: str

    def __post_init__(self) -> None:
        for name, text in zip(("message", "fix"), in_one_unit(self.message, self.fix), strict=True):
            object.__setattr__(self, name, text)
