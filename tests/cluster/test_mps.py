"""sm-sharing and burst, and what happens to their containers when MPS or a neighbour takes the GPU away."""

import re

import pytest

from dra_driver.names import SPARE_ATTRIBUTE, Mode
from dra_driver.shares import allocation_of, read_grants
from tests.cluster.harness import claim_template, pod
from tests.cluster.node import (
    SM_SHARING,
    TIME_SLICING,
    allocates,
    driver,
    leftovers,
    on_gpus,
    published,
    restarts,
    seen_by,
)

HOLD = ["gpu-alloc", "--info", "--hold", "1Gi"]
H100_SMS = 132


def shared(name, *memory, **options):
    return claim_template(name, *memory, device_class=SM_SHARING, **options)


def sms(cluster, name):
    """The SM count on each GPU, where MPS is on."""
    return [int(count) for count in re.findall(r"sms=(\d+) mps=on", cluster.wait_for_log(name, "holding"))]


def daemon(cluster):
    return next(iter(driver(cluster).state()["mps"]), None)


def working_clients(cluster):
    return [each for each in driver(cluster).state()["processes"] if each["mps_server"] and not each["error"]]


def spare_memory(cluster):
    devices = (
        device for each in cluster.api.items("ResourceSlice") for device in each["spec"].get("devices", ())
    )
    return [spare["int"] for device in devices if (spare := device["attributes"].get(SPARE_ATTRIBUTE))]


def subrequests_met(cluster, name):
    claims = (each for each in cluster.items("ResourceClaim") if each["metadata"]["name"].startswith(name))
    return [grant.request for claim in claims for grant in read_grants(allocation_of(claim))]


def test_each_claim_has_its_own_namespace_and_ceiling(cluster):
    cluster.apply(
        shared("half", "4Gi", "6Gi", selector=on_gpus(0, 1), computePercent=50),
        shared("all", "4Gi", selector=on_gpus(0)),
        claim_template("sliced", "4Gi", selector=on_gpus(2)),
        pod("half", HOLD, templates=["half"], securityContext={"runAsUser": 4321}),
        pod("all", HOLD, templates=["all"]),
        pod("sliced", HOLD, templates=["sliced"]),
        pod("two-claims", HOLD, templates=["half", "all"]),
    )
    assert sms(cluster, "half") == [H100_SMS // 2] * 2
    assert sorted(seen_by(cluster, "half").values()) == [4096, 6144]
    assert sms(cluster, "all") == [H100_SMS]
    assert "mps=off" in cluster.wait_for_log("sliced", "holding")
    assert len({each["mps_namespace"] for each in working_clients(cluster)}) == 2
    assert cluster.exec("all", "ls /run/nvidia-mps").stdout.split() == ["control"]
    raised = cluster.exec("half", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100 gpu-alloc --info").stdout
    assert f"sms={H100_SMS // 2} " in raised
    assert "put its requests in one claim" in cluster.wait_for_event("two-claims", "ContainerRefused")
    modes = [published(cluster)[index].mode for index in range(4)]
    assert modes == [Mode.SM_SHARING, Mode.SM_SHARING, Mode.TIME_SLICING, None]

    cluster.clear()
    cluster.wait_for(lambda: leftovers(cluster) == [], "the node to be empty")
    assert [list(server["namespaces"]) for server in daemon(cluster)["servers"]] in ([], [["default"]])


def test_an_idle_gpu_takes_each_mode_in_turn(cluster):
    for name, template, mode in (
        ("sliced", claim_template("sliced", "4Gi", selector=on_gpus(7)), Mode.TIME_SLICING),
        ("shared", shared("shared", "4Gi", selector=on_gpus(7)), Mode.SM_SHARING),
        ("whole", claim_template("whole", device_class="whole-device", selector=on_gpus(7)), Mode.WHOLE),
    ):
        cluster.apply(template, pod(name, HOLD, templates=[name]))
        assert ("mps=on" in cluster.wait_for_log(name, "holding")) == (mode is Mode.SM_SHARING)
        assert published(cluster)[7].mode is mode
        cluster.delete("Pod", name)
        cluster.wait_for(lambda: published(cluster)[7].mode is None, "the GPU to be idle")


@pytest.mark.parametrize("device_class", [TIME_SLICING, SM_SHARING])
def test_a_borrower_grows_to_its_limit_and_gives_way_to_a_neighbour(cluster, device_class):
    four = {"device_class": device_class, "selector": on_gpus(0, 1, 2, 3)}
    script = "gpu-alloc 61Gi; echo beyond the limit: $?; gpu-alloc --hold 55Gi; gpu-alloc --hold 39Gi"
    cluster.apply(
        claim_template("burst", *["40Gi"] * 4, memoryLimit="60Gi", **four),
        claim_template("neighbour", "30Gi", **four),
        pod("borrower", script, templates=["burst"]),
    )
    assert list(seen_by(cluster, "borrower").values()) == [61440] * 4
    assert "beyond the limit: 2" in cluster.logs("borrower")
    (process,) = driver(cluster).state()["processes"]
    assert [size >> 30 for size in process["memory"].values()] == [55] * 4

    # A pod that could go elsewhere does, although packing would put it on a GPU that is in use.
    cluster.wait_for(
        lambda: spare_memory(cluster) == [80000 - 56 * 1024] * 4, "the slices to show the borrower"
    )
    cluster.apply(
        claim_template("anywhere", "30Gi", device_class=device_class),
        pod("bystander", templates=["anywhere"]),
    )
    assert cluster.wait_for(lambda: subrequests_met(cluster, "bystander"), "its GPU") == ["gpu-0/idle"]

    cluster.apply(pod("neighbour", ["gpu-alloc", "--hold", "29Gi"], templates=["neighbour"]))
    assert list(seen_by(cluster, "neighbour").values()) == [30720]
    assert "above its guaranteed 40Gi" in cluster.wait_for_event("borrower", "MemoryReclaimed")
    cluster.wait_for(lambda: restarts(cluster, "borrower") == 1, "the borrower to restart")
    cluster.wait_for_log("borrower", "holding")
    assert restarts(cluster, "neighbour") == 0
    cluster.wait_for(lambda: not spare_memory(cluster), "the slices to show no borrower")


def test_the_administrator_can_keep_evicted_containers_and_withhold_time_sliced_burst(cluster):
    cluster.apply(claim_template("sliced", "4Gi", selector=on_gpus(1), portionLimit="0.5"))
    cluster.apply(pod("before", HOLD, templates=["sliced"]))
    assert list(seen_by(cluster, "before").values()) == [40000]

    cluster.configure("plugin", args=["--no-restart-evicted", "--no-time-sliced-burst"])
    cluster.wait_for(lambda: (gpu := published(cluster).get(2)) and gpu.burst == "sm-sharing", "less burst")
    assert published(cluster)[1].burst == "all"
    cluster.apply(
        claim_template("capped", "4Gi", selector=on_gpus(2), memoryLimit="8Gi"),
        shared("burst", "10Gi", selector=on_gpus(0), memoryLimit="1Ti"),
        shared("neighbour", "60Gi", selector=on_gpus(0)),
        pod("capped", HOLD, templates=["capped"]),
        pod("borrower", ["gpu-alloc", "--hold", "70Gi"], templates=["burst"]),
    )
    assert list(seen_by(cluster, "capped").values()) == [4096]
    assert "has not turned on time-sliced burst" in cluster.wait_for_event("capped", "BurstUnavailable")
    assert cluster.exec("capped", "ls /run/nvidia-mps", check=False).returncode != 0
    assert list(seen_by(cluster, "borrower").values()) == [80000]

    cluster.apply(pod("neighbour", ["gpu-alloc", "--hold", "59Gi"], templates=["neighbour"]))
    assert "It must restart" in cluster.wait_for_event("borrower", "MemoryReclaimed")
    assert allocates(cluster, "borrower", "1Gi")
    assert restarts(cluster, "borrower") == 0


def test_clients_outlive_the_plugin_and_come_back_after_the_daemon(cluster):
    cluster.apply(shared("half", "4Gi", selector=on_gpus(0), computePercent=50))
    cluster.apply(
        claim_template("sliced", "4Gi", selector=on_gpus(1)), pod("sliced", HOLD, templates=["sliced"])
    )
    cluster.apply(pod("a", HOLD, templates=["half"]), pod("b", HOLD, templates=["half"]))
    cluster.apply(pod("quiet", templates=["half"]))
    assert sms(cluster, "a") == sms(cluster, "b") == [66]
    seen_by(cluster, "sliced")
    cluster.wait_for_phase("quiet")
    first, clients = daemon(cluster), working_clients(cluster)

    cluster.restart("plugin")
    assert allocates(cluster, "a", "1Gi")
    assert (daemon(cluster), working_clients(cluster)) == (first, clients)

    cluster.run("kill", "-9", str(first["pid"]))
    for name in ("a", "b"):
        cluster.wait_for_event(name, "MpsLost")
        cluster.wait_for(lambda name=name: restarts(cluster, name) == 1, f"{name} to restart")
        assert sms(cluster, name) == [66]
        assert not allocates(cluster, name, "3Gi")
    assert daemon(cluster)["pid"] != first["pid"]
    assert "sms=66 mps=on" in cluster.exec("quiet", "gpu-alloc --info").stdout
    assert restarts(cluster, "quiet") == restarts(cluster, "sliced") == 0

    cluster.delete("Pod", "a", "b")
    (server,) = daemon(cluster)["servers"]
    cluster.run("kill", "-9", str(server["pid"]))
    cluster.wait_for(
        lambda: "sms=66 mps=on" in cluster.exec("quiet", "gpu-alloc --info", check=False).stdout,
        "a new server for the container that is still running",
    )

    cluster.apply(claim_template("burst", "4Gi", "4Gi", selector=on_gpus(1, 2), memoryLimit="8Gi"))
    cluster.apply(pod("c", HOLD, templates=["half"]), pod("burst", HOLD, templates=["burst"]))
    assert sms(cluster, "c") == [66]
    assert list(seen_by(cluster, "burst").values()) == [4096, 4096]
    assert "started before the current MPS daemon" in cluster.wait_for_event("burst", "BurstUnavailable")


def test_a_fault_restarts_its_gpus_clients_and_nothing_starts_without_mps(cluster):
    for index, name in enumerate(("hit", "spared")):
        cluster.apply(shared(name, "4Gi", selector=on_gpus(index)), pod(name, HOLD, templates=[name]))
    assert sms(cluster, "hit") == sms(cluster, "spared") == [H100_SMS]

    supervisor = str(cluster.sandbox.pids()["mps"])
    cluster.run("kill", "-STOP", supervisor)
    cluster.wait_for(lambda: "supervisor does not answer" in cluster.component_log("plugin"), "a timeout")
    cluster.run("kill", "-CONT", supervisor)
    assert not [event for event in cluster.events() if "MpsLost" in event]

    driver(cluster).fault_server("shared", gpu=0)
    assert "server faulted" in cluster.wait_for_event("hit", "MpsLost")
    cluster.wait_for(lambda: len(working_clients(cluster)) == 2, "both to work again")
    assert restarts(cluster, "spared") == 0

    cluster.stop("mps")
    whole = claim_template("whole", device_class="whole-device")
    cluster.apply(whole, pod("whole", HOLD, templates=["whole"]))
    assert "`gpufrac mps`, is not running" in cluster.wait_for_event("spared", "ContainerRefused")
    cluster.wait_for_log("whole", "holding")
    cluster.wait_for(lambda: len(driver(cluster).state()["processes"]) == 1, "only the whole GPU's user")
    cluster.start("mps")
    cluster.wait_for(lambda: len(working_clients(cluster)) == 2, "both to work again")
