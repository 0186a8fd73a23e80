"""Prepare, the hook and unprepare on the simulated driver, with the plugin dying at any of its writes."""

import itertools
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import pynvml
import pytest
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from dra_driver.errors import GpufracError
from dra_driver.names import Burst, Enforcement
from dra_driver.sharing import Sharing
from dra_driver.sizes import GIB, MIB
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.devices.offers import Shape
from kubelet_plugin.hook.server import HookRequest
from kubelet_plugin.host import cgroups
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.nvml import Device, Nvml
from kubelet_plugin.node import Node
from kubelet_plugin.prepare import preparer
from kubelet_plugin.publish.reconfigure import StoredShapes
from kubelet_plugin.settings import Settings
from tests.plugin.builders import claim_json, share
from tests.shared.api_server import ApiServer
from tests.simulator.rig import Rig, needs_root, wait_until

pytestmark = needs_root

# Mode, and GiB on each of two GPUs. Some go together and some do not.
CLAIMS = {
    "sliced": ("time-slicing", 30, 0),
    "sliced-large": ("time-slicing", 50, 10),
    "shared": ("sm-sharing", 0, 40),
    "shared-both": ("sm-sharing", 20, 30),
    "shared-large": ("sm-sharing", 0, 45),
}
WRITES = [
    (os, "replace"),
    (os, "unlink"),
    (subprocess, "run"),
    (Device, "set_limits"),
    (Device, "set_compute_mode"),
]


class Crash(BaseException):
    pass


@contextmanager
def dying_after(writes):
    """From then on every write fails, clean-ups too, as nothing more comes from a process that was killed."""
    counter = itertools.count()

    def mortal(write):
        def call(*arguments, **options):
            if next(counter) >= writes:
                raise Crash
            return write(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in WRITES:
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        yield


class Bench:
    """A node whose plugin is only its `Node` object, so that a new one is a restart."""

    def __init__(self, rig):
        self.rig, self.containers = rig, {}
        root = DriverRoot.find(rig.root)
        pynvml._nvmlGetFunctionPointer_cache.clear()
        self.hardware = Hardware(root, Nvml(root.library), cgroups.Hierarchy.find("misc"))
        self.gpus = list(self.hardware.machine.gpus)
        folders = {name: rig.directory / name for name in ("kubelet_dir", "cdi_dir", "state_dir")}
        self.settings = Settings("node", allow_unenforced=True, **folders)
        shape = Shape(Sharing(burst=Burst.ALL, time_slice="long"))
        StoredShapes(shapes=dict.fromkeys(self.gpus, shape)).save(self.settings.plugin_dir / "shapes.json")
        rig.start(
            sys.executable,
            "-m",
            "gpufrac",
            "mps",
            "--driver-root",
            rig.root,
            "--state-dir",
            folders["state_dir"],
        )
        wait_until((folders["state_dir"] / "mps/supervisor.sock").exists)

    def answer(self, request):
        uid = request.route.rpartition("/")[2]
        mode, *amounts = CLAIMS[uid]
        results = [share(f"{size}Gi", gpu, gpu) for gpu, size in zip(self.gpus, amounts, strict=True) if size]
        return 200, claim_json(*results, uid=uid, mode=mode)

    def restart(self):
        self.node = Node(self.settings, self.kube, self.hardware)

    def attempt(self, action, uid, writes=None):
        """Whether the action was reported as done."""
        try:
            with suppress(GpufracError), dying_after(sys.maxsize if writes is None else writes):
                action(uid)
                return True
        except Crash:
            self.crashed = True
            self.restart()
        return False

    def prepare(self, uid):
        self.node.preparer.prepare(preparer.Call(uid, "team", uid, lambda: 0.001))

    def unprepare(self, uid):
        self.stop_container(uid)
        self.node.preparer.unprepare(preparer.Call(uid, "team", uid, lambda: 1))

    def start_container(self, uid):
        self.stop_container(uid)
        cgroup = self.rig.cgroup()
        process = self.rig.start("sleep", "600")
        (cgroup / "cgroup.procs").write_text(str(process.pid))
        self.containers[uid] = process, cgroup
        for index in range(sum(map(bool, CLAIMS[uid][1:]))):
            self.node.enforcer.admit(
                HookRequest(uid, index, cgroup.name, process.pid, "app", "team", uid, uid)
            )

    def stop_container(self, uid):
        if uid in self.containers:
            process, cgroup = self.containers.pop(uid)
            with process:
                process.kill()
            cgroup.rmdir()

    def check(self, prepared, started):
        state, records = self.rig.control.state(), {each.uid: each for each in self.node.bookings.records()}
        specs = {path.stem.partition("-claim-")[2] for path in self.settings.cdi_dir.glob("*-claim-*.json")}
        assert prepared <= specs <= records.keys()
        for gpu, seen in zip(self.gpus, state["gpus"], strict=True):
            shares = self.node.bookings.shares_on(gpu)
            assert sum(each.memory for each in shares) <= 80000 * MIB
            assert len({each.mode for each in shares}) <= 1
            for each in (each for uid in prepared for each in records[uid].shares if each.gpu == gpu):
                assert (seen["compute_mode"] == "EXCLUSIVE_PROCESS") == (each.enforcement is Enforcement.MPS)
                assert (seen["time_slice"] == 3) == (each.mode == "time-slicing")
        for uid in started if self.rig.spec.version == 615 else ():
            name = self.containers[uid][1].name
            limits = [limit["hard"] for limit in state["limits"] if limit["cgroup"].endswith(name)]
            assert limits == [size * GIB for size in CLAIMS[uid][1:] if size]

    def check_nothing_is_left(self):
        for uid in CLAIMS:
            self.unprepare(uid)
        self.restart()
        for gpu in self.gpus:
            self.node.gpu_settings.settle(gpu)  # As the plugin's upkeep does at start.
        state, directory = self.rig.control.state(), self.settings.state_dir
        files = [
            path for name in ("claims", "settings", "mps/namespaces") for path in directory.glob(f"{name}/*")
        ]
        assert [*files, *directory.glob("mps/pipe/*/c*_*"), *self.settings.cdi_dir.glob("*claim*")] == []
        assert {(gpu["compute_mode"], gpu["time_slice"]) for gpu in state["gpus"]} == {("DEFAULT", 0)}
        assert {name for server in state["mps"][0]["servers"] for name in server["namespaces"]} <= {"default"}


@pytest.fixture(scope="module", params=[615, 580])
def bench(request):
    with Rig("h100=2", version=request.param) as rig, ApiServer((bench := Bench(rig)).answer) as server:
        bench.kube = server.kube()
        bench.restart()
        yield bench


@pytest.mark.parametrize("uid", ["sliced-large", "shared-both"])
@pytest.mark.parametrize("retried", [True, False], ids=["retried", "abandoned"])
def test_a_crash_at_each_write_in_turn(bench, uid, retried):
    steps = [bench.prepare, bench.start_container, bench.unprepare]
    for crashing, step in enumerate(steps):
        for writes in itertools.count():
            assert all(bench.attempt(earlier, uid) for earlier in steps[:crashing])
            bench.crashed = False
            assert bench.attempt(step, uid, writes) != bench.crashed
            if retried and step != bench.unprepare:
                assert all(bench.attempt(later, uid) for later in steps[crashing:2])
                bench.check({uid}, {uid})
            bench.check_nothing_is_left()
            if not bench.crashed:
                assert writes > 0
                break


@pytest.mark.parametrize("bench", [615], indirect=True)
def test_a_probe_that_fails_for_a_moment_is_no_verdict(bench):
    root = bench.hardware.root
    bench.rig.control.fail_limits(1)
    hardware = Hardware(root, Nvml(root.library), bench.hardware.hierarchy)
    bench.rig.control.fail_limits(1, 0)
    assert list(hardware.machine.left_out) == [1]
    assert hardware.look_again()
    assert [gpu.limits_problem for gpu in hardware.machine.gpus.values()] == [None, None]


def test_any_order_of_calls_and_crashes(bench):
    claims, crashes = st.sampled_from(list(CLAIMS)), st.none() | st.integers(0, 12)

    class Kubelet(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.prepared, self.started = set(), set()

        @rule(uid=claims, writes=crashes)
        def prepare(self, uid, writes):
            if bench.attempt(bench.prepare, uid, writes):
                self.prepared.add(uid)

        @rule(uid=claims, writes=crashes)
        def start_container(self, uid, writes):
            known = bench.node.bookings.get(uid) is not None
            self.started.discard(uid)
            if bench.attempt(bench.start_container, uid, writes):
                assert known
                self.started.add(uid)

        @rule(uid=claims, writes=crashes)
        def unprepare(self, uid, writes):
            self.prepared.discard(uid)
            self.started.discard(uid)
            bench.attempt(bench.unprepare, uid, writes)

        @invariant()
        def promises_hold(self):
            bench.check(self.prepared, self.started)

        def teardown(self):
            bench.check_nothing_is_left()

    run_state_machine_as_test(Kubelet, settings=hypothesis_settings(max_examples=15, stateful_step_count=20))
