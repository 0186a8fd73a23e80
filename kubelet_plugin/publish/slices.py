"""The ResourceSlice that describes one GPU."""

import re

from dra_driver.devices import UNHEALTHY_TAINT
from dra_driver.kube import Json
from dra_driver.names import (
    DRIVER,
    IDLE,
    MEMORY,
    OFFER_ATTRIBUTE,
    RESIZABLE_ATTRIBUTE,
    SHARES,
    SLOT_NUMBER,
    SPARE_ATTRIBUTE,
    Enforcement,
    Mode,
    object_name,
    pool_name,
)
from dra_driver.sizes import MIB, format_size
from kubelet_plugin.devices.discovery import Machine
from kubelet_plugin.devices.offers import Offer

_LONGEST_STRING = 64


def slice_name(node: str, gpu: str, devices: int = 1) -> str:
    """A name never gains devices. With device taints on, a slice that does can crash the scheduler and the
    controller manager (1.34 to 1.37: `syncSlice` in their resourceslice tracker indexes the older list).
    """
    suffix = {0: "-withheld", 1: ""}.get(devices, f"-{devices}-slots")
    return object_name(node, f"fractions-{gpu}{suffix}")


def slice_spec(node: str, gpu: str, devices: list[Json]) -> Json:
    """One slice and pool a GPU: the 1.34 scheduler strands shareable devices that share a slice."""
    spec: Json = {
        "driver": DRIVER,
        "nodeName": node,
        "pool": {"name": pool_name(node, gpu), "generation": 1, "resourceSliceCount": 1},
    }
    return spec | {"devices": devices} if devices else spec


def describe_devices(
    machine: Machine, offer: Offer, mode: Mode | None, fault: str | None, taken: int | None = None
) -> list[Json]:
    """`taken` is what is booked or borrowed of a GPU that has a borrower.

    Quantities are in the API server's own spelling, so that a stored slice compares equal.
    """
    memory = format_size(offer.device_memory)
    device: Json = {"attributes": _attributes(machine, offer, mode), "capacity": {MEMORY: {"value": memory}}}
    if offer.slots is None:
        device["allowMultipleAllocations"] = True
        device["capacity"] = {
            MEMORY: {
                "value": memory,
                "requestPolicy": {"default": memory, "validRange": {"min": "1Mi", "step": "1Mi"}},
            },
            SHARES: {"value": str(offer.max_shares), "requestPolicy": {"default": "1", "validValues": ["1"]}},
        }
    if taken is not None:
        device["attributes"][SPARE_ATTRIBUTE] = {"int": max(0, offer.capacity - taken) // MIB}
    if fault:
        device["taints"] = [{"key": UNHEALTHY_TAINT, "value": fault, "effect": "NoSchedule"}]
    devices = [{"name": name, **device} for name in offer.device_names]
    for number, slot in enumerate(devices if offer.shape.sharing.resource_name else (), start=1):
        slot["attributes"] = device["attributes"] | {SLOT_NUMBER: {"int": number}}
    return devices


def _attributes(machine: Machine, offer: Offer, mode: Mode | None) -> Json:
    description, sharing = offer.gpu.description, offer.shape.sharing
    strings = {
        "uuid": offer.gpu.uuid,
        "computeMode": mode or IDLE,
        "memoryEnforcement": offer.enforcement,
        "burst": offer.burst,
        "productName": description.product,
        "architecture": description.architecture,
        "tier": sharing.tier,
        "resourceName": sharing.resource_name,
        "resource.kubernetes.io/pciBusID": description.pci_bus_id,
        "resource.kubernetes.io/pcieRoot": offer.gpu.pcie_root,
    }
    versions = {
        "cudaComputeCapability": description.compute_capability,
        "cudaDriverVersion": machine.cuda_version,
        "driverVersion": tuple(map(int, re.findall(r"\d+", machine.driver_version))),
    }
    # No class but mig-device may select an instance, those of earlier releases included.
    modes = () if offer.gpu.mig else offer.modes
    attributes: Json = {
        "index": {"int": description.index},
        **{name: {"string": str(text)[:_LONGEST_STRING]} for name, text in strings.items() if text},
        **{name: {"version": "{}.{}.{}".format(*parts, 0, 0)} for name, parts in versions.items() if parts},
        **{name: {"bool": offered in modes} for offered, name in OFFER_ATTRIBUTE.items()},
    }
    if sharing.reserved:
        attributes["reserved"] = {"bool": True}
    if mig := offer.gpu.mig:
        attributes |= {
            "profile": {"string": mig.instance.profile},
            "parentUUID": {"string": description.uuid},
            "parentMemoryMiB": {"int": mig.parent_memory // MIB},
        }
    elif offer.slots:
        attributes |= {"slots": {"int": offer.slots}, "fallback": {"bool": sharing.replicas is None}}
    elif offer.enforcement is Enforcement.CGROUP:
        attributes[RESIZABLE_ATTRIBUTE] = {"bool": True}
    return attributes
