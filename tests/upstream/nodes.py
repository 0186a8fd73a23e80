"""GPU nodes, described by the plugin's own code."""

from dataclasses import dataclass, field, replace

from dra_driver.kube import SLICES
from dra_driver.names import Burst
from dra_driver.policy import GpuFacts
from dra_driver.sharing import FALLBACK_SLOTS
from dra_driver.sizes import MIB
from kubelet_plugin.devices.offers import Shape, make_offer
from kubelet_plugin.publish.slices import describe_devices, slice_name, slice_spec
from tests.plugin import builders

# With the default headroom they offer 80000Mi and 44400Mi.
H100 = "NVIDIA H100 80GB HBM3", 81079 * MIB
L40S = "NVIDIA L40S", 45460 * MIB


@dataclass
class Node:
    name: str
    models: list
    labels: dict = field(default_factory=dict)
    # By GPU name, like `modes`.
    faults: dict = field(default_factory=dict)
    # These GPUs have a slice with no devices.
    withdrawn: tuple = ()
    modes: dict = field(default_factory=dict)

    def manifest(self):
        return {"metadata": {"name": self.name, "labels": self.labels}}

    def machine(self):
        machine, gpus = builders.machine(len(self.models)), {}
        for (name, gpu), (product, memory) in zip(machine.gpus.items(), self.models, strict=True):
            description = replace(gpu.description, product=product, uuid=f"GPU-{self.name}-{name}")
            gpus[name] = replace(gpu, description=description, usable_memory=memory)
        return replace(machine, gpus=gpus)

    def offers(self, policy, consumable_capacity):
        """By GPU name. None for a GPU that the policy excludes."""
        machine, offers = self.machine(), {}
        gpus = machine.gpus.values()
        facts = [GpuFacts(gpu.description.index, gpu.uuid, gpu.description.product) for gpu in gpus]
        by_uuid = policy.resolve(facts, self.labels)
        for gpu in gpus:
            sharing = replace(by_uuid[gpu.uuid], burst=by_uuid[gpu.uuid].burst or Burst.SM_SHARING)
            shape = Shape(sharing, None if consumable_capacity or sharing.replicas else FALLBACK_SLOTS)
            offers[gpu.name] = make_offer(machine, gpu, shape, allow_unenforced=False)
        return offers

    def slices(self, offers):
        machine = self.machine()
        for gpu, offer in offers.items():
            devices = []
            if offer and gpu not in self.withdrawn:
                devices = describe_devices(machine, offer, self.modes.get(gpu), self.faults.get(gpu))
            yield {
                "apiVersion": SLICES.api_version,
                "kind": "ResourceSlice",
                "metadata": {"name": slice_name(self.name, gpu)},
                "spec": slice_spec(self.name, gpu, devices),
            }
