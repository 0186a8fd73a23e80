"""Each reason that `gpufrac explain` gives, really caused, under the real scheduler and kubelet."""

import sys

import pytest

from dra_driver.devices import read_slice
from dra_driver.names import Mode
from tests.cli.insight_samples import gpu_slice
from tests.cluster.asking import ask, nodes_without_kubelets, on_gpus
from tests.cluster.harness import claim_template, pod

GIB = 1 << 30


def start(cluster, name, *memory, command=None, node=None, spec=None, **claim):
    spec = (spec or {}) | ({"nodeSelector": {"kubernetes.io/hostname": node}} if node else {})
    cluster.apply(claim_template(name, *memory, **claim), pod(name, command, templates=[name], **spec))


def found(cluster, name):
    return {
        each["reason"]: f"{each['message']} {each['fix']}"
        for each in ask(cluster, "explain", name)["findings"]
    }


def expect(cluster, name, reason, *words):
    findings = found(cluster, name)
    assert list(findings) == [reason], findings
    assert all(word in findings[reason] for word in words), findings


def expect_refused(cluster, name, reason, *words):
    """The scheduler must agree that the pod cannot be placed."""
    cluster.wait_for_event(name, "FailedScheduling")
    expect(cluster, name, reason, *words)


def wait_for_nodes(cluster, *names):
    cluster.wait_for(lambda: all(cluster.get("Pod", name)["spec"].get("nodeName") for name in names), "nodes")


def simulate(cluster, *args):
    cluster.run(sys.executable, "-m", "sandbox.nvidia.control", "--root", "/run/nvidia/driver", *args)


def published(cluster):
    return {gpu.index: gpu for gpu in map(read_slice, cluster.api.items("ResourceSlice")) if gpu}


def test_pods_that_would_not_fit_an_idle_cluster(cluster):
    old = gpu_slice("old", 0, offers=[Mode.WHOLE, Mode.SM_SHARING], memoryEnforcement="mps")
    gpu = 'device.attributes["fractions.dra.internal"]'
    with nodes_without_kubelets(cluster, old, gpu_slice("kept", 0), gpu_slice("huge", 0, "140Gi")):
        taint = {"key": "team", "value": "vision", "effect": "NoSchedule"}
        cluster.api.patch("Node", "kept", {"spec": {"taints": [taint]}})
        start(cluster, "large", "100Gi", node="node-a")
        start(cluster, "many", "1Gi", "1Gi", node="huge")
        start(cluster, "unenforced", "1Gi", node="old")
        start(cluster, "intolerant", "1Gi", node="kept")
        start(cluster, "lost", "1Gi", node="nowhere")
        start(cluster, "picky", "1Gi", selector=f'{gpu}.productName.contains("B200")')
        start(cluster, "typo", "1Gi", selector=f'{gpu}.product == "H100"')
        start(cluster, "clever", "1Gi", selector=f"[100, 101].exists(i, i == {gpu}.index)")
        start(cluster, "classless", "1Gi", device_class="fraction-timeslicing")
        cluster.apply(pod("bare", templates=["absent"]))

        expect_refused(cluster, "large", "TooLarge", "100Gi", "78.1Gi")
        expect_refused(cluster, "many", "TooFewGpus", "2 devices", "1 suitable GPU, on huge")
        expect_refused(cluster, "unenforced", "CannotEnforce", "old", "r615", "sm-sharing")
        expect_refused(cluster, "intolerant", "TaintNotTolerated", "kept", "team=vision:NoSchedule")
        expect_refused(cluster, "lost", "NoNodeMatches")
        expect_refused(cluster, "picky", "NoGpuMatches", "H100")
        expect_refused(cluster, "typo", "SelectorFails", "reads product,")
        expect_refused(cluster, "clever", "Undecided", "cannot evaluate", "exists")
        expect_refused(cluster, "classless", "ClassMissing", "fraction-timeslicing", "fraction-time-slicing")
        expect(cluster, "bare", "TemplateMissing", "absent")


def test_pods_that_wait_for_others(cluster):
    slotted = gpu_slice("slotted", 0, "40000Mi", slots=2)
    with nodes_without_kubelets(cluster, gpu_slice("capped", 0, shares=1), slotted):
        start(cluster, "holder", "50Gi", "50Gi", selector=on_gpus(0, 1), node="node-a")
        start(cluster, "only", "1Gi", node="capped")
        start(cluster, "slot-1", "1Gi", node="slotted")
        start(cluster, "slot-2", "1Gi", node="slotted")
        wait_for_nodes(cluster, "holder", "only", "slot-1", "slot-2")
        start(cluster, "split", "40Gi", selector=on_gpus(0, 1), node="node-a")
        start(cluster, "full", "70Gi", selector=on_gpus(0, 1), node="node-a")
        start(
            cluster, "other", "1Gi", selector=on_gpus(0, 1), node="node-a", device_class="fraction-sm-sharing"
        )
        start(cluster, "second", "1Gi", node="capped")
        start(cluster, "slot-3", "1Gi", node="slotted")

        expect_refused(cluster, "split", "MemorySplit", "split across 2 GPUs", "28.1Gi", "does not help")
        expect_refused(cluster, "full", "NoRoom", "does not help")
        expect_refused(cluster, "other", "OtherMode", "run time-slicing", "does not help")
        expect_refused(cluster, "second", "SharesLimit", "GPU 0 of capped", "maxShares")
        expect_refused(cluster, "slot-3", "NoFreeSlot", "2 of 2")

        # The fix, taken at its word.
        start(cluster, "smaller", "28.1Gi", selector=on_gpus(0, 1), node="node-a")
        wait_for_nodes(cluster, "smaller")


def test_failures_on_the_node_and_an_eviction(cluster):
    simulate(cluster, "fail-limits", "2")
    try:
        start(cluster, "unprepared", "40Gi", selector=on_gpus(1), portionLimit="0.1")
        start(cluster, "unhooked", "1Gi", selector=on_gpus(2), spec={"restartPolicy": "Never"})
        hold = "test -e /dev/shm/ran && exec sleep 1000; touch /dev/shm/ran; exec gpu-alloc --hold 70Gi"
        start(cluster, "borrower", "10Gi", selector=on_gpus(0), memoryLimit="75Gi", command=hold)
        cluster.wait_for_log("borrower", "holding")
        start(cluster, "owner", "60Gi", selector=on_gpus(0), command=["gpu-alloc", "--hold", "50Gi"])

        cluster.wait_for_event("unprepared", "FailedPrepareDynamicResources")
        expect(cluster, "unprepared", "PrepareFailed", "8000Mi on this GPU, is below its 40960Mi")
        cluster.wait_for_phase("unhooked", phase="Failed")
        expect(cluster, "unhooked", "ContainerRefused", "cannot limit it to 1Gi")
    finally:
        simulate(cluster, "fail-limits", "2", "0")
    cluster.wait_for_event("borrower", "MemoryReclaimed")
    expect(cluster, "borrower", "MemoryReclaimed", "guaranteed 10Gi")

    owner = ask(cluster, "explain", "owner")
    ((got,),) = (request["got"] for request in owner["requests"])
    assert (got["index"], got["requestBytes"], got["limitBytes"]) == (0, 60 * GIB, 60 * GIB)
    assert (owner["node"], got["memoryEnforcement"], owner["findings"]) == ("node-a", "cgroup", [])


@pytest.fixture
def quick_recovery_and_no_burst(cluster):
    def change(args, *, burst):
        cluster.sandbox.reconfigure(args=args, time_sliced_burst=burst)
        # Only an idle GPU takes the new shape, and it is withdrawn meanwhile.
        cluster.wait_for(
            lambda: [gpu.burst == "all" for gpu in published(cluster).values()] == [burst] * 8,
            "the new shape",
        )

    before = cluster.sandbox.settings
    change({"plugin": ["--health-recovery-seconds=1"]}, burst=False)
    yield
    cluster.clear()
    change(before.args, burst=before.time_sliced_burst)


@pytest.mark.usefixtures("quick_recovery_and_no_burst")
def test_a_sick_gpu_and_a_capped_burst(cluster):
    start(cluster, "capped", "10Gi", selector=on_gpus(3), memoryLimit="20Gi")
    cluster.wait_for_event("capped", "BurstUnavailable")
    cluster.wait_for_phase("capped")
    expect(cluster, "capped", "BurstCapped", "10Gi", "time-sliced burst")

    simulate(cluster, "xid", "3", "79")
    try:
        cluster.wait_for(lambda: published(cluster)[3].fault, "the taint")
        start(cluster, "late", "1Gi", selector=on_gpus(3))
        expect_refused(cluster, "late", "GpuUnhealthy", "GPU 3 of node-a", "xid-79")
        assert "xid-79" in found(cluster, "capped")["GpuUnhealthy"]
        (sick,) = (gpu for gpu in ask(cluster, "status")["nodes"][0]["gpus"] if gpu["health"] != "ok")
        assert (sick["index"], sick["health"], sick["largestFitBytes"]) == (3, "xid-79", 0)
    finally:
        simulate(cluster, "recover", "3")
        cluster.wait_for(lambda: not published(cluster)[3].fault, "the GPU to recover")


def test_the_gate_is_off(cluster):
    def wait_for_gpus(*, fallback):
        cluster.restart("plugin")  # It would notice the gate only after minutes.
        cluster.wait_for(
            lambda: [gpu.fallback for gpu in published(cluster).values()] == [fallback] * 8, "the new shape"
        )

    gates = cluster.sandbox.settings.feature_gates
    cluster.sandbox.reconfigure(feature_gates={**gates, "DRAConsumableCapacity": False})
    try:
        wait_for_gpus(fallback=True)
        template = claim_template("slots", selector=on_gpus(0))
        template["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] = published(cluster)[0].slots
        cluster.apply(template, pod("first", templates=["slots"]))
        wait_for_nodes(cluster, "first")
        start(cluster, "small", selector=on_gpus(0))
        expect_refused(cluster, "small", "GateOff", "DRAConsumableCapacity", "Too few of them are free")
    finally:
        cluster.clear()
        cluster.sandbox.reconfigure(feature_gates=gates)
        wait_for_gpus(fallback=False)
