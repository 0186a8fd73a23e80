"""A published ResourceSlice, read back as the GPU that it describes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from dra_driver.names import (
    DRIVER,
    IDLE,
    MEMORY,
    OFFER_ATTRIBUTE,
    SHARES,
    Burst,
    Enforcement,
    Mode,
    gpu_of_pool,
)
from dra_driver.sharing import DEFAULT_TIER
from dra_driver.sizes import parse_quantity

UNHEALTHY_TAINT = f"{DRIVER}/unhealthy"
WITHHELD_REASON = f"{DRIVER}/withheld-reason"
WITHHELD_MESSAGE = f"{DRIVER}/withheld-message"

_LONGEST_MESSAGE = 1024


class WithheldReason(StrEnum):
    """Why a GPU is not on offer."""

    # By the administrator's choice, by the hardware's nature, or only for a moment.
    EXCLUDED = "excluded"
    MIG = "mig"
    UNIFIED_MEMORY = "unified-memory"
    RECONFIGURING = "reconfiguring"
    # Until somebody repairs the node.
    DRIVER = "driver"
    UNREADABLE = "unreadable"
    UNHEALTHY = "unhealthy"
    DEVICE_FILES = "device-files"
    FABRIC = "fabric"
    TOOLKIT = "toolkit"
    HOOK = "hook"
    LIMITS = "limits"
    SETTINGS = "settings"
    NO_MODE = "no-mode"
    # The one reason that leaves the slice its devices, for the modes that do without MPS.
    MPS = "mps"
    FEATURE_GATE = "feature-gate"


NOT_FAULTS = (
    WithheldReason.EXCLUDED,
    WithheldReason.MIG,
    WithheldReason.UNIFIED_MEMORY,
    WithheldReason.RECONFIGURING,
)


@dataclass(frozen=True, slots=True)
class Withheld:
    """The note on a GPU that is not on offer."""

    # A WithheldReason, of this release or a later one.
    reason: str
    message: str

    @property
    def is_fault(self) -> bool:
        return self.reason not in NOT_FAULTS

    def sentence(self, gpus: str) -> str:
        what = "the modes that need MPS on " if self.reason == WithheldReason.MPS else ""
        return f"Not offering {what}{gpus}: {self.message.rstrip('.')}."

    @property
    def annotations(self) -> dict[str, str]:
        return {WITHHELD_REASON: self.reason, WITHHELD_MESSAGE: self.message[:_LONGEST_MESSAGE]}


def read_withheld(resource_slice: Mapping[str, Any]) -> Withheld | None:
    """None if the plugin gives no reason. After a rollback, its note stays on a slice that belies it."""
    annotations = resource_slice.get("metadata", {}).get("annotations", {})
    if (reason := annotations.get(WITHHELD_REASON)) is None:
        return None
    if (gpu := read_slice(resource_slice)) and (
        reason != WithheldReason.MPS or Mode.SM_SHARING in gpu.offers
    ):
        return None
    return Withheld(reason, annotations.get(WITHHELD_MESSAGE, ""))


@dataclass(frozen=True, slots=True)
class PublishedGpu:
    node: str
    pool: str
    uuid: str
    index: int
    product: str
    tier: str
    # None while the GPU is idle.
    mode: Mode | None
    offers: frozenset[Mode]
    enforcement: Enforcement
    burst: Burst
    # Of all its devices together.
    memory: int
    max_shares: int
    # How many plain devices it is split into; None if it is one device with consumable capacity.
    slots: int | None
    # Whether the slots only stand in for consumable capacity, which the cluster lacks.
    fallback: bool
    resource_name: str | None
    # The value of its UNHEALTHY_TAINT, such as "xid-79".
    fault: str | None
    # Whether it is kept for the namespaces that its tier is reserved for.
    reserved: bool = False

    @property
    def name(self) -> str:
        return gpu_of_pool(self.pool)

    @property
    def slot_memory(self) -> int:
        return self.memory // (self.slots or 1)


@dataclass(frozen=True, slots=True)
class GpuKind:
    """What like GPUs have in common; see PublishedGpu. A cluster has a handful, however large it is."""

    memory: int
    product: str = "GPU"
    tier: str = DEFAULT_TIER
    offers: frozenset[Mode] = frozenset(Mode)
    slots: int | None = None
    fallback: bool = False
    resource_name: str | None = None
    reserved: bool = False

    @classmethod
    def of(cls, gpu: PublishedGpu) -> "GpuKind":
        return cls(**{field.name: getattr(gpu, field.name) for field in fields(cls)})

    @property
    def slot_memory(self) -> int:
        return self.memory // (self.slots or 1)


def read_slice(resource_slice: Mapping[str, Any]) -> PublishedGpu | None:
    """None for a slice with no devices, which `read_withheld` explains."""
    spec = resource_slice["spec"]
    if not (devices := spec.get("devices")):
        return None
    device = devices[0]
    attributes = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
    shareable = bool(device.get("allowMultipleAllocations"))
    faults = (taint.get("value", "") for taint in device.get("taints", []) if taint["key"] == UNHEALTHY_TAINT)
    return PublishedGpu(
        node=spec["nodeName"],
        pool=spec["pool"]["name"],
        uuid=attributes["uuid"],
        index=attributes["index"],
        product=attributes["productName"],
        tier=attributes["tier"],
        mode=None if attributes["computeMode"] == IDLE else Mode(attributes["computeMode"]),
        offers=frozenset(mode for mode, name in OFFER_ATTRIBUTE.items() if attributes.get(name)),
        enforcement=Enforcement(attributes["memoryEnforcement"]),
        burst=Burst(attributes["burst"]),
        memory=parse_quantity(device["capacity"][MEMORY]["value"]) * len(devices),
        max_shares=parse_quantity(device["capacity"][SHARES]["value"]) if shareable else len(devices),
        slots=None if shareable else len(devices),
        fallback=bool(attributes.get("fallback")),
        resource_name=attributes.get("resourceName"),
        fault=next(faults, None),
        reserved="reserved" in attributes,
    )
