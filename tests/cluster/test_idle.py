"""Idle shares, from the driver's samples to the metrics, `top` and the claims' status."""

import time

import pytest

from dra_driver.cluster.idle_timeouts import IDLE_TIMEOUT_ANNOTATION
from dra_driver.cluster.snapshot import assemble, read_shares
from dra_driver.sizes import GIB
from tests.cluster.asking import ask, gpufrac
from tests.cluster.harness import claim_template, pod
from tests.cluster.node import SM_SHARING, on_gpus


@pytest.fixture
def quick_plugin(cluster):
    cluster.configure("plugin", args=["--idle-after-seconds=1"])
    yield
    cluster.configure("plugin", args=[])


def idle_since(cluster):
    shares = [share for claim in cluster.items("ResourceClaim") for share in read_shares(claim)]
    assembled = (share for node in assemble([], [], shares) for gpu in node.gpus for share in gpu.shares)
    return {share.holder: since for share in assembled if (since := share.idle_since(time.time()))}


def test_idle_shares_are_found_and_any_use_resets_them(cluster, quick_plugin):
    idle, busy = "exec gpu-alloc --idle 1Gi", "exec gpu-alloc --hold 1Gi"
    cluster.apply(
        claim_template("sliced", "30Gi", selector=on_gpus(0)),
        claim_template("mps", "4Gi", device_class=SM_SHARING, selector=on_gpus(1)),
        claim_template("whole", None, device_class="whole-device", selector=on_gpus(2)),
        pod("notebook", idle, templates=["sliced"]),
        pod("trainer", busy, templates=["sliced"]),
        pod("client", idle, templates=["mps"]),
        pod("other-client", busy, templates=["mps"]),
        pod("hoarder", idle, templates=["whole"]),
    )
    for name in cluster.phases():
        cluster.wait_for_log(name, "holding")
    began = time.time()

    def settled():
        rows = ask(cluster, "top")["containers"]
        seconds = {row["pod"]: row["idleSeconds"] for row in rows}
        others = [seconds[name] for name in ("trainer", "client", "other-client")]
        return others == [0, None, 0] and seconds["notebook"] and seconds["hoarder"] and rows

    rows = cluster.wait_for(settled, "a reading of every share")
    held = sum(row["requestBytes"] for row in rows if row["idleSeconds"])
    listed = gpufrac(cluster, "top", "-n", cluster.namespace, "--idle", "1s").stdout
    assert f"2 shares, holding {held * 10 // GIB / 10:g}Gi" in listed
    cluster.wait_for(lambda: idle_since(cluster).keys() == {"notebook", "hoarder"}, "the claims' status")
    before = idle_since(cluster)

    cluster.restart("plugin")
    cluster.exec("notebook", "kill -USR1 1")
    cluster.delete("Pod", "other-client")

    def after():
        found = idle_since(cluster)
        return found.get("notebook", 0) > max(began, before["notebook"]) and "client" in found and found

    assert cluster.wait_for(after, "a new clock for the notebook")["hoarder"] == before["hoarder"]

    annotate = ["kubectl", "annotate", "--overwrite", "namespace", cluster.namespace]
    refused = cluster.run(*annotate, f"{IDLE_TIMEOUT_ANNOTATION}=2", check=False)
    assert "not a duration with a unit" in refused.stderr
    cluster.run(*annotate, f"{IDLE_TIMEOUT_ANNOTATION}=1s")
    cluster.apply(pod("newcomer", templates=["sliced"]))
    assert "pod newcomer needs the room" in cluster.wait_for_event("notebook", "IdleReclaimed")
    cluster.wait_for_event("hoarder", "IdleTimeoutPassed")
    cluster.wait_for_phase("newcomer")
    assert cluster.phases() == dict.fromkeys(["newcomer", "trainer", "client", "hoarder"], "Running")
