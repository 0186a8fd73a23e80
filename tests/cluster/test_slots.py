"""A cluster with neither consumable capacity nor DRA's extended resources, and then the first turned on."""

import pytest

from sandbox.api import ApiError
from tests.cluster.harness import Cluster, claim_template, container, pod
from tests.cluster.node import allocates, published, restarts, seen_by
from tests.controller.translation.samples import long

HOLD = ["gpu-alloc", "--info", "--hold"]
SM_SHARING = {long("main", "compute.mode"): "sm-sharing"}
POLICY = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, devices: [2], replicas: 4}]}}"


@pytest.fixture
def cluster(start_sandbox, tmp_path):
    """With no clearing up, since the sandbox goes with its one test."""
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    sandbox = start_sandbox(
        crun=True,
        gpus="h100=1,l40s=2",
        feature_gates={"DRAConsumableCapacity": False, "DRAExtendedResource": False},
        args={name: [f"--policy={policy}"] for name in ("plugin", "controller")},
    )
    return Cluster(sandbox)


def annotated(name, annotations):
    return pod(name, HOLD, annotations=annotations)


def test_annotated_pods_run_on_slots_until_the_gate_is_turned_on(cluster):
    h100, l40s, reserved = (gpu.uuid for _, gpu in sorted(published(cluster).items()))
    with pytest.raises(ApiError, match=r"2 distinct GPUs.*DRAConsumableCapacity"):
        cluster.apply(annotated("two", {"gpu-memory": "1000", "gpu-fraction-num-devices": "2"}))
    with pytest.raises(ApiError, match="would get one slot whatever it asked for"):
        cluster.apply(claim_template("by-hand", "30Gi"))

    # A burst outruns the computeMode attribute. Any slot would suit either pod.
    rivals = {"sliced": {}, "spatial": SM_SHARING}
    cluster.apply(*(annotated(name, {"gpu-memory": "1000"} | mode) for name, mode in rivals.items()))
    assert {uuid for name in rivals for uuid in seen_by(cluster, name)} == {h100, l40s}
    cluster.apply(annotated("all", {"gpu-memory": "80000"}))
    cluster.wait_for_event("all", "cannot allocate all claims")
    cluster.delete("Pod", *rivals)
    assert seen_by(cluster, "all") == {h100: 80000}
    cluster.delete("Pod", "all")

    # Only the H100 can hold the first, so the other mode must go to the L40S.
    cluster.apply(annotated("big", {"gpu-memory": "45000", "gpu-memory.limit": "70Gi"}))
    assert seen_by(cluster, "big") == {h100: 5 * 10000}
    cluster.apply(
        annotated("portion", {"gpu-fraction": "0.3"} | SM_SHARING),
        annotated("size", {"gpu-memory": "6000"} | SM_SHARING),
        pod("named", containers=[container(command=HOLD, resources={"limits": {"nvidia.com/gpu": 2}})]),
    )
    assert seen_by(cluster, "portion") == {l40s: 3 * 5550}
    assert seen_by(cluster, "size") == {l40s: 2 * 5550}
    assert seen_by(cluster, "named") == {reserved: 2 * 11100}
    assert "sms=42 mps=on" in cluster.logs("portion")
    assert allocates(cluster, "big", "48000Mi")
    assert not allocates(cluster, "big", "51000Mi")

    # Each GPU has three free slots: not enough for one pod, and never in the other GPU's mode.
    cluster.apply(annotated("half", {"gpu-fraction": "0.5"}))
    cluster.wait_for_event("half", "cannot allocate all claims")
    cluster.delete("Pod", "half")
    cluster.apply(annotated("quarter-1", {"gpu-fraction": "0.25"}))
    assert seen_by(cluster, "quarter-1") == {h100: 2 * 10000}
    cluster.apply(annotated("quarter-2", {"gpu-fraction": "0.25"}))
    cluster.wait_for_event("quarter-2", "cannot allocate all claims")
    cluster.delete("Pod", "quarter-2", "quarter-1")

    cluster.sandbox.reconfigure(feature_gates={"DRAConsumableCapacity": True, "DRAExtendedResource": False})
    cluster.wait_for(
        lambda: cluster.apply(claim_template("by-hand", "30Gi")), "claims by hand to be admitted"
    )
    assert [gpu.slots for _, gpu in sorted(published(cluster).items())] == [8, 8, 4]
    # Admitted while every GPU is in slots, it must be able to take the first that changes.
    cluster.apply(annotated("waiting", {"gpu-memory": "40000", "gpu-memory.limit": "42000Mi"}))
    cluster.delete("Pod", "portion", "size")
    assert seen_by(cluster, "waiting") == {l40s: 42000}
    assert [gpu.slots for _, gpu in sorted(published(cluster).items())] == [8, None, 4]

    cluster.apply(annotated("exact", {"gpu-memory": "4000"}))
    assert seen_by(cluster, "exact") == {l40s: 4000}
    cluster.apply(annotated("rounded", {"gpu-memory": "15000"}))
    assert seen_by(cluster, "rounded") == {h100: 2 * 10000}
    assert restarts(cluster, "big") == 0
    assert not allocates(cluster, "big", "51000Mi")
