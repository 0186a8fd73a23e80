"""Which GPUs an MPS server gets and which modes are withheld, on the simulated driver."""

from dataclasses import replace
from unittest.mock import MagicMock

import pytest

from dra_driver.errors import GpufracError
from dra_driver.names import Burst, Mode
from kubelet_plugin.claims.plan import plan_claim
from kubelet_plugin.host.driver import DriverRoot, ProgramRefusedError
from kubelet_plugin.mps import availability, control
from kubelet_plugin.mps.layout import Layout
from kubelet_plugin.mps.service import MpsService
from tests.plugin.builders import claim_json, machine, offers, share
from tests.plugin.live import mps_daemon
from tests.simulator.rig import Rig, needs_root, wait_until

pytestmark = needs_root

ALL = {"gpu-0", "gpu-1", "gpu-2"}


class Node:
    def __init__(self, rig):
        self.rig, self.root, self.layout = rig, DriverRoot.find(rig.root), Layout(rig.directory / "m")
        protocol = control.detect_protocol(self.root)
        self.control = control.control_for(protocol, self.root, self.layout)
        self.mps = MpsService(self.layout, self.control)
        plain = machine(3, mps=protocol)
        gpus = {
            name: replace(gpu, description=replace(gpu.description, uuid=uuid))
            for (name, gpu), uuid in zip(plain.gpus.items(), rig.uuids, strict=False)
        }
        self.machine = replace(plain, gpus=gpus)
        self.offers = offers(self.machine)

    def daemon(self):
        return mps_daemon(self.root, self.control, self.layout)

    def withheld(self, idle=ALL):
        self.mps.check(self.offers.values(), idle)
        return {gpu: set(why) for gpu in ALL if (why := self.mps.why_unusable(gpu))}

    def provide(self, uid, gpu):
        allocated = claim_json(share("4Gi", gpu), uid=uid, mode="sm-sharing")
        (planned,) = plan_claim(allocated, self.machine, self.offers).record.shares
        try:
            self.mps.provide(planned, lambda: 0)
        except GpufracError:
            self.mps.withdraw(planned.mps)
            raise
        return planned.mps

    def client(self, access):
        return self.rig.cuda(env={"CUDA_MPS_PIPE_DIRECTORY": self.layout.pipe / access.directory}).open()

    def servers(self):
        (daemon,) = self.rig.control.state()["mps"]
        return {each["name"]: sorted(map(self.rig.uuids.index, each["gpus"])) for each in daemon["servers"]}


@pytest.fixture
def node(request, monkeypatch):
    monkeypatch.setattr(control, "_UNLISTED_SECONDS", 0)
    monkeypatch.setattr(availability, "_PROBE_AGAIN_SECONDS", 0)
    with Rig("h100=3,h100-mig=1", version=getattr(request, "param", 615)) as rig:
        yield Node(rig)


def test_a_bad_gpu_is_left_out_and_taken_back_only_when_that_disturbs_nobody(node):
    with node.daemon():
        assert (node.withheld(), node.servers()) == ({}, {})
        node.rig.control.lose(2)
        first = node.provide("first", "gpu-0")
        assert node.servers() == {"shared": [0, 1]}
        client = node.client(first)

        node.rig.control.recover(2)
        assert node.withheld(idle={"gpu-1", "gpu-2"}) == {"gpu-2": {Mode.SM_SHARING}}
        with pytest.raises(GpufracError, match="had to start without"):
            node.provide("second", "gpu-2")
        assert client.synchronize() == 0

        node.mps.withdraw(first)
        assert node.withheld() == {}
        node.provide("second", "gpu-2")
        assert node.servers() == {"shared": [0, 1, 2]}


def test_a_server_is_not_given_a_gpu_that_is_known_to_be_down(node):
    with node.daemon():
        node.mps.check(node.offers.values(), {"gpu-0", "gpu-1"}, down={"gpu-2"})
        node.provide("first", "gpu-0")
        assert node.servers() == {"shared": [0, 1]}


def test_a_daemon_that_refuses_a_bad_gpu_at_once_still_serves_the_others(node, monkeypatch):
    run = node.control._run

    def refusing(*arguments, **options):
        if any(node.rig.uuids[2] in each for each in arguments):
            raise ProgramRefusedError("no such device")
        return run(*arguments, **options)

    with node.daemon():
        assert node.withheld() == {}
        monkeypatch.setattr(node.control, "_run", refusing)
        node.provide("first", "gpu-0")
        assert node.servers() == {"shared": [0, 1]}


@pytest.mark.parametrize("node", [580], indirect=True)
def test_one_failed_command_is_forgotten_although_a_busy_gpu_forbids_another_probe(node, monkeypatch):
    monkeypatch.setattr(availability, "_DOWN_SECONDS", 0)
    with node.daemon():
        with monkeypatch.context() as patch:
            patch.setattr(node.control, "servers", MagicMock(side_effect=GpufracError("no answer")))
            assert node.withheld().keys() == ALL
        assert node.withheld(idle={"gpu-1", "gpu-2"}) == {}


def test_a_claim_gets_a_server_beside_a_mig_gpu_before_any_gpus_are_noted(node):
    with node.daemon():
        node.provide("first", "gpu-1")
        assert node.servers() == {"shared": [1]}


@pytest.mark.parametrize("node", [615, 580], indirect=True)
def test_sm_sharing_is_withheld_while_no_server_starts(node, monkeypatch):
    with node.daemon():
        for gpu in range(3):
            node.rig.control.lose(gpu)
        assert node.withheld(idle=set()) == {}
        with monkeypatch.context() as impatient:
            if node.machine.mps_protocol == 2:
                impatient.setattr(control, "_SERVER_START_SECONDS", 0.2)
                assert node.withheld(idle={"gpu-0"}) == {}
            assert node.withheld() == {gpu: {Mode.SM_SHARING} for gpu in ALL}
        assert "does not start" in node.mps.why_unusable("gpu-0")[Mode.SM_SHARING]

        wait_until(lambda: not node.servers())
        node.rig.control.recover(0)
        if node.machine.mps_protocol == 3:
            assert node.withheld().keys() == {"gpu-1", "gpu-2"}
            assert [path.name for path in node.layout.pipe.iterdir() if path.is_dir()] == []
        node.rig.control.recover(1)
        node.rig.control.recover(2)
        assert (node.withheld(), node.servers()) == ({}, {})


def test_a_daemon_of_another_protocol_is_unusable(node, monkeypatch):
    node.control = control.LegacyControl(node.root, node.layout)
    with node.daemon():
        assert node.withheld() == {}
        monkeypatch.setattr(availability, "_DOWN_SECONDS", 0)
        assert node.withheld() == {gpu: {Mode.SM_SHARING} for gpu in ALL}
        assert "does not take commands" in node.mps.why_unusable("gpu-0")[Mode.SM_SHARING]


def test_a_daemon_counts_as_down_only_after_a_while(node, monkeypatch):
    node.offers["gpu-0"] = offers(node.machine, burst=Burst.ALL)["gpu-0"]
    assert node.withheld() == {}
    monkeypatch.setattr(availability, "_DOWN_SECONDS", 0)
    assert node.mps.check(node.offers.values(), ALL)
    assert node.withheld() == {
        "gpu-0": {Mode.SM_SHARING, Mode.TIME_SLICING},
        "gpu-1": {Mode.SM_SHARING},
        "gpu-2": {Mode.SM_SHARING},
    }
    assert "is not running" in node.mps.why_unusable("gpu-1")[Mode.SM_SHARING]
    with node.daemon():
        assert node.withheld() == {}
        assert not node.mps.check(node.offers.values(), ALL)

        # As after a plugin was killed between setting a mounted directory aside and putting it back.
        access = node.provide("first", "gpu-0")
        inode = (node.layout.pipe / access.directory).stat().st_ino
        node.layout.set_aside.mkdir(exist_ok=True)
        (node.layout.pipe / access.directory).rename(
            node.layout.set_aside / access.directory.replace("/", ".")
        )
        node.withheld()
        assert (node.layout.pipe / access.directory).stat().st_ino == inode
