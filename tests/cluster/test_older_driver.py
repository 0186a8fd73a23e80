"""Driver r580: sm-sharing through legacy MPS, and nothing weaker than the slice says."""

import pytest

from dra_driver.names import Mode
from tests.cluster.harness import claim_template, container, pod
from tests.cluster.node import SM_SHARING, allocates, driver, leftovers, on_gpus, published, restarts, seen_by

HOLD = ["gpu-alloc", "--info", "--hold", "1Gi"]


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    return start_sandbox(driver=580, gpus="h100=2,l40s=1")


def compute_modes(cluster):
    return [gpu["compute_mode"] for gpu in driver(cluster).state()["gpus"]]


def test_sm_sharing_has_per_process_limits_and_the_gpu_is_put_back(cluster):
    assert {(gpu.enforcement, gpu.burst) for gpu in published(cluster).values()} == {("mps", "none")}
    options = {"device_class": SM_SHARING, "selector": on_gpus(0, 1)}
    cluster.apply(
        claim_template("two", "4Gi", "8Gi", computePercent=50, memoryLimit="16Gi", **options),
        claim_template("one", "4Gi", **options),
    )
    lifted = [{"name": "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "value": "0=70G"}]
    main = container(command=HOLD, claims=["two"], env=lifted, securityContext={"runAsUser": 4321})
    cluster.apply(
        pod("two", templates=["two"], containers=[main]),
        pod("root", HOLD, templates=["one"]),
        pod("two-claims", HOLD, templates=["one", "two"]),
    )
    assert cluster.wait_for_log("two", "holding").count("sms=66 mps=on") == 2
    assert "mps=on" in cluster.wait_for_log("root", "holding")
    (process,) = [each for each in driver(cluster).state()["processes"] if each["uid"] == 4321]
    assert sorted(process["pinned_limits"].values()) == [4 << 30, 8 << 30]
    assert allocates(cluster, "two", "3Gi")
    cluster.exec("two", "touch /dev/shm/as-the-daemon-sees-it")
    assert cluster.path("/dev/shm/as-the-daemon-sees-it").exists()
    assert not allocates(cluster, "two", "5Gi")
    assert "driver r615" in cluster.wait_for_event("two", "BurstUnavailable")
    assert "two sm-sharing claims" in cluster.wait_for_event("two-claims", "ContainerRefused")

    assert compute_modes(cluster) == ["EXCLUSIVE_PROCESS", "EXCLUSIVE_PROCESS", "DEFAULT"]
    around_mps = cluster.exec("root", "CUDA_MPS_PIPE_DIRECTORY=/nowhere gpu-alloc 5Gi", check=False)
    assert "DEVICE_UNAVAILABLE" in around_mps.stderr

    cluster.run("kill", "-9", str(driver(cluster).state()["mps"][0]["pid"]))
    cluster.wait_for(lambda: restarts(cluster, "root") == 1, "a restart after the daemon's death")
    assert "mps=on" in cluster.wait_for_log("root", "holding")

    cluster.restart("plugin")
    cluster.clear()
    assert compute_modes(cluster) == ["DEFAULT"] * 3
    assert leftovers(cluster) == []


def test_time_slicing_waits_until_the_administrator_accepts_no_enforcement(cluster):
    cluster.apply(
        claim_template("sliced", "4Gi", selector=on_gpus(2)), pod("sliced", HOLD, templates=["sliced"])
    )
    cluster.wait_for_event("sliced", "FailedScheduling")
    assert [Mode.TIME_SLICING in gpu.offers for gpu in published(cluster).values()] == [False] * 3

    cluster.configure("plugin", args=["--allow-unenforced"])
    assert next(iter(seen_by(cluster, "sliced").values())) > 40000
    assert {gpu.enforcement for gpu in published(cluster).values()} == {"none"}
