"""On misc a limit outlives its cgroup, and the kernel gives that cgroup's address to the next one."""

import os

import pynvml
import pytest

from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.host.cgroups import Hierarchy
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.nvml import Nvml
from tests.plugin.builders import share
from tests.plugin.live import LiveNode
from tests.simulator.rig import CGROUP_MOUNT, Rig, needs_root, wait_until

pytestmark = needs_root

WHOLE = "total=81079"


@pytest.fixture
def node():
    with Rig("h100=1") as rig, LiveNode(rig) as node:
        yield node


def leave_a_limit_behind(rig):
    rig.limited_cgroup(1024, 2048).rmdir()


def seen(node, cgroup):
    return node.rig.gpu_alloc(cgroup=cgroup).stdout


@pytest.mark.parametrize("result", [{}, {"adminAccess": True}], ids=["whole", "admin access"])
def test_a_container_that_should_have_no_limit_inherits_none(node, result):
    node.start_plugin()
    claim = node.prepare(node.allocate(share(None, node.names[0], **result), mode="whole"))
    leave_a_limit_behind(node.rig)
    assert WHOLE in seen(node, node.start_container(claim).cgroup)


def test_admin_access_does_not_lift_the_limit_of_the_same_containers_fraction(node):
    node.start_plugin()
    results = share("4Gi", node.names[0]), share(None, node.names[0], "monitor", adminAccess=True)
    assert "total=4096" in seen(node, node.start_container(node.prepare(node.allocate(*results))).cgroup)


def test_the_plugin_publishes_the_whole_gpu_from_under_an_inherited_limit(node):
    leave_a_limit_behind(node.rig)
    parent = node.rig.cgroup()
    assert "total=2048" in seen(node, parent)
    node.start_plugin(cgroup=node.rig.cgroup(parent))
    assert node.offered()[0]["capacity"]["memory"]["value"] == "80000Mi"


def test_only_an_old_probes_cgroup_is_removed_and_its_limit_goes_first(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    with Rig("h100=1") as rig:
        # A top of its own, out of reach of other tests' plugins.
        top, root = rig.cgroup(), DriverRoot.find(rig.root)
        hardware = Hardware(root, Nvml(root.library), Hierarchy(top, "misc", trusted=True))
        old, young, foreign = cgroups = [
            top / each for each in ("gpufrac-probe-1", "gpufrac-probe-2", "else")
        ]
        try:
            for cgroup in cgroups:
                cgroup.mkdir()
            rig.output("nvidia-smi", "memory-limits", "--set", "-i", 0, "-n", old, "--hard-limit", 256)
            for cgroup in (old, foreign):
                os.utime(cgroup, (0, 0))
            hardware.remove_stale_scratch_cgroups()
            assert (old.exists(), young.exists(), foreign.exists()) == (False, True, True)
            assert rig.control.state()["limits"] == []
        finally:
            for cgroup in filter(os.path.exists, cgroups):
                cgroup.rmdir()


def test_the_plugin_removes_the_cgroup_of_a_probe_that_was_killed(node):
    (stale := CGROUP_MOUNT / f"gpufrac-probe-{os.getpid()}-stale").mkdir()
    os.utime(stale, (0, 0))
    node.start_plugin()
    node.wait(lambda: not stale.exists())


def test_the_mps_server_inherits_no_limit(node):
    leave_a_limit_behind(node.rig)
    cgroup = node.rig.cgroup()
    assert "total=2048" in seen(node, cgroup)
    node.start_mps(cgroup)
    assert WHOLE in seen(node, cgroup)


@pytest.mark.parametrize("restarted", [False, True], ids=["same plugin", "after a restart"])
def test_a_limit_is_cleared_as_its_container_exits_so_that_a_stranger_inherits_none(node, restarted):
    node.start_plugin()
    container = node.run_container(0, "4Gi")
    if restarted:
        user = node.rig.hold("1Gi", cgroup=container.cgroup)
        node.stop_plugin()
        node.start_plugin()
        node.wait(lambda: node.samples("gpufrac_container_memory_used_bytes"))
        user.kill()
    container.stop()
    wait_until(lambda: not node.rig.control.state()["limits"])
    container.cgroup.rmdir()
    assert WHOLE in seen(node, node.rig.cgroup())


@pytest.mark.parametrize("inherited", [False, True], ids=["none", "its parent's"])
def test_a_container_is_stopped_if_a_new_limit_would_not_count_what_it_holds(node, inherited):
    node.start_plugin()
    parent = node.rig.cgroup()
    container = node.start_container(node.prepare(node.allocate(share("4Gi", node.names[0]))), parent)
    node.stop_plugin()
    node.rig.halt()
    node.rig.boot()
    if inherited:
        limits = ["--soft-limit", 0, "--hard-limit", 9000]
        node.rig.output("nvidia-smi", "memory-limits", "--set", "-i", 0, "-n", parent, *limits)
    node.rig.hold("6Gi", cgroup=container.cgroup)
    node.start_plugin()
    node.wait(lambda: container.process.poll() is not None)
    assert "would not count the memory that it holds" in node.log()


def test_a_crash_loop_leaves_no_limits_and_a_whole_gpu_adds_no_entries(node):
    node.start_plugin()
    claim = node.prepare(node.allocate(share("4Gi", node.names[0])))
    # The cgroups stay, so that no address is used twice.
    for _ in range(5):
        node.start_container(claim).stop()
    wait_until(lambda: not node.rig.control.state()["limits"])
    node.unprepare(claim)
    entries = node.rig.control.state()["limit_entries"]
    claim = node.prepare(node.allocate(share(None, node.names[0]), mode="whole"))
    for _ in range(5):
        node.start_container(claim).stop()
    assert node.rig.control.state()["limit_entries"] == entries
