from dataclasses import replace

from dra_driver.sizes import GIB
from kubelet_plugin.devices.discovery import Partition
from kubelet_plugin.host.nvml import MigInstance
from kubelet_plugin.publish.attributes import ATTRIBUTES
from kubelet_plugin.publish.slices import describe_devices
from tests.plugin.builders import machine, offers


def test_the_reference_has_exactly_the_published_attributes_and_their_types():
    node = machine()
    shared = offers(node)["gpu-0"]
    slots = offers(node, replicas=2, resource_name="example.com/half", reserved=True)["gpu-0"]
    partition = Partition(MigInstance("MIG-0", "1g.10gb", 9, 0, 10 * GIB), (), 80 * GIB, False)
    instance = replace(shared, gpu=replace(shared.gpu, mig=partition))
    published = {
        name: next(iter(value))
        for offer in (shared, slots, instance)
        for name, value in describe_devices(node, offer, None, None, 0)[0]["attributes"].items()
    }
    assert published == {name: kind for name, (kind, _) in ATTRIBUTES.items()}
