"""A GPU is on offer only while a claim on it can be prepared, and otherwise everybody is told why."""

import os
import shutil
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from dra_driver.kube import SLICES
from dra_driver.names import DRIVER
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.mps.control import LegacyControl
from kubelet_plugin.mps.layout import CONTAINER_PIPE, Layout
from sandbox.nvidia.root import LIBRARY_DIRECTORY, PROGRAM_DIRECTORY
from tests.plugin.builders import share
from tests.plugin.live import LiveNode, RefusedError, mps_daemon
from tests.simulator.rig import Rig, needs_root

pytestmark = needs_root

# As toolkit 1.18 answers.
WITHOUT_DEVICE_ID = """#!/bin/sh
case "$*" in *--device-id*) echo 'Incorrect Usage: flag provided but not defined: -device-id' >&2; exit 1;;
esac
exec {} "$@"
"""


@pytest.fixture
def node(request):
    with Rig(**getattr(request, "param", {})) as rig, LiveNode(rig) as node:
        yield node


def assert_told(node, gpus, reason, event, words):
    node.wait(lambda: node.reasons() == dict.fromkeys(gpus, reason))
    assert all(words in message for _, message in node.withheld().values())
    node.wait(lambda: any(words in message for message in node.events(event)))
    counts = {each.labels["reason"]: each.value for each in node.samples("gpufrac_withheld_gpus")}
    assert counts == {reason: len(gpus)}
    status, text = node.get("/readyz")
    assert (status, words in text) == ((200, False) if node.offered() else (503, True))
    assert node.get("/healthz")[0] == 200


def assert_all_is_well(node):
    node.wait(lambda: len(node.offered()) == len(node.names) and not node.withheld())
    assert (node.samples("gpufrac_withheld_gpus"), node.get("/readyz")[0]) == ([], 200)
    container = node.run_container(0, "4Gi")
    assert "total=4096" in node.rig.gpu_alloc(cgroup=container.cgroup).stdout


def mounts(node):
    return {mount["containerPath"] for mount in node.driver_spec()["containerEdits"]["mounts"]}


def test_without_a_driver(node):
    node.rig.halt()
    node.start_plugin()
    assert_told(node, ["none"], "driver", "GpuWithheld", "Driver Not Loaded")
    node.rig.boot()
    assert_all_is_well(node)


def test_while_the_drivers_start_hangs(node):
    node.rig.control.hang_start()
    node.start_plugin()
    words = "nvmlInit: the driver has not answered"
    assert_told(node, ["none"], "driver", "GpuWithheld", words)
    assert words in node.log()
    assert node.rig.control.state()["blocked_calls"] == ["nvmlInitWithFlags"]
    node.rig.control.hang_start(False)
    assert_all_is_well(node)


def test_a_driver_that_is_replaced_before_it_ever_worked_gets_a_new_process(node):
    node.rig.halt()
    node.start_plugin()
    link = node.rig.root / LIBRARY_DIRECTORY / "libnvidia-ml.so.1"
    newer = shutil.copy(link, link.with_name("libnvidia-ml.so.620.1"))
    link.unlink()
    link.symlink_to(newer.name)
    node.plugin.join(60)
    assert (node.plugin.exitcode, "the NVIDIA driver was replaced" in node.log()) == (1, True)


@pytest.mark.parametrize("program", ["nvidia-ctk", "nvidia-cdi-hook"])
def test_until_the_toolkit_is_installed(node, program):
    installed = node.rig.root / PROGRAM_DIRECTORY / program
    away = installed.rename(node.rig.directory / "away")
    node.start_plugin(f"--nvidia-ctk={installed.with_name('nvidia-ctk')}")
    assert_told(node, [0, 1], "toolkit", "CdiUnavailable", program)
    away.rename(installed)
    assert_all_is_well(node)
    node.wait(lambda: node.events("GpuOffered"))


def test_a_gpu_comes_back_in_a_slice_of_another_name_once_the_empty_one_has_gone(node):
    device = node.rig.root / "dev/nvidia0"
    away = device.rename(node.rig.directory / "away")
    node.start_plugin()
    away.rename(device)
    assert_all_is_well(node)
    name = f"node-fractions-{node.names[1]}"
    changes = [
        (kind == "DELETED", each["metadata"]["name"], len(each["spec"].get("devices", [])))
        for kind, each in node.api.watch(SLICES.path(), "0", lambda _: None)
        if each["metadata"]["name"].startswith(name)
    ]
    empty = f"{name}-withheld"
    assert changes[:3] == [(False, empty, 0), (True, empty, 0), (False, name, 1)]


def test_a_gpu_that_fails_the_toolkit_costs_only_itself_and_its_note_has_no_time_in_it(node):
    node.rig.control.fail_call("nvmlDeviceGetPciInfo_v3", 999, 1)
    node.start_plugin()
    message = "`nvidia-ctk cdi generate` failed with status 1: failed to generate CDI spec: GPU is lost"
    assert (node.offered().keys(), node.withheld()) == ({0}, {1: ("toolkit", message)})


def test_a_missing_control_file_is_made_and_a_gpus_own_costs_only_that_gpu(node):
    devices = node.rig.root / "dev"
    (devices / "nvidia-uvm").unlink()
    away = (devices / "nvidia0").rename(node.rig.directory / "away")  # Of the GPU with index 1.
    node.start_plugin()
    assert_told(node, [1], "device-files", "GpuWithheld", "no /dev/nvidia0")
    away.rename(devices / "nvidia0")
    assert_all_is_well(node)


def test_on_gke_the_device_files_are_the_hosts(node):
    host = node.rig.directory / "host"
    host.mkdir()
    (node.rig.root / "dev").rename(host / "dev")
    shutil.copytree(node.rig.root, host / "nvidia", ignore=shutil.ignore_patterns("*.sock", "gsp*"))
    node.start_plugin(f"--dev-root={host}", "--host-driver-root=/nvidia", private_dev=True)
    assert node.offered().keys() == {0, 1}
    (device,) = node.claim_spec(node.prepare(node.allocate(share("4Gi", node.names[0]))))["devices"]
    assert [each["hostPath"] for each in device["containerEdits"]["deviceNodes"]] == ["/dev/nvidia1"]
    assert stat.S_ISCHR(Path(f"/proc/{node.plugin.pid}/root/dev/nvidia-uvm").stat().st_mode)


def test_until_the_fabric_manager_has_registered_it(node):
    node.rig.control.fabric(1, False)
    assert "SYSTEM_NOT_READY" in node.rig.gpu_alloc(gpus="1").stderr
    node.start_plugin("--no-wait-for-fabric")
    assert node.offered().keys() == {0, 1}
    node.stop_plugin()
    node.start_plugin()
    assert_told(node, [1], "fabric", "GpuWithheld", "nvidia-fabricmanager")
    node.rig.control.fabric(1, True)
    assert_all_is_well(node)


def test_while_the_hook_is_on_a_noexec_mount(node):
    (directory := node.rig.directory / "noexec").mkdir()
    node.start_plugin(f"--hook-dir={directory}", noexec=directory)
    assert_told(node, [0, 1], "hook", "GpuWithheld", "--hook-dir")
    remount = [
        "nsenter",
        f"--target={node.plugin.pid}",
        "--mount",
        "mount",
        "-o",
        "remount,bind,exec",
        directory,
    ]
    subprocess.run(remount, check=True)
    assert_all_is_well(node)


def test_a_new_plugin_that_would_offer_nothing_leaves_the_node_to_the_old_one(node):
    node.start_plugin()
    spec = node.driver_spec()
    node.launch_plugin("--nvidia-cdi-hook=/no/such/hook", "--status-port=0")
    node.wait(lambda: "leaving the node to the running plugin" in node.log())
    assert (node.driver_spec(), len(list(node.path("/var/lib/kubelet").glob("plugins/*/dra-*")))) == (spec, 1)
    assert_all_is_well(node)
    node.launch_plugin("--status-port=0")
    node.wait(lambda: "waiting for the plugin that owns this node to stop" in node.log())


def test_while_it_refuses_limits(node):
    node.start_plugin()
    node.rig.control.fail_limits(1)
    with pytest.raises(RefusedError, match="cannot limit it"):
        node.run_container(1, "4Gi")
    assert_told(node, [1], "limits", "GpuWithheld", "no longer accepts a memory limit")
    node.rig.control.fail_limits(1, 0)
    assert_all_is_well(node)


def test_sm_sharing_is_withheld_while_no_mps_server_starts(node):
    (node.rig.root / PROGRAM_DIRECTORY / "nvidia-cuda-mps-server").unlink()
    node.start_mps()
    node.start_plugin()
    assert_told(node, [0, 1], "mps", "GpuWithheld", "an MPS server does not start")
    offers = node.offered()[0]["attributes"]
    assert (offers["offersSmSharing"], offers["offersTimeSlicing"]) == ({"bool": False}, {"bool": True})


def test_the_plugin_speaks_the_protocol_of_whichever_mps_daemon_runs(node):
    def namespace_of_a_new_share():
        container = node.run_container(0, "4Gi", mode="sm-sharing")
        device = node.claim_spec(container.claim)["devices"][0]
        container.stop()
        node.unprepare(container.claim)
        sources = {each["containerPath"]: each["hostPath"] for each in device["containerEdits"]["mounts"]}
        return Path(sources[CONTAINER_PIPE]).relative_to(layout.pipe).parts

    layout, root = Layout.under(node.state_dir), DriverRoot.find(node.rig.root)
    with mps_daemon(root, LegacyControl(root, layout), layout):
        node.start_plugin()
        assert node.offered()[0]["attributes"]["burst"] == {"string": "none"}
        assert namespace_of_a_new_share() == ()
    node.start_mps()
    node.wait(lambda: node.offered()[0]["attributes"]["burst"] == {"string": "sm-sharing"})
    assert namespace_of_a_new_share()[0] == "shared"


@pytest.mark.parametrize("node", [{"gpus": "h100=2,h100-mig,gb10"}], indirect=True)
def test_a_gpu_that_is_not_to_be_shared_keeps_an_empty_pool_and_raises_no_alarm(node):
    policy = node.rig.directory / "policy.yaml"
    rules = "rules: [{match: {index: [1]}, exclude: true}]"
    policy.write_text(f"apiVersion: {DRIVER}/v1alpha1\nkind: SharingPolicy\n{rules}")
    node.start_plugin(f"--policy={policy}")
    assert node.reasons() == {1: "excluded", 2: "mig", 3: "unified-memory"}
    assert (node.get("/readyz")[0], node.events("GpuWithheld")) == (200, [])


@pytest.mark.parametrize(("toolkit", "fault"), [("1.18", "lose"), ("1.19", "lose"), ("1.19", "hang")])
def test_a_dead_gpu_leaves_the_others_working_after_a_restart(node, toolkit, fault):
    arguments = []
    if toolkit == "1.18":
        older = node.rig.root / PROGRAM_DIRECTORY / "older-ctk"
        older.write_text(WITHOUT_DEVICE_ID.format(older.with_name("nvidia-ctk")))
        older.chmod(0o755)
        node.start_plugin(*(arguments := [f"--nvidia-ctk={older}"]))
        node.stop_plugin()
    getattr(node.rig.control, fault)(1)
    node.start_plugin(*arguments)
    assert (node.offered().keys(), node.reasons()) == ({0}, {"index-1": "unreadable"})
    container = node.run_container(0, "4Gi")
    assert "total=4096" in node.rig.gpu_alloc(cgroup=container.cgroup).stdout


@pytest.mark.parametrize("toolkit_works", [True, False])
def test_a_daemons_socket_is_mounted_only_while_it_exists(node, toolkit_works):
    path = node.rig.root / "run/nvidia-persistenced/socket"
    path.parent.mkdir()
    node.start_plugin()
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(str(path))
    node.run_container(0, "4Gi")
    assert "/run/nvidia-persistenced/socket" in mounts(node)
    path.unlink()
    if not toolkit_works:
        node.rig.control.fail_call("nvmlDeviceGetPciInfo_v3", 999, 0)
    node.run_container(0, "4Gi")
    assert "/run/nvidia-persistenced/socket" not in mounts(node)
    assert "/usr/bin/nvidia-smi" in mounts(node)


def test_the_group_of_a_device_file_comes_with_the_cdi_version_that_has_groups(node):
    os.chown(path := node.rig.root / "dev/nvidia1", 0, 44)
    path.chmod(0o660)
    node.start_plugin()
    spec = node.claim_spec(node.run_container(0, "4Gi").claim)
    assert (spec["cdiVersion"], spec["devices"][0]["containerEdits"]["additionalGids"]) == ("0.7.0", [44])


def test_prepare_outlasts_an_api_server_that_throttles_it(node):
    node.start_plugin()
    node.throttled = 5  # More than the client retries by itself.
    container = node.run_container(0, "4Gi")
    assert (node.throttled, "total=4096" in node.rig.gpu_alloc(cgroup=container.cgroup).stdout) == (0, True)


def test_which_xids_are_an_applications_fault_is_a_setting(node):
    node.start_plugin("--application-xids", " 13, 31 ")
    node.wait(lambda: node.rig.control.state()["blocked_calls"].count("nvmlEventSetWait_v2") == 2)
    node.rig.control.inject_xid(0, 31)
    node.rig.control.inject_xid(1, 69)
    node.wait(lambda: "Xid 31" in node.log() and 1 not in node.offered())
    assert node.offered().keys() == {0}


def test_a_gpu_can_be_reset_only_once_the_plugin_and_the_supervisor_have_stopped(node):
    supervisor = node.start_mps()
    node.start_plugin()
    node.rig.control.inject_xid(1, 95)
    for process in (node.plugin, supervisor):
        assert "in use by another client" in node.rig.run("nvidia-smi", "--gpu-reset", "-i", 1).stderr
        process.terminate()
        process.join()
    node.rig.output("nvidia-smi", "--gpu-reset", "-i", 1)
    assert node.rig.control.state()["gpus"][1]["recovery_action"] == 0
