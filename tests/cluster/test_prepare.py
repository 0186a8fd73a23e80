"""Prepare and unprepare, called as a kubelet would call them, and as only a broken cluster would."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from dra_driver.names import DRIVER
from kubelet_plugin.rpc import dra_pb2
from tests.cluster.harness import PLUGIN_URL, claim_template, container, pod
from tests.cluster.kubelet import Kubelet, allocate, config, result
from tests.cluster.node import SM_SHARING, allocates, driver, leftovers, on_gpus, published, restarts, seen_by

HOLD = ["gpu-alloc", "--hold"]


@pytest.fixture
def gpus(cluster):
    return published(cluster)


@pytest.fixture
def kubelet(cluster):
    return Kubelet(cluster.sandbox)


@pytest.fixture
def claim(cluster, kubelet):
    made = []

    def make(*results, **options):
        made.append(allocate(cluster.api, cluster.namespace, f"claim-{len(made)}", *results, **options))
        return made[-1]

    yield make
    assert [answer.error for answer in kubelet.unprepare(*made)] == [""] * len(made)
    cluster.clear()
    cluster.wait_for(lambda: leftovers(cluster) == [], "the node to be empty")


@contextmanager
def mounted_over(cluster, path, *options):
    cluster.run("mkdir", "-p", path)
    cluster.run("mount", *options, path)
    try:
        yield
    finally:
        cluster.run("umount", path)


def test_each_claim_gets_its_own_answer_and_the_same_one_again(cluster, kubelet, claim, gpus):
    foreign = {"request": "nic", "driver": "nic.example.com", "pool": "p", "device": "d"}
    good = claim(
        result(gpus[0], "4Gi"), foreign, configs=[config("FromClaim", driver="nic.example.com", mtu=9000)]
    )
    bad = {
        "has no field 'memorylimit': did you mean memoryLimit": claim(
            result(gpus[0], "4Gi"), configs=[config("FromClaim", memorylimit="8Gi")]
        ),
        "-1Gi is not between": claim(result(gpus[0], "-1Gi")),
        "was deleted and made again": dra_pb2.Claim(namespace=good.namespace, name=good.name, uid="0-other"),
        "not found": dra_pb2.Claim(namespace=good.namespace, name="absent", uid="1-absent"),
        "is not a claim UID": dra_pb2.Claim(namespace=good.namespace, name=good.name, uid="../../escape"),
    }
    first, *refusals = kubelet.prepare(good, *bad.values())
    assert [text for text, answer in zip(bad, refusals, strict=True) if text not in answer.error] == []
    (device,) = first.devices
    assert (list(device.request_names), device.device_name) == (["gpu"], gpus[0].name)
    assert sorted(leftovers(cluster)) == [f"{good.uid}.json", f"{DRIVER}-claim-{good.uid}.json"]

    for spec in cluster.path("/run/cdi").glob("*.json"):
        spec.unlink()
    assert kubelet.prepare(good) == [first]
    cluster.restart("plugin")
    assert kubelet.prepare(good) == [first]
    specs = [json.loads(path.read_text()) for path in cluster.path("/run/cdi").glob("*.json")]
    defined = {f"{spec['kind']}={each['name']}" for spec in specs for each in spec["devices"]}
    assert defined == set(device.cdi_device_ids)
    assert "apply-cuda-memory-limits" not in json.dumps(specs)

    # A container's restart needs it too, and no prepare comes before that.
    (node_wide := cluster.path(f"/run/cdi/{DRIVER}-driver.json")).unlink()
    cluster.wait_for(node_wide.exists, "the node's CDI spec to return")


def test_concurrent_prepares_never_overbook_a_gpu(kubelet, claim, gpus):
    claims = [claim(result(gpus[1], "20000Mi")) for _ in range(8)]
    with ThreadPoolExecutor(16) as pool:
        answers = [answer for (answer,) in pool.map(kubelet.prepare, claims * 2)]
    assert answers[:8] == answers[8:]
    assert sum(not answer.error for answer in answers[:8]) == 4
    assert all("has 0 free" in answer.error for answer in answers if answer.error)


def test_a_claim_whose_second_gpu_fails_leaves_nothing_and_works_once_that_is_mended(
    cluster, kubelet, claim, gpus
):
    minor = driver(cluster).state()["gpus"][3]["minor"]
    node = cluster.path(f"/run/nvidia/driver/dev/nvidia{minor}")
    both = claim(result(gpus[2], "4Gi", "a"), result(gpus[3], "4Gi", "b"), mode="sm-sharing")
    node.rename(node.with_name("hidden"))
    try:
        cluster.restart("plugin")
        (answer,) = kubelet.prepare(both)
    finally:
        node.with_name("hidden").rename(node)
    assert f"no /dev/nvidia{minor}" in answer.error
    assert leftovers(cluster) == []
    (answer,) = kubelet.prepare(both)
    assert len(answer.devices) == 2

    cluster.delete("ResourceClaim", both.name)
    cluster.stop("apiserver")
    try:
        assert [kubelet.unprepare(both)[0].error for _ in range(2)] == ["", ""]
        assert leftovers(cluster) == []
    finally:
        cluster.start("apiserver")


def test_a_full_disk_or_a_read_only_directory_is_named(cluster, kubelet, claim, gpus):
    one = claim(result(gpus[0], "4Gi"))
    with mounted_over(cluster, "/run/gpufrac/claims", "-t", "tmpfs", "-o", "size=4k", "tmpfs"):
        cluster.path("/run/gpufrac/claims/filler").write_bytes(bytes(4096))
        assert "No space left on device" in kubelet.prepare(one)[0].error
        assert leftovers(cluster) == ["filler"]
    with mounted_over(cluster, "/run/cdi", "-o", "bind,ro", "/run/cdi"):
        assert "Read-only file system" in kubelet.prepare(one)[0].error
        assert leftovers(cluster) == []
    assert kubelet.prepare(one)[0].error == ""


def test_a_prepare_that_outlasts_the_kubelets_patience_leaves_nothing(cluster, kubelet, claim, gpus):
    one = claim(result(gpus[0], "4Gi"), mode="sm-sharing")
    stalling = cluster.sandbox.popen(
        ["flock", "/run/gpufrac/mps/lock", "-c", "echo; read line"], stdin=-1, stdout=-1
    )
    with stalling, ThreadPoolExecutor(1) as pool:
        stalling.stdout.readline()
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            kubelet.prepare(one, timeout=2)
        assert f"{one.uid}.json" in leftovers(cluster)
        unpreparing = pool.submit(kubelet.unprepare, one)
        stalling.stdin.close()
        assert unpreparing.result()[0].error == ""
    assert leftovers(cluster) == []


def test_a_gpu_that_hangs_holds_up_no_other(cluster):
    cluster.apply(*(claim_template(f"on-{index}", "4Gi", selector=on_gpus(index)) for index in (4, 5)))
    driver(cluster).hang(4)
    try:
        cluster.apply(pod("held", HOLD, templates=["on-4"]))
        cluster.wait_for(lambda: driver(cluster).state()["blocked_calls"], "a call to hang")
        cluster.restart("kubelet")
        cluster.apply(pod("free", HOLD, templates=["on-5"]))
        assert list(seen_by(cluster, "free").values()) == [4096]
        assert len(driver(cluster).state()["processes"]) == 1
        cluster.configure("plugin", args=["--health-recovery-seconds=1"])
        assert len(driver(cluster).state()["processes"]) == 1
    finally:
        driver(cluster).hang(4, False)
    cluster.wait_for(lambda: len(driver(cluster).state()["processes"]) == 2, "the held pod to start")
    assert list(seen_by(cluster, "held").values()) == [4096]
    cluster.wait_for(lambda: (gpu := published(cluster).get(4)) and not gpu.fault, "the GPU to recover")


def test_a_claim_is_kept_while_a_container_runs_on_it_whatever_the_kubelet_says(cluster, kubelet):
    cluster.apply(
        claim_template("small", "4Gi", device_class=SM_SHARING), pod("one", HOLD, templates=["small"])
    )
    seen_by(cluster, "one")
    before = leftovers(cluster)
    (claim,) = (each["metadata"] for each in cluster.items("ResourceClaim"))
    (answer,) = kubelet.unprepare(dra_pb2.Claim(**{key: claim[key] for key in ("namespace", "name", "uid")}))
    assert (answer.error, leftovers(cluster)) == ("", before)
    assert "mps=on" in cluster.exec("one", "gpu-alloc --info").stdout


def test_pods_end_while_the_driver_is_broken_and_their_shares_are_free_afterwards(cluster):
    cluster.apply(claim_template("most", "60Gi", selector=on_gpus(0)), pod("old", HOLD, templates=["most"]))
    seen_by(cluster, "old")
    (library,) = cluster.path("/run/nvidia/driver").glob("usr/lib/*/libnvidia-ml.so.1")
    cluster.stop("plugin")
    library.rename(library.with_name("hidden"))
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(cluster.start, "plugin")
        try:
            cluster.wait_for(lambda: not published(cluster), "the GPUs to be withdrawn")
            cluster.delete("Pod", "old")
        finally:
            library.with_name("hidden").rename(library)
        starting.result()

    cluster.apply(pod("new", HOLD, templates=["most"]))
    assert list(seen_by(cluster, "new").values()) == [61440]


def test_a_force_deleted_pods_share_is_given_out_only_once_it_has_stopped(cluster):
    cluster.apply(claim_template("most", "60Gi", selector=on_gpus(6)))
    lingering = "trap 'sleep 5; exit' TERM; gpu-alloc --hold 59Gi & wait"
    cluster.apply(pod("old", lingering, templates=["most"], terminationGracePeriodSeconds=10))
    seen_by(cluster, "old")
    cluster.apply(pod("new", [*HOLD, "59Gi"], templates=["most"], restartPolicy="Never"))

    cluster.delete("Pod", "old", wait=False)
    cluster.api.delete("Pod", "old", cluster.namespace, grace=0)
    assert list(seen_by(cluster, "new").values()) == [61440]
    assert not [event for event in cluster.events("new") if "FailedPrepare" in event]


@pytest.mark.parametrize("harm", ["damaged", "lost"])
def test_limits_and_accounting_hold_when_all_that_is_stored_is(cluster, kubelet, claim, gpus, harm):
    script = "gpu-alloc --hold & until [ -e /tmp/stop ]; do sleep 0.1; done"
    cluster.apply(claim_template("most", "60Gi", selector=on_gpus(7), device_class=SM_SHARING))
    cluster.apply(pod("one", templates=["most"], containers=[container("app", script, claims=["most"])]))
    seen_by(cluster, "one")

    cluster.stop("plugin")
    plugin_dir = cluster.path(f"/var/lib/kubelet/plugins/{DRIVER}")
    stored = [*cluster.path("/run/gpufrac/claims").iterdir(), *cluster.path("/run/cdi").iterdir()]
    for path in [*stored, *filter(lambda path: path.is_file(), plugin_dir.iterdir())]:
        path.write_bytes(b'{"format": 1, "uid') if harm == "damaged" else path.unlink()
    shutil.rmtree(cluster.path("/run/gpufrac/mps/namespaces"))
    cluster.start("plugin")

    series = 'gpufrac_container_memory_limit_bytes{UUID="%s",container="app"' % gpus[7].uuid  # noqa: UP031
    cluster.wait_for(
        lambda: series in cluster.http_get(f"{PLUGIN_URL}/metrics").text, "the claim to be known"
    )
    assert not allocates(cluster, "one", "60Gi")
    assert (
        "free, less than 30720Mi"
        in kubelet.prepare(claim(result(gpus[7], "30Gi"), mode="sm-sharing"))[0].error
    )
    cluster.exec("one", "touch /tmp/stop", check=False)
    cluster.wait_for(lambda: restarts(cluster, "one") == 1, "a restart")
    assert list(seen_by(cluster, "one").values()) == [61440]
