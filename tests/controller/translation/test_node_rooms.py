"""The room that packing goes by."""

from controller.cluster.gpus import Inventory
from controller.translation.live.node_rooms import NodeRooms
from controller.translation.node_choice import Opening
from controller.translation.packing import HOSTNAME
from dra_driver.kube import NODES, SLICES
from dra_driver.names import Mode
from dra_driver.sizes import MIB
from tests.controller.fake_api import FakeApi, allocation, catch_up, claim_path
from tests.controller.test_inventory import gpu_slice


def test_room_comes_and_goes_with_the_claims_and_waits_for_no_ledger():
    api = FakeApi()
    api.put(NODES.path(name="node-a"), {"metadata": {"labels": {HOSTNAME: "a"}}})
    api.put(SLICES.path(name="gpu"), gpu_slice("node-a", 800))
    rooms = NodeRooms(api, inventory := Inventory(api))

    def after(**sizes):
        for name, size in sizes.items():
            status = allocation(("gpu", "sm-sharing"), consumedCapacity={"memory": f"{size}Mi"})
            api.put(claim_path(name), None if size is None else {"status": status if size else {}})
        catch_up(inventory.watcher, *rooms.watchers)
        [room] = rooms.open_to({})
        return room.groups[0].idle, room.groups[0].openings, room.unbooked

    assert after() == (1, (), 1)
    assert after(one=200, other=200) == (0, (Opening(Mode.SM_SHARING, 400 * MIB),), 0.5)
    assert after(third=400) == (0, (), 0)
    assert after(one=0, third=None) == (0, (Opening(Mode.SM_SHARING, 600 * MIB),), 0.75)
    assert after(other=None) == (1, (), 1)
