"""Resizing running shares, through the real scheduler, claim controller and kubelet."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.resize_annotations import ANNOTATION
from dra_driver.sizes import GIB, MIB
from tests.cluster.asking import ask, gpufrac, tenant_options
from tests.cluster.harness import claim_template, pod
from tests.cluster.node import allocates, leftovers, limits, on_gpus, restarts, seen_by, totals
from tests.cluster.teams import claim, wait_for_webhook

HOLD = ["gpu-alloc", "--hold", "2Gi"]


def resize(cluster, *words, check=True):
    return gpufrac(cluster, "resize", *words, "-n", cluster.namespace, check=check)


def refusal(cluster, *words):
    done = resize(cluster, *words, check=False)
    assert done.returncode == 1, done.stdout
    return done.stderr


def shown(cluster, name):
    """The MiB that CUDA shows a new process, on each GPU."""
    return list(totals(cluster.exec(name, "gpu-alloc").stdout).values())


def top_ups(cluster):
    return cluster.items("ResourceClaim", labels="app.kubernetes.io/component=top-up")


def booked(cluster, index=0):
    gpu = ask(cluster, "status")["nodes"][0]["gpus"][index]
    return {share["pods"][0]: share["requestBytes"] // MIB for share in gpu["shares"]}


def test_a_running_share_grows_and_shrinks_and_each_refusal_changes_nothing(cluster):
    script = "gpu-alloc --hold 2Gi & until [ -e /tmp/stop ]; do sleep 0.1; done"
    cluster.apply(
        claim_template("small", "8Gi", selector=on_gpus(0)),
        claim_template("large", "60Gi", selector=on_gpus(0)),
        claim_template("waits", "10Gi", selector=on_gpus(0)),
        pod("one", script, templates=["small"], restartPolicy="Never"),
        pod("big", HOLD, templates=["large"]),
    )
    seen_by(cluster, "one"), seen_by(cluster, "big")

    done = resize(cluster, "one", "--request", "16 gib", *tenant_options(cluster, "edit"))
    assert "container main resized. It has a request of 16Gi and a limit of 16Gi." in done.stdout
    assert allocates(cluster, "one", "12Gi")
    assert booked(cluster) == {"one": 16384, "big": 61440}
    cluster.apply(pod("late", HOLD, templates=["waits"]))
    cluster.wait_for_event("late", "cannot allocate")

    assert "(NoRoom). Nothing changed: node-a/" in (why := refusal(cluster, "one", "--request=20Gi"))
    assert "has 2176Mi free, so it cannot take 4096Mi more" in why
    assert "below the 8Gi that it started with" in refusal(cluster, "one", "--request=4Gi")
    cluster.exec("one", "gpu-alloc --hold 10Gi >/tmp/log 2>&1 & echo $! >/tmp/pid")
    cluster.wait_for(lambda: "holding" in cluster.exec("one", "cat /tmp/log").stdout, "it to hold 12Gi")
    assert "(BelowUse). Nothing changed: it uses 1" in refusal(cluster, "one", "--request=10Gi")
    assert (shown(cluster, "one"), len(top_ups(cluster))) == ([16384], 1)
    cluster.exec("one", "kill $(cat /tmp/pid)")

    # The GPU has no room for both top-ups at once, which must not keep a share from shrinking.
    cluster.wait_for(lambda: not resize(cluster, "one", "--request=14Gi", check=False).returncode, "a shrink")
    resize(cluster, "one", "--limit=30Gi")
    assert (14 * GIB, 30 * GIB) in [(each["soft"], each["hard"]) for each in limits(cluster)]
    assert (restarts(cluster, "one"), cluster.phases()["late"]) == (0, "Pending")
    assert "14Gi on GPU 0 of node-a, time-slicing, limit 30Gi, resized from 8Gi" in " ".join(
        gpufrac(cluster, "explain", "one", "-n", cluster.namespace).stdout.split()
    )

    # Deleting its top-up frees nothing, and no other pod can use it.
    [name] = [each["metadata"]["name"] for each in top_ups(cluster)]
    cluster.delete("ResourceClaim", name, wait=False)
    assert booked(cluster)["one"] == 14336

    cluster.exec("one", "touch /tmp/stop", check=False)
    cluster.wait_for_phase("one", phase="Succeeded")
    cluster.wait_for(lambda: not top_ups(cluster), "the top-up to go although its pod's object stays")
    assert list(seen_by(cluster, "late").values()) == [10240]
    assert any(line.startswith("Resized: Resized container main.") for line in cluster.events("one"))


def test_two_resizes_and_a_new_pod_racing_for_the_last_room_give_it_to_one(cluster):
    cluster.apply(
        claim_template("half", "37Gi", selector=on_gpus(0)),
        claim_template("last", "4Gi", selector=on_gpus(0)),
        *(pod(name, HOLD, templates=["half"]) for name in "ab"),
    )
    seen_by(cluster, "a"), seen_by(cluster, "b")
    patch = {"metadata": {"annotations": {ANNOTATION: json.dumps({"main": {"request": "41Gi"}})}}}
    with ThreadPoolExecutor() as pool:
        racing = [pool.submit(cluster.apply, pod("new", HOLD, templates=["last"]))]
        racing += [pool.submit(cluster.api.patch, "Pod", name, patch, cluster.namespace) for name in "ab"]
        for each in racing:
            each.result()

    won = ["Resized" in cluster.wait_for_event(name, "esize").partition(":")[0].split() for name in "ab"]
    won.append("assigned" in cluster.wait_for_event("new", "Schedul"))
    assert won.count(True) == 1, cluster.describe()
    assert sum(booked(cluster).values()) == 78 * 1024


def test_a_resize_counts_against_the_budget_and_covers_each_gpu(cluster):
    budget = {"metadata": {"annotations": {BUDGET_ANNOTATION: "20Gi"}}}
    cluster.api.patch("Namespace", cluster.namespace, budget)
    wait_for_webhook(cluster, claim("probe", "15Ti"), "budget")
    cluster.apply(pod("two", HOLD, annotations={"gpu-memory": "4096", "gpu-fraction-num-devices": "2"}))
    seen_by(cluster, "two")

    resize(cluster, "two", "--request=8Gi")
    why = refusal(cluster, "two", "--request=11Gi")
    assert "(OverBudget)" in why
    assert "by 2Gi: this resize needs 6Gi, and 16Gi of 20Gi is allocated" in why
    cluster.apply(claim("waits", "1Gi"))
    assert "1Gi of it by claims that wait" in refusal(cluster, "two", "--request=10Gi")
    cluster.delete("ResourceClaim", "waits")
    cluster.wait_for(
        lambda: not resize(cluster, "two", "--request=10Gi", check=False).returncode, "the budget"
    )
    assert shown(cluster, "two") == [10240, 10240]
    wait_for_webhook(cluster, claim("more", "1Gi"), "20Gi of 20Gi is in use")


def test_a_new_size_outlives_the_container_the_plugins_files_and_a_reboot(cluster):
    script = "gpu-alloc --hold & until [ -e /tmp/stop ]; do sleep 0.1; done"
    cluster.apply(claim_template("small", "4Gi"), pod("one", script, templates=["small"]))
    seen_by(cluster, "one")
    resize(cluster, "one", "--request=6Gi")

    def starts_again_with_it(count):
        cluster.wait_for(lambda: restarts(cluster, "one") >= count, "a restart")
        cluster.wait_for(
            lambda: "running" in cluster.get("Pod", "one")["status"]["containerStatuses"][0]["state"],
            "it to run",
        )
        assert list(seen_by(cluster, "one").values()) == [6144]

    cluster.stop("plugin")
    shutil.rmtree(cluster.path("/run/gpufrac/claims"))
    cluster.start("plugin")
    cluster.wait_for(lambda: list(cluster.path("/run/gpufrac/claims").glob("*.json")), "a new record")
    assert (shown(cluster, "one"), restarts(cluster, "one")) == ([6144], 0)
    cluster.exec("one", "touch /tmp/stop", check=False)
    starts_again_with_it(1)
    cluster.restart("node")
    starts_again_with_it(2)

    assert not any("Limit" in line for line in cluster.events("one"))
    cluster.clear()
    cluster.wait_for(lambda: leftovers(cluster) == [], "the plugin to clean up")
