"""Sick GPUs: who is told, what is spared, what is remembered, and the way back."""

import pytest

from dra_driver.names import DRIVER
from tests.cluster.harness import PLUGIN_URL, claim_template, pod
from tests.cluster.node import allocates, driver, on_gpus, published, restarts, seen_by, slices
from tests.cluster.test_metrics import read

QUICK_RECOVERY = ["--health-recovery-seconds=1"]
XID, ECC, LOST, HUNG, SPARED, LOST_UNSEEN = range(6)


@pytest.fixture
def gpus(cluster):
    """The GPUs by index, all of which are well again after the test."""
    found = published(cluster)
    yield found
    for gpu in found.values():
        driver(cluster).hang(gpu.uuid, False)
        driver(cluster).recover(gpu.uuid)
    cluster.configure("plugin", args=QUICK_RECOVERY)
    cluster.start("plugin")
    cluster.wait_for(lambda: faults(cluster) == dict.fromkeys(found), "every GPU to be well")


def faults(cluster):
    return {index: gpu.fault for index, gpu in published(cluster).items()}


def start_on(cluster, name, *indices):
    """The claim and the pod's entry share a name: the 1.34 kubelet reports the health of no other claim."""
    template = claim_template(name, "4Gi", selector=on_gpus(*indices))
    claim = template | {"kind": "ResourceClaim", "spec": template["spec"]["spec"]}
    references = [{"name": name, "resourceClaimName": name}]
    cluster.apply(claim, pod(name, "exec gpu-alloc --hold", templates=[name], resourceClaims=references))


def kubelets_view(cluster, name):
    [status] = cluster.get("Pod", name)["status"]["containerStatuses"]
    return [
        each["health"] for claim in status.get("allocatedResourcesStatus", []) for each in claim["resources"]
    ]


def wait_for_health(cluster, health, *indices):
    for index in indices:
        cluster.wait_for(
            lambda index=index: kubelets_view(cluster, f"on-{index}") == [health],
            f"on-{index} to be {health}",
        )


def told(cluster, index):
    return [line for line in cluster.events(f"on-{index}") if line.startswith("GpuUnhealthy")]


def healthy(cluster, gpu):
    return read(cluster, "gpufrac_gpu_", UUID=gpu.uuid).get("healthy")


def test_sick_gpus_are_tainted_remembered_and_return(cluster, gpus):
    control, well = driver(cluster), dict.fromkeys(gpus)
    for index in range(6):
        start_on(cluster, f"on-{index}", index)
    for index in range(6):
        seen_by(cluster, f"on-{index}")

    control.lose(LOST)
    control.inject_xid(SPARED, 31)
    control.inject_ecc(SPARED, corrected=True)
    control.inject_xid(XID, 79)
    control.inject_ecc(ECC)
    control.hang(HUNG)
    sick = {XID: "xid-79", ECC: "ecc", LOST: "lost", HUNG: "unresponsive"}
    cluster.wait_for(lambda: faults(cluster)[XID], "the first taint")
    start_on(cluster, "pinned", XID)
    cluster.wait_for(lambda: faults(cluster) == well | sick, f"the taints {sick}")
    start_on(cluster, "newcomer", *sick, SPARED)
    assert list(seen_by(cluster, "newcomer")) == [gpus[SPARED].uuid]
    assert allocates(cluster, f"on-{SPARED}", "1Gi")
    for index in sick:
        cluster.wait_for_event(f"on-{index}", f"GpuUnhealthy: {gpus[index].name} is unhealthy")
    wait_for_health(cluster, "Unhealthy", *sick)
    wait_for_health(cluster, "Healthy", SPARED)
    assert [healthy(cluster, gpus[index]) for index in range(6)] == [0, 0, 0, 0, 1, 1]
    assert "memory_used_bytes" not in read(cluster, "gpufrac_gpu_", UUID=gpus[LOST].uuid)
    assert cluster.http_get(f"{PLUGIN_URL}/healthz").status == 200

    # The driver forgets two faults, so only what the plugin stored can keep their taints.
    cluster.stop("plugin")
    control.recover(XID)
    control.hang(HUNG, False)
    control.lose(LOST_UNSEEN)
    cluster.start("plugin")
    remaining = {index: fault for index, fault in (well | sick).items() if index not in (LOST, LOST_UNSEEN)}
    cluster.wait_for(lambda: faults(cluster) == remaining, "the lost GPUs to be withdrawn")
    cluster.wait_for_event(f"on-{LOST_UNSEEN}", "the NVIDIA driver no longer shows it")
    wait_for_health(cluster, "Unhealthy", *sick, LOST_UNSEEN)
    assert [healthy(cluster, gpus[index]) for index in range(6)] == [0, 0, 0, 0, 1, 0]
    assert [len(told(cluster, index)) for index in range(6)] == [1, 1, 1, 1, 0, 1]
    assert not cluster.get("Pod", "pinned")["spec"].get("nodeName")

    cluster.configure("plugin", args=QUICK_RECOVERY)
    still_sick = remaining | {XID: None, HUNG: None}
    cluster.wait_for(lambda: faults(cluster) == still_sick, "only the mended GPUs to return")
    assert list(seen_by(cluster, "pinned")) == [gpus[XID].uuid]
    for index in (ECC, LOST, LOST_UNSEEN):
        control.recover(index)
    cluster.wait_for(lambda: faults(cluster) == well, "every GPU to return")
    wait_for_health(cluster, "Healthy", *range(6))
    assert restarts(cluster, f"on-{SPARED}") == 0
    events = cluster.api.items("Event", "default", fields="involvedObject.kind=Node,reason=GpuRecovered")
    assert f"{gpus[LOST].name} takes new shares again" in [event["message"] for event in events]

    # A GPU that came back is listened to, as only an event names its Xid.
    def named_again():
        control.inject_xid(LOST, 13)
        return f"{gpus[LOST].name} reported Xid 13" in cluster.component_log("plugin")

    cluster.wait_for(named_again, "an event from the GPU that was lost")


def test_without_device_taints_a_sick_gpu_is_withdrawn(cluster, gpus):
    cluster.sandbox.reconfigure(feature_gates={"DRADeviceTaints": False}, args={"plugin": QUICK_RECOVERY})
    start_on(cluster, f"on-{XID}", XID)
    seen_by(cluster, f"on-{XID}")

    driver(cluster).inject_xid(XID, 74)
    cluster.wait_for(lambda: published(cluster).keys() == gpus.keys() - {XID}, "the GPU to be withdrawn")
    assert len(slices(cluster)) == len(gpus)
    start_on(cluster, "pinned", XID)
    cluster.wait_for_event("pinned", "cannot allocate")
    cluster.wait_for_event(f"on-{XID}", "GpuUnhealthy")
    wait_for_health(cluster, "Unhealthy", XID)

    driver(cluster).recover(XID)
    assert list(seen_by(cluster, "pinned")) == [gpus[XID].uuid]


@pytest.mark.parametrize("pattern", [f"plugins/{DRIVER}/dra-*.sock", f"plugins_registry/{DRIVER}-*.sock"])
def test_liveness_fails_while_a_socket_is_gone(cluster, pattern):
    [socket] = cluster.path("/var/lib/kubelet").glob(pattern)
    assert cluster.http_get(f"{PLUGIN_URL}/healthz").status == 200
    socket.unlink()
    try:
        answer = cluster.http_get(f"{PLUGIN_URL}/healthz")
    finally:
        cluster.restart("plugin")
    assert (answer.status, socket.name in answer.text) == (503, True)
    assert cluster.http_get(f"{PLUGIN_URL}/healthz").status == 200
