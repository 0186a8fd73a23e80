"""A published ResourceSlice, read back as the GPU that it describes."""

from collections.abc import Mapping
from dataclasses import dataclass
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
from dra_driver.sizes import parse_quantity

UNHEALTHY_TAINT = f"{DRIVER}/unhealthy"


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


def read_slice(resource_slice: Mapping[str, Any]) -> PublishedGpu | None:
    """None for a slice with no devices: a sick GPU's, on a cluster without device taints."""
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
