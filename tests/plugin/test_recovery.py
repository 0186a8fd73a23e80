"""The plugin loses its records under running containers, in each runtime's layout of real cgroups."""

import secrets
import shutil
import signal
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dra_driver.sizes import GIB
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.hook.server import HookRequest
from kubelet_plugin.host import cgroups
from kubelet_plugin.host.nvml import NO_LIMIT, Limits
from kubelet_plugin.prepare import holders
from kubelet_plugin.records import PodRef
from tests.plugin.test_crashes import Bench
from tests.shared.api_server import ApiServer
from tests.simulator.rig import Rig, needs_root, wait_until

pytestmark = needs_root

CLAIM = "sliced"
# Below the pod's cgroup: where the runtime starts the container.
LAYOUTS = {
    "cgroupfs": "{id}",
    "systemd, runc": "cri-containerd-{id}.scope",
    "systemd, crun": "crio-{id}.scope/container",
}
MOUNT_MARKER = f"""
    mount -t tmpfs tmpfs /dev && mkdir /dev/gpufrac /dev/gpufrac/{CLAIM}-0
    mount -t tmpfs tmpfs /dev/gpufrac/{CLAIM}-0 && echo started && read _ && exec gpu-alloc --hold "$0"
"""


class Recovery(Bench):
    def answer(self, request):
        status, claim = super().answer(request)
        claim["status"]["reservedFor"] = [self.consumer]
        return status, claim

    def make_cgroup(self, parent, path):
        for step in path.split("/"):
            (parent := parent / step).mkdir()
            self.cleanup.callback(parent.rmdir)
        return parent

    def run_pod(self, layout, *, own=None, grouped=False, memory="1Gi"):
        """`own` is a cgroup that the container makes for its processes."""
        self.pod = PodRef(namespace="team", name="one", uid=str(uuid.uuid4()))
        self.consumer = {"resource": "pods", "name": self.pod.name, "uid": self.pod.uid}
        if grouped:
            self.consumer = {
                "apiGroup": "scheduling.k8s.io",
                "resource": "podgroups",
                "name": "g",
                "uid": "g",
            }
        self.id = secrets.token_hex(32)
        self.pod_cgroup = self.make_cgroup(self.rig.cgroup(), f"pod{self.pod.uid}")
        self.cgroup = self.make_cgroup(self.pod_cgroup, LAYOUTS[layout].format(id=self.id))
        inner = self.make_cgroup(self.cgroup, own) if own else self.cgroup
        self.cleanup.callback(wait_until, lambda: not cgroups.is_populated(self.pod_cgroup))
        self.cleanup.callback(cgroups.kill, self.pod_cgroup)

        self.prepare(CLAIM)
        self.rig.start("sleep", "600", cgroup=inner)  # The lowest process ID, and it sees no marker.
        command = ["unshare", "--mount", "sh", "-ec", MOUNT_MARKER, memory]
        self.process = self.rig.start(*command, cgroup=self.cgroup, env={"CUDA_VISIBLE_DEVICES": 0})
        assert self.process.stdout.readline() == "started\n", self.process.stderr.read()
        request = HookRequest(CLAIM, 0, self.id, self.process.pid, "app", "team", "one", self.pod.uid)
        self.node.enforcer.admit(request)
        (inner / "cgroup.procs").write_text(str(self.process.pid))
        if memory:
            print(file=self.process.stdin, flush=True)
            assert "holding\n" in iter(self.process.stdout.readline, ""), self.process.stderr.read()

    def lose_records(self):
        shutil.rmtree(self.settings.state_dir / "claims")
        self.restart()
        approved = {CLAIM: SimpleNamespace(namespace="team", name=CLAIM)}
        self.node.inventory.approved_claims = lambda: approved
        self.node.repairs.adopt_running_claims()
        return self.node.bookings.get(CLAIM)

    def set_limit(self, cgroup, hard):
        self.hardware.device(self.gpus[0]).set_limits(cgroup, Limits(0, hard))


@pytest.fixture(scope="module", params=["misc", "dmem"])
def machine(request):
    with Rig("h100=2", backend=request.param) as rig, ApiServer((made := Recovery(rig)).answer) as server:
        made.hardware = Hardware(
            made.hardware.root, made.hardware._nvml, cgroups.Hierarchy.find(request.param)
        )
        made.kube = server.kube()
        made.restart()
        yield made


@pytest.fixture
def node(machine):
    with ExitStack() as machine.cleanup:
        yield machine
    machine.unprepare(CLAIM)


@pytest.mark.parametrize("own", [None, "container", "init.scope/deeper"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_healthy_container_is_adopted_where_the_hook_limited_it(node, layout, own):
    node.run_pod(layout, own=own)
    holder = node.lose_records().holders[0]
    assert node.node.enforcer.verify(holder.id, node.gpus[0]) > GIB
    assert node.process.poll() is None
    assert (holder.id, holder.pod, holder.cgroup) == (node.id, node.pod, node.cgroup)


@pytest.mark.parametrize("machine", ["misc"], indirect=True)
@pytest.mark.parametrize(("memory", "stale"), [("1Gi", 30 * GIB), ("", 7 * GIB)], ids=["same size", "idle"])
def test_a_dead_containers_limit_above_it_is_not_taken_for_its_own(node, memory, stale):
    node.run_pod("systemd, crun", memory=memory)
    node.set_limit(node.cgroup.parent, stale)
    assert node.lose_records().holders[0].cgroup == node.cgroup


@pytest.mark.parametrize("machine", ["misc"], indirect=True)
def test_a_container_whose_controller_is_taken_away_for_good_is_stopped(node, monkeypatch):
    node.run_pod("systemd, runc")
    monkeypatch.setattr(cgroups.Hierarchy, "has_controller", lambda *_: False)
    monkeypatch.setattr(cgroups, "_words", lambda _: [])  # The top has none to hand down.
    node.node.enforcer.verify(node.id, node.gpus[0])
    assert node.process.wait(10) == -signal.SIGKILL


def test_a_container_that_has_no_limit_gets_one_above_all_its_processes(node):
    node.run_pod("systemd, runc", own="container", memory="")
    node.set_limit(node.cgroup, NO_LIMIT)
    assert node.lose_records().holders[0].cgroup == node.cgroup


@pytest.mark.parametrize("machine", ["misc"], indirect=True)
def test_a_driver_that_does_not_answer_is_asked_again(node):
    node.run_pod("systemd, crun")
    node.rig.control.fail_limits(0)
    try:
        assert node.lose_records() is None
    finally:
        node.rig.control.fail_limits(0, 0)
    node.node.repairs.adopt_running_claims()
    assert node.node.bookings.get(CLAIM).holders[0].cgroup == node.cgroup


@pytest.mark.parametrize("machine", ["misc"], indirect=True)
@pytest.mark.parametrize(("logs", "name"), [("team_one", "one"), (None, ""), ("other_one", None)])
def test_a_pod_groups_claim_is_found_by_its_marker_in_its_namespace(node, tmp_path, monkeypatch, logs, name):
    node.run_pod("systemd, crun", grouped=True)
    monkeypatch.setattr(holders, "_POD_LOGS", tmp_path)
    if logs:
        (tmp_path / f"{logs}_{node.pod.uid}").mkdir()
    record = node.lose_records()
    if name is None:
        assert record is None
    else:
        pod = node.pod.model_copy(update={"name": name})
        assert (record.pods, record.holders[0].pod, record.holders[0].cgroup) == ((pod,), pod, node.cgroup)
