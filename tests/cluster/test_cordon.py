"""Taking one GPU out of service, and what else keeps new pods off one."""

import pytest

from dra_driver.names import CLASS_OF_MODE, Mode
from tests.cluster.asking import ask, deployment, gpufrac, on_gpus
from tests.cluster.harness import claim_template, pod
from tests.cluster.node import published, seen_by
from tests.cluster.teams import claim, explained

HOLD = ["gpu-alloc", "--info", "--hold"]


@pytest.fixture
def uncordoned_afterwards(cluster):
    yield
    gpufrac(cluster, "uncordon", "node-a", "2")


def holders(cluster, index):
    shares = ask(cluster, "status")["nodes"][0]["gpus"][index]["shares"]
    return sorted(name.partition("-")[0] for share in shares for name in share["pods"])


@pytest.mark.usefixtures("uncordoned_afterwards")
def test_a_gpu_is_cordoned_drained_and_put_back(cluster):
    gpu = published(cluster)[2]
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "web"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}},
    }
    cluster.apply(claim_template("there", "8Gi", selector=on_gpus(2)), pod("bare", HOLD, templates=["there"]))
    cluster.apply(deployment("web", 1, "there"), budget)
    cluster.wait_for(lambda: list(cluster.phases().values()) == ["Running"] * 2, "both pods")

    told = gpufrac(cluster, "cordon", "node/node-a", gpu.uuid, "--reason", "ticket 7").stdout
    assert told == "GPU 2 of node-a cordoned\n"
    cluster.restart("plugin")
    cluster.apply(claim_template("either", "8Gi", selector=on_gpus(2, 3)))
    cluster.apply(pod("next", HOLD, templates=["either"]), pod("picky", templates=["there"]))
    assert list(seen_by(cluster, "next")) == [published(cluster)[3].uuid]
    cluster.wait_for_event("picky", "cannot allocate all claims")
    [finding] = explained(cluster, "picky")
    assert finding["reason"] == "GpuClosed"
    assert "gpufrac uncordon node-a 2" in finding["fix"]
    assert "Not offering GPU 2: it is cordoned (ticket 7)." in gpufrac(cluster, "status").stdout

    refused = gpufrac(cluster, "drain", "node-a", gpu.name, check=False)
    assert f"no controller owns them: {cluster.namespace}/bare" in refused.stderr
    rehearsed = gpufrac(cluster, "drain", "node-a", "2", "--force", "--dry-run").stdout
    assert f"evicting pod {cluster.namespace}/bare (dry run)" in rehearsed
    assert "disruption budget" in rehearsed
    assert not any("deletionTimestamp" in each["metadata"] for each in cluster.items("Pod"))

    stopped = gpufrac(cluster, "drain", "node-a", "2", "--force", "--timeout", "1s", check=False)
    assert stopped.returncode == 1
    assert "still held after 1 s" in stopped.stderr
    cluster.wait_for(lambda: holders(cluster, 2) == ["web"], "only the protected pod to stay")
    cluster.delete("PodDisruptionBudget", "web")
    assert gpufrac(cluster, "drain", "node-a", "2").stdout.endswith("GPU 2 of node-a drained\n")
    assert (holders(cluster, 2), holders(cluster, 3)) == ([], ["next"])

    assert gpufrac(cluster, "uncordon", "node-a", "2").stdout == "GPU 2 of node-a uncordoned\n"
    cluster.wait_for_phase("picky")


@pytest.mark.usefixtures("uncordoned_afterwards")
def test_a_drain_stops_if_replacements_keep_a_named_claim_on_the_gpu(cluster):
    web = deployment("web", 2, "unused")
    spec = web["spec"]["template"]["spec"]
    spec["resourceClaims"] = [{"name": spec["resourceClaims"][0]["name"], "resourceClaimName": "shared"}]
    spec["containers"][0]["command"] = ["sleep", "600"]  # As a first process, it outlasts a SIGTERM.
    spec["terminationGracePeriodSeconds"] = 5
    cluster.apply(claim("shared", device_class=CLASS_OF_MODE[Mode.WHOLE], selector=on_gpus(2)), web)
    cluster.kubectl("rollout", "status", "deploy/web")
    stopped = gpufrac(cluster, "drain", "node-a", "2", "--timeout", "60s", check=False)
    assert "Scale that workload to zero" in stopped.stderr


def test_an_unknown_node_or_gpu_gets_a_list_of_those_there_are(cluster):
    assert "These do: node-a" in gpufrac(cluster, "cordon", "node-b", "0", check=False).stderr
    refused = gpufrac(cluster, "drain", "node-a", "8", check=False)
    assert refused.returncode == 1
    for gpu in published(cluster).values():
        assert f"{gpu.index}  {gpu.name}  {gpu.uuid}" in refused.stderr


def test_a_device_taint_rule_is_named(cluster):
    rule = {
        "apiVersion": "resource.k8s.io/v1alpha3",
        "kind": "DeviceTaintRule",
        "metadata": {"name": cluster.namespace},
        "spec": {
            "deviceSelector": {"pool": published(cluster)[4].pool},
            "taint": {"key": "example.com/repair", "effect": "NoSchedule"},
        },
    }
    cluster.api.create(rule)
    try:
        shown = ask(cluster, "status")["nodes"][0]["gpus"][4]
        assert (shown["health"], shown["withheld"]["reason"], shown["largestFitBytes"]) == (
            "closed",
            "tainted",
            0,
        )
        cluster.apply(claim_template("big", "60Gi", selector=on_gpus(4)), pod("big", templates=["big"]))
        cluster.wait_for_event("big", "cannot allocate all claims")
        [finding] = explained(cluster, "big")
        assert finding["reason"] == "TaintNotTolerated"
        assert "example.com/repair:NoSchedule" in finding["message"]
    finally:
        cluster.api.delete("DeviceTaintRule", cluster.namespace)
