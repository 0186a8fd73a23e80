"""A real plugin with --mig, on a simulated GPU whose layout changes under it."""

import pytest

from dra_driver.devices import read_slice, read_withheld
from dra_driver.kube import CLAIMS, SLICES
from dra_driver.sizes import MIB
from tests.plugin.builders import share
from tests.plugin.live import LiveNode, RefusedError
from tests.simulator.rig import Rig, needs_root

pytestmark = needs_root


@pytest.fixture
def node():
    with Rig("h100-mig,h100") as rig, LiveNode(rig) as node:
        node.plugin = node.launch_plugin("--mig", "--health-recovery-seconds=1")
        node.wait(lambda: len(profiles(node)) == 4 and 1 in node.offered())
        yield node


def instances(node):
    """By name."""
    return {gpu.name: gpu for gpu in map(read_slice, node.api.items(SLICES.path())) if gpu and gpu.mig}


def profiles(node):
    return sorted(gpu.profile for gpu in instances(node).values() if not gpu.fault)


def notes(node):
    found = ((each, read_withheld(each)) for each in node.api.items(SLICES.path()))
    return {each["spec"]["pool"]["name"].partition("/")[2]: why.message for each, why in found if why}


def claim_of(node, profile):
    [name] = [name for name, gpu in instances(node).items() if gpu.profile == profile]
    return name, node.prepare(node.allocate(share(None, name), mode="whole"))


def test_each_instance_is_a_pool_that_only_the_mig_class_selects(node):
    found = {gpu.profile: gpu for gpu in instances(node).values()}
    assert {profile: gpu.memory // MIB for profile, gpu in found.items()} == {
        "3g.40gb": 40448,
        "2g.20gb": 20096,
        "1g.10gb": 9984,
    }
    large = found["3g.40gb"]
    assert large.name == f"mig-{node.names[0][4:]}-gi2-3g-40gb"
    assert (large.offers, large.mig.parent_uuid, large.uuid[:4]) == (set(), node.rig.uuids[0], "MIG-")
    assert notes(node) == {}


def test_a_claim_gets_its_gpus_file_and_both_capabilities_even_if_the_host_lacks_them(node):
    node.rig.control.cap_nodes(False)
    _, claim = claim_of(node, "3g.40gb")
    [device] = node.claim_spec(claim)["devices"]
    nodes = {each["path"]: each.get("minor") for each in device["containerEdits"]["deviceNodes"]}
    assert {path: minor for path, minor in nodes.items() if "cap" in path} == {
        "/dev/nvidia-caps/nvidia-cap156": 156,
        "/dev/nvidia-caps/nvidia-cap157": 157,
    }
    assert "/dev/nvidia1" in nodes


def test_a_claim_whose_instance_is_destroyed_is_told_and_keeps_its_successor_off_offer(node):
    name, claim = claim_of(node, "2g.20gb")
    node.rig.control.set_mig_layout(0, ["3g.40gb", "1g.20gb"])
    with pytest.raises(RefusedError, match="delete the pod to have it placed again"):
        node.start_container(claim)

    successor = name.replace("2g-20gb", "1g-20gb")
    node.wait(lambda: notes(node).keys() == {name, successor})
    assert f"still has the device files of {name}" in notes(node)[successor]
    node.wait(lambda: any("MIG layout has changed" in each for each in node.events("GpuUnhealthy")))
    node.wait(lambda: profiles(node) == ["3g.40gb"])

    node.api.put(CLAIMS.path("team", claim.name), None)
    node.unprepare(claim)
    node.wait(lambda: profiles(node) == ["1g.20gb", "3g.40gb"] and not notes(node))


def test_a_claim_outlives_its_instance_being_made_again_with_another_uuid(node):
    name, claim = claim_of(node, "3g.40gb")
    before = instances(node)[name].uuid
    node.rig.control.set_mig_layout(0, ["3g.40gb"], new_uuids=True)
    node.wait(lambda: profiles(node) == ["3g.40gb"] and instances(node)[name].uuid != before)
    node.start_container(claim).stop()


def test_mig_is_followed_on_and_off_and_instances_that_share_memory_are_withheld(node):
    node.rig.control.set_mig_layout(0, [])
    node.wait(lambda: notes(node) == {node.names[0]: "MIG is enabled, and it has no instance"})
    node.rig.control.set_mig_mode(0, False, resetless=True)
    node.rig.control.set_mig_mode(1, True, resetless=True)
    node.rig.control.set_mig_layout(1, ["1c.3g.40gb", "1c.3g.40gb", "2g.20gb"])
    node.wait(
        lambda: node.offered().keys() == {0} and profiles(node) == ["2g.20gb"] and len(notes(node)) == 2
    )
    assert all("shares its memory" in each for each in notes(node).values())
    assert "total=4096" in node.rig.gpu_alloc(cgroup=node.run_container(0, "4Gi").cgroup).stdout


def test_a_fault_that_names_one_instance_leaves_the_others_on_offer(node):
    name, gpu = next(iter(instances(node).items()))
    node.stop_plugin()
    node.plugin = node.launch_plugin("--mig", "--application-xids=13")
    node.wait(lambda: node.log().count("found 5 GPUs") == 2)
    node.wait(lambda: node.rig.control.state()["blocked_calls"].count("nvmlEventSetWait_v2") == 5)
    node.rig.control.inject_xid(gpu.uuid, 31)
    node.wait(lambda: instances(node)[name].fault == "xid-31")
    assert len(profiles(node)) == 3

    node.rig.control.lose(0)
    node.wait(lambda: profiles(node) == [])
