"""A published ResourceSlice, read back as the GPU that it describes."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cache
from typing import Any

from dra_driver.mig import Mig
from dra_driver.names import (
    DRIVER,
    IDLE,
    MEMORY,
    OFFER_ATTRIBUTE,
    RESIZABLE_ATTRIBUTE,
    SHARES,
    Burst,
    Enforcement,
    Mode,
    gpu_of_pool,
)
from dra_driver.sharing import DEFAULT_TIER
from dra_driver.sizes import MIB, parse_quantity

UNHEALTHY_TAINT = f"{DRIVER}/unhealthy"
"""Written by the plugin on a ResourceSlice: a `NoSchedule` taint on an unhealthy device. Its value is the
fault.
"""
WITHHELD_REASON = f"{DRIVER}/withheld-reason"
"""Written by the plugin on a ResourceSlice: the reason why its GPU is not on offer."""
WITHHELD_MESSAGE = f"{DRIVER}/withheld-message"
"""Written by the plugin on a ResourceSlice: that reason in words, with the fix."""
CLOSED_DEVICES = f"{DRIVER}/closed-devices"
"""Written by the plugin on a ResourceSlice: the devices that it would list if its GPU were not closed."""
GPU_INDEX = f"{DRIVER}/index"
"""Written by the plugin on a ResourceSlice: the index of the GPU that an empty slice stands for."""
GPU_UUID = f"{DRIVER}/uuid"
"""Written by the plugin on a ResourceSlice: the UUID of the GPU that an empty slice stands for."""
PENDING_CHANGE = f"{DRIVER}/pending-change"
"""Written by the plugin on a ResourceSlice: the settings of the policy that its GPU will take once it is
idle.
"""
POLICY_PROBLEM = f"{DRIVER}/policy-problem"
"""Written by the plugin on a ResourceSlice: what is wrong with the policy file."""
# All the annotations that the plugin keeps on a slice.
NOTES = (
    WITHHELD_REASON,
    WITHHELD_MESSAGE,
    CLOSED_DEVICES,
    GPU_INDEX,
    GPU_UUID,
    PENDING_CHANGE,
    POLICY_PROBLEM,
)

_LONGEST_MESSAGE = 1024


class WithheldReason(StrEnum):
    """Why a GPU is not on offer."""

    # By the administrator's choice, by the hardware's nature, or only for a moment.
    EXCLUDED = "excluded"
    """The node policy leaves it out."""
    MIG = "mig"
    """It has MIG on and the plugin does not serve MIG, it has no instance, or this instance shares its memory
    with another.
    """
    UNIFIED_MEMORY = "unified-memory"
    """It shares the host's memory, which cannot be divided."""
    RECONFIGURING = "reconfiguring"
    """It is taking a new policy, which lasts about 2 s."""
    # The GPU is closed: it keeps its shares, and takes no new one.
    CORDONED = "cordoned"
    """It is cordoned. `gpufrac uncordon` lifts that."""
    LEAVING = "leaving"
    """The policy excludes it, and its last pods are still running."""
    RESERVING = "reserving"
    """The policy puts it in a reserved tier, which it joins when its last pod has ended."""
    # Until somebody repairs the node.
    DRIVER = "driver"
    """NVML does not load, has not started after 10 s, or shows no GPU. The node then has one empty slice, for
    the pool `NODE/none`.
    """
    UNREADABLE = "unreadable"
    """It does not report its UUID, name, minor number, compute capability, MIG mode or memory."""
    UNHEALTHY = "unhealthy"
    """It has a fault, and the cluster has no device taints."""
    DEVICE_FILES = "device-files"
    """`/dev/nvidiactl`, `/dev/nvidia-uvm` or its own device file is missing."""
    FABRIC = "fabric"
    """The fabric manager has not registered it, so CUDA would not start. Only Hopper and later GPUs report
    this.
    """
    TOOLKIT = "toolkit"
    """`nvidia-ctk` is missing or fails, or the host lacks a file that its CDI spec names."""
    HOOK = "hook"
    """gpufrac's hook cannot be installed or run, usually because its directory is mounted `noexec`."""
    LIMITS = "limits"
    """It has refused a container's memory limit, and still does."""
    SETTINGS = "settings"
    """It has refused the compute mode or the time slice that a claim needs, and still does."""
    NO_MODE = "no-mode"
    """It can enforce none of the modes that the policy allows."""
    STILL_OPEN = "still-open"
    """A pod still has the device files of a MIG instance that stood in its place. Delete that pod."""
    MPS = "mps"
    """The MPS daemon has been down for 30 s, or no server starts. The slice keeps its devices for the modes
    that need no MPS.
    """
    FEATURE_GATE = "feature-gate"
    """`DRAConsumableCapacity` was turned off while it had shares."""


CLOSURES = (WithheldReason.CORDONED, WithheldReason.LEAVING, WithheldReason.RESERVING)
NOT_FAULTS = (
    *CLOSURES,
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
    gpu = read_slice(resource_slice)
    if gpu and not gpu.closed and (reason != WithheldReason.MPS or Mode.SM_SHARING in gpu.offers):
        return None
    return Withheld(reason, annotations.get(WITHHELD_MESSAGE, ""))


def write_closed_devices(devices: Sequence[Mapping[str, Any]]) -> str:
    """A GPU's slots differ only in name."""
    return json.dumps({"names": [each["name"] for each in devices], "device": devices[0]})


def devices_of(resource_slice: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those that the slice lists or, if its GPU is closed, would list."""
    annotations = resource_slice.get("metadata", {}).get("annotations", {})
    if listed := resource_slice["spec"].get("devices"):
        return list(listed)
    if annotations.get(WITHHELD_REASON) not in CLOSURES or CLOSED_DEVICES not in annotations:
        return []
    closed = json.loads(annotations[CLOSED_DEVICES])
    return [closed["device"] | {"name": name} for name in closed["names"]]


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
    # One of CLOSURES. Its slice is then empty, which keeps every scheduler and class off it without a gate.
    closed: str | None = None
    resizable: bool = False
    # For a MIG instance, which is one plain device, and so one slot. Its index and product are its GPU's.
    mig: Mig | None = None

    @property
    def profile(self) -> str | None:
        return self.mig.profile if self.mig else None

    @property
    def model(self) -> str:
        return f"{self.product} MIG {self.mig.profile}" if self.mig else self.product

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
    profile: str | None = None

    @classmethod
    def of(cls, gpu: PublishedGpu) -> "GpuKind":
        return cls(**{field.name: getattr(gpu, field.name) for field in fields(cls)})

    @property
    def slot_memory(self) -> int:
        return self.memory // (self.slots or 1)


def read_slice(resource_slice: Mapping[str, Any]) -> PublishedGpu | None:
    """None for a GPU that is withdrawn, which `read_withheld` explains. A closed one is still described."""
    spec = resource_slice["spec"]
    if not (devices := devices_of(resource_slice)):
        return None
    device = devices[0]
    attributes = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
    shareable = bool(device.get("allowMultipleAllocations"))
    faults = (taint.get("value", "") for taint in device.get("taints", []) if taint["key"] == UNHEALTHY_TAINT)
    return PublishedGpu(
        node=sys.intern(spec["nodeName"]),
        pool=sys.intern(spec["pool"]["name"]),
        uuid=attributes["uuid"],
        index=attributes["index"],
        product=sys.intern(attributes["productName"]),
        tier=sys.intern(attributes["tier"]),
        mode=None if attributes["computeMode"] == IDLE else Mode(attributes["computeMode"]),
        offers=_shared_set(*(mode for mode, name in OFFER_ATTRIBUTE.items() if attributes.get(name))),
        enforcement=Enforcement(attributes["memoryEnforcement"]),
        burst=Burst(attributes["burst"]),
        memory=parse_quantity(device["capacity"][MEMORY]["value"]) * len(devices),
        max_shares=parse_quantity(device["capacity"][SHARES]["value"]) if shareable else len(devices),
        slots=None if shareable else len(devices),
        fallback=bool(attributes.get("fallback")),
        resource_name=attributes.get("resourceName"),
        fault=next(faults, None),
        reserved="reserved" in attributes,
        closed=None if spec.get("devices") else resource_slice["metadata"]["annotations"][WITHHELD_REASON],
        resizable=RESIZABLE_ATTRIBUTE in attributes,
        mig=Mig(attributes["profile"], attributes["parentUUID"], attributes["parentMemoryMiB"] * MIB)
        if "profile" in attributes
        else None,
    )


@cache
def _shared_set(*modes: Mode) -> frozenset[Mode]:
    return frozenset(modes)
