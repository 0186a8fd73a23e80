"""A node with every kind of GPU that needs care, on the backend whose soft limits leak."""

import pytest

from dra_driver.sizes import GIB, MIB
from tests.cluster.harness import claim_template, pod
from tests.cluster.node import SM_SHARING, allocates, limits, published, seen_by


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    return start_sandbox(gpus="h100-mig=1,gb10=1,l40s=1", memory_backend="dmem", controller_replicas=1)


def test_the_usable_gpu_limits_a_container_with_no_soft_limit_and_no_burst(cluster):
    (gpu,) = published(cluster).values()
    assert (gpu.index, gpu.memory, gpu.enforcement, gpu.burst) == (2, 44400 * MIB, "cgroup", "none")
    log = cluster.component_log("plugin")
    assert "leaving out GPU 0: MIG is enabled" in log
    assert "leaving out GPU 1: it has unified memory" in log

    cluster.apply(claim_template("burst", "4Gi", device_class=SM_SHARING, memoryLimit="8Gi"))
    cluster.apply(pod("one", ["gpu-alloc", "--hold"], templates=["burst"]))
    assert seen_by(cluster, "one") == {gpu.uuid: 4096}
    assert not allocates(cluster, "one", "4Gi")
    assert [(limit["soft"], limit["hard"]) for limit in limits(cluster)] == [(0, 4 * GIB)]
    assert "dmem" in cluster.wait_for_event("one", "BurstUnavailable")
