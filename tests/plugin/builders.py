"""Machines, offers and allocated claims as plain data."""

from dra_driver.names import DRIVER, Burst
from dra_driver.sharing import Sharing
from dra_driver.sizes import MIB
from kubelet_plugin.devices.discovery import Gpu, Machine
from kubelet_plugin.devices.offers import Shape, make_offer
from kubelet_plugin.host.nvml import Description
from tests.cluster.kubelet import config


def machine(gpus=2, *, limits=True, mps=3, backend="misc"):
    found = {}
    for index in range(gpus):
        description = Description(
            index, f"GPU-{index}", index, "H100", "Hopper", (9, 0), "0000:1b:00.0", False
        )
        found[f"gpu-{index}"] = Gpu(
            f"gpu-{index}", description, 81079 * MIB, "pci0000:16", None if limits else "r580"
        )
    return Machine("615.71.09", (13, 4), backend, mps, found, {})


def offers(of, *, fallback=None, allow_unenforced=False, **sharing):
    shape = Shape(Sharing(**{"burst": Burst.SM_SHARING, **sharing}), fallback)
    return {
        name: make_offer(of, gpu, shape, allow_unenforced=allow_unenforced) for name, gpu in of.gpus.items()
    }


def share(memory, gpu="gpu-0", request="gpu", **fields):
    consumed = {"consumedCapacity": {"memory": memory}} if memory else {}
    return {"request": request, "driver": DRIVER, "pool": f"node/{gpu}", "device": gpu, **consumed, **fields}


def claim_json(*results, uid="uid", mode="time-slicing", configs=(), **fields):
    entries = [config(computeMode=mode), config("FromClaim", **fields), *configs]
    return {
        "metadata": {"namespace": "team", "name": uid, "uid": uid},
        "status": {"allocation": {"devices": {"results": list(results), "config": entries}}},
    }
