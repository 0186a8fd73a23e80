"""The inventory's summaries follow the slices."""

from controller.cluster.gpus import Inventory
from dra_driver.kube import SLICES
from dra_driver.sizes import MIB
from tests.controller.fake_api import FakeApi, catch_up


def gpu_slice(node, memory, mode="idle"):
    strings = {"uuid": "GPU-1", "productName": "H100", "tier": "default", "computeMode": mode}
    strings |= {"memoryEnforcement": "cgroup", "burst": "all"}
    device = {
        "attributes": {"index": {"int": 0}} | {name: {"string": text} for name, text in strings.items()},
        "allowMultipleAllocations": True,
        "capacity": {"memory": {"value": f"{memory}Mi"}, "shares": {"value": "48"}},
    }
    return {"spec": {"nodeName": node, "pool": {"name": f"{node}/gpu"}, "devices": [device]}}


def test_summaries_change_with_the_gpus_but_not_with_their_modes():
    api = FakeApi()
    inventory = Inventory(api)

    def publish(**slices):
        for name, body in slices.items():
            api.put(SLICES.path(name=name), body)
        catch_up(inventory.watcher)
        return {
            node: {kind.memory // MIB: count for kind, count in kinds.items()}
            for node, kinds in inventory.nodes().items()
        }

    unreadable = {"spec": {"devices": [{"name": "x"}]}}
    nodes = publish(a=gpu_slice("one", 800), b=gpu_slice("one", 800), c=gpu_slice("two", 400), d=unreadable)
    assert nodes == {"one": {800: 2}, "two": {400: 1}}
    revision = inventory.revision
    assert publish(a=gpu_slice("one", 800, "sm-sharing")) == nodes
    assert inventory.revision == revision
    assert publish(b=gpu_slice("one", 700), c=None) == {"one": {800: 1, 700: 1}}
    assert inventory.revision > revision
    assert {kind.memory // MIB for kind in inventory.kinds} == {800, 700}
    assert not inventory.kinds_on("two")

    withheld = gpu_slice("one", 700)
    del withheld["spec"]["devices"]
    assert publish(a=None, b=withheld, c=withheld) == {}
    assert (inventory.kinds, inventory.in_pool("one/gpu")) == (frozenset(), None)
    assert publish(b=gpu_slice("one", 700)) == {"one": {700: 1}}
