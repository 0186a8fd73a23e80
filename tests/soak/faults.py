"""The faults of a soak. After each, only what an administrator would have to put back is put back."""

import os
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from random import Random

import yaml

from dra_driver import assets
from sandbox.client import Sandbox, SandboxNode
from sandbox.settings import CONTROLLER_PORT, NAMESPACE
from tests.soak.connection import AWAY, Connection, until_it_works
from tests.soak.workloads import CLASSES, DRIVER

# These outlast the leader's Lease, the plugin's wait for a GPU, and Kubernetes' patience with a node.
_PAST_THE_LEASE, _PAST_A_CALL, _PAST_THE_NODE = 13, 12, 60


@dataclass(frozen=True)
class Scene:
    """One series of faults: the cluster's, or that of one node."""

    sandbox: Sandbox
    api: Connection
    chance: Random
    replicas: dict
    node: SandboxNode | None = None

    def own(self, component):
        if not self.node:
            return self._leader() if component == "leader" else component
        return self.node.name if component == "node" else f"{component}@{self.node.name}"

    def last(self, seconds=None):
        time.sleep(seconds or self.chance.uniform(0.2, 2))

    def _leader(self):
        for _ in range(240):
            for name, address in self.replicas.items():
                with suppress(*AWAY):
                    metrics = self.sandbox.http_get(f"http://{address}:{CONTROLLER_PORT}/metrics").text
                    if "\ngpufrac_controller_leader 1" in metrics:
                        return name
            time.sleep(0.5)
        raise AssertionError("no replica has been the leader for two minutes")


def _interrupt(do, undo, component, scene, seconds=None):
    do(scene.sandbox, target := scene.own(component))
    try:
        scene.last(seconds)
    finally:
        undo(scene.sandbox, target)


def _kill(component):
    # The next fault may then find it half started.
    return partial(_interrupt, Sandbox.stop, partial(Sandbox.start, wait=False), component)


def _freeze(component, seconds=None):
    return partial(_interrupt, Sandbox.freeze, Sandbox.thaw, component, seconds=seconds)


def _cut_off(component, seconds=None):
    return partial(_interrupt, Sandbox.disconnect, Sandbox.reconnect, component, seconds=seconds)


def _kill_mps_daemon(scene):
    for _ in range(300):
        if daemons := scene.node.driver.state()["mps"]:
            scene.node.run(["kill", "-9", str(daemons[0]["pid"])])
            return
        time.sleep(0.2)
    raise AssertionError(f"{scene.node.name} has had no MPS daemon for a minute")


def _delete_node(scene):
    until_it_works(lambda: scene.api.delete("Node", scene.node.name))
    _kill("kubelet")(scene)  # A kubelet registers only as it starts.


def _delete_lease(name, namespace, scene):
    until_it_works(lambda: scene.api.delete("Lease", name.format(scene.node and scene.node.name), namespace))


def _delete_class(scene):
    name = scene.chance.choice(list(CLASSES.values()))
    shipped = yaml.safe_load((assets.folder("deviceclasses") / f"{name}.yaml").read_text())
    until_it_works(lambda: scene.api.delete("DeviceClass", name))
    scene.last()
    until_it_works(lambda: scene.api.apply(shipped))


def _hang_gpu(seconds, scene):
    driver = scene.node.driver
    driver.hang(gpu := scene.chance.choice(driver.state()["gpus"])["index"])
    scene.last(seconds)
    driver.hang(gpu, False)


def _lose_gpu(scene):
    driver = scene.node.driver
    gpu = scene.chance.choice(driver.state()["gpus"])
    driver.lose(gpu["index"])
    scene.last(scene.chance.uniform(1, 6))
    driver.recover(gpu["index"])
    if layout := [each["profile"] for each in gpu["mig_devices"]]:  # It comes back without instances.
        until_it_works(lambda: driver.set_mig_layout(gpu["index"], layout))


def _fill_run(scene):
    def limit_to(size):
        scene.node.run(["mount", "-o", f"remount,size={size}", "/run"], check=True)

    filler, before = scene.node.path("/run/filler"), os.statvfs(scene.node.path("/run"))
    # Shrunk first, since the node's tmpfs could take half of the machine's memory.
    limit_to((before.f_blocks - before.f_bfree) * before.f_frsize + (4 << 20))
    until = time.monotonic() + scene.chance.uniform(0.5, 4)
    try:
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < until:
                try:
                    file.write(bytes(1 << 16))
                except OSError:  # It takes whatever is freed, too.
                    time.sleep(0.02)
    finally:
        filler.unlink()
        limit_to(before.f_blocks * before.f_frsize)


@contextmanager
def cordon(scene, check):
    """Of one GPU, or of the node. `check` gets the GPU's pool, and the moment by which it was closed."""
    name = scene.node.name

    def slices():
        return until_it_works(lambda: scene.api.items("ResourceSlice", fields=f"spec.nodeName={name}"))

    def is_open(pool):
        return any(each["spec"]["pool"]["name"] == pool and each["spec"].get("devices") for each in slices())

    def patch(changes):
        until_it_works(lambda: scene.api.patch("Node", name, changes))

    if scene.chance.random() < 0.25:
        patch({"spec": {"unschedulable": True}})
        yield
        patch({"spec": {"unschedulable": None}})
        return
    gpu = scene.chance.choice([each for each in scene.node.driver.state()["gpus"] if not each["mig_enabled"]])
    device = gpu["uuid"][:12].lower()
    patch({"metadata": {"annotations": {f"cordon.{DRIVER}/{device}": "soak"}}})
    deadline = time.monotonic() + 120
    while is_open(f"{name}/{device}"):
        assert time.monotonic() < deadline, f"{name}/{device} was cordoned, and stayed on offer"
        time.sleep(0.3)
    closed = time.monotonic() + 1
    yield
    check(f"{name}/{device}", closed)
    patch({"metadata": {"annotations": {f"cordon.{DRIVER}/{device}": None}}})


# Each with its weight. Every node has a series of its own, so that its faults meet the others'.
ON_A_NODE = {
    "plugin killed": (_kill("plugin"), 12),
    "MPS daemon killed": (_kill_mps_daemon, 8),
    "MPS supervisor killed": (_kill("mps"), 3),
    "kubelet killed": (_kill("kubelet"), 4),
    "node rebooted": (_kill("node"), 2),
    "plugin frozen": (_freeze("plugin"), 12),
    "plugin frozen for long": (_freeze("plugin", _PAST_A_CALL), 2),
    "MPS supervisor frozen": (_freeze("mps"), 5),
    "kubelet frozen": (_freeze("kubelet"), 4),
    "containerd frozen": (_freeze("containerd"), 3),
    "node cut off": (_cut_off("node"), 10),
    "node cut off for long": (_cut_off("node", _PAST_THE_NODE), 0.2),
    "Node deleted": (_delete_node, 2),
    "ledger's Lease deleted": (partial(_delete_lease, "{}-modes", NAMESPACE), 10),
    "kubelet's Lease deleted": (partial(_delete_lease, "{}", "kube-node-lease"), 2),
    "GPU hung": (partial(_hang_gpu, None), 8),
    "GPU hung for long": (partial(_hang_gpu, _PAST_A_CALL), 2),
    "GPU lost": (_lose_gpu, 6),
    "/run full": (_fill_run, 6),
}
IN_THE_CLUSTER = {
    "leader killed": (_kill("leader"), 2),
    "replica killed": (_kill("controller-1"), 2),
    "both replicas killed": (_kill("controller"), 1),
    "API server killed": (_kill("apiserver"), 1),
    "leader frozen past its Lease": (_freeze("leader", _PAST_THE_LEASE), 4),
    "leader frozen": (_freeze("leader"), 4),
    "scheduler frozen": (_freeze("scheduler"), 2),
    "leader cut off past its Lease": (_cut_off("leader", _PAST_THE_LEASE), 2),
    "replica cut off": (_cut_off("controller-0"), 4),
    "leader's Lease deleted": (partial(_delete_lease, "gpufrac-leader", NAMESPACE), 5),
    "DeviceClass deleted": (_delete_class, 5),
}
