"""Limits hold, and pods come back, when the plugin, the kubelet or the node goes away."""

import time

import pytest

from tests.cluster.harness import claim_template, pod
from tests.cluster.node import SM_SHARING, allocates, driver, leftovers, restarts, seen_by, slices

pytestmark = pytest.mark.runc

HOLD = ["gpu-alloc", "--hold", "2Gi"]


def test_a_container_does_not_restart_without_the_plugin(cluster):
    script = "gpu-alloc --hold & until [ -e /tmp/stop ]; do sleep 0.1; done"
    cluster.apply(claim_template("small", "4Gi"), pod("one", script, templates=["small"]))
    seen_by(cluster, "one")

    cluster.stop("plugin")
    assert not allocates(cluster, "one", "4Gi")
    cluster.exec("one", "touch /tmp/stop", check=False)
    cluster.wait_for_event("one", "did not answer within 30 s")
    assert driver(cluster).state()["processes"] == []

    cluster.start("plugin")
    cluster.wait_for(lambda: driver(cluster).state()["processes"], "the container to use its GPU")
    assert list(seen_by(cluster, "one").values()) == [4096]
    assert not allocates(cluster, "one", "4Gi")
    cluster.clear()
    cluster.wait_for(lambda: leftovers(cluster) == [], "the restarted plugin to clean up")


def test_pods_run_again_with_their_limits_after_a_reboot(cluster):
    cluster.apply(claim_template("sliced", "4Gi"), claim_template("shared", "6Gi", device_class=SM_SHARING))
    cluster.apply(*(pod(name, HOLD, templates=[name]) for name in ("sliced", "shared")))
    before = {name: seen_by(cluster, name) for name in ("sliced", "shared")}

    cluster.restart("node")
    cluster.wait_for(lambda: len(driver(cluster).state()["processes"]) == 2, "both pods to use their GPUs")
    for name, view in before.items():
        cluster.wait_for(lambda name=name: restarts(cluster, name) >= 1, f"{name} to show its restart")
        assert seen_by(cluster, name) == view
        assert not allocates(cluster, name, "4Gi")
    assert "mps=on" in cluster.exec("shared", "gpu-alloc --info").stdout


def test_slices_return_after_the_kubelet_wipes_them_and_are_otherwise_left_alone(cluster):
    def versions():
        return {each["metadata"]["uid"]: each["metadata"]["resourceVersion"] for each in slices(cluster)}

    def idle():
        found = slices(cluster)
        return len(found) == 8 and all("'idle'" in str(each["spec"]) for each in found) and versions()

    before = cluster.wait_for(idle, "eight idle GPUs")
    node = cluster.api.get("Node", "node-a")["metadata"]
    assert {each["metadata"]["ownerReferences"][0]["uid"] for each in slices(cluster)} == {node["uid"]}
    cluster.restart("plugin")
    time.sleep(2)  # Long enough for a needless write, of which there is nothing to wait for.
    assert versions() == before

    cluster.restart("kubelet")
    cluster.wait_for(lambda: len(now := versions()) == 8 and not now.keys() & before.keys(), "new slices")
    cluster.apply(claim_template("small", "4Gi"), pod("one", HOLD, templates=["small"]))
    assert list(seen_by(cluster, "one").values()) == [4096]
