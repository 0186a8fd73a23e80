"""`gpufrac migrate check` on a live cluster."""

import json

from tests.cluster.harness import container, pod
from tests.policy.samples import plugin
from tests.policy.test_embedded import config_map

SHARED = "nvidia.com/gpu.shared"


def deployment(name, resource):
    asking = pod(name, labels={"app": name}, containers=[container(resources={"limits": {resource: 1}})])
    template = {key: asking[key] for key in ("metadata", "spec")}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def test_each_workload_is_judged_once_and_nothing_is_written(cluster):
    hard = {"hard": {"limits.nvidia.com/gpumem": "12000"}}
    cluster.apply(
        deployment("whole", "nvidia.com/gpu"),
        deployment("mig", "nvidia.com/mig-1g.10gb"),
        deployment("shared", SHARED),
        pod("running", annotations={"gpu-memory": "4096"}),
        pod("huge", annotations={"gpu-memory": "200Gi"}),
        pod("plain"),
        config_map({"any": plugin("replicas: 4", options="renameByDefault: true")}),
    )
    cluster.wait_for(lambda: len(cluster.items("Pod")) == 9, "the Deployments' pods")
    cluster.wait_for_phase("running")
    cluster.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "cards"}, "spec": hard})
    templates = cluster.items("ResourceClaimTemplate")

    arguments = ("migrate", "check", "-n", cluster.namespace, "--translate-whole-gpus", "-o", "json")
    done = cluster.run("gpufrac", *arguments, check=False)
    cluster.delete("ConfigMap", "c")
    assert (done.returncode, done.stderr) == (1, "")
    found = {each["name"]: each for each in json.loads(done.stdout)["items"]}
    assert {name: each["verdict"] for name, each in found.items()} == {
        "whole": "unchanged",
        "running": "unchanged",
        "cards": "changed",
        "c": "changed",
        "mig": "blocked",
        "huge": "blocked",
        "shared": "blocked",
    }
    assert found["running"]["gets"] == ["container main: 4Gi of a GPU, time-slicing"]
    # The only node has moved already, without that policy.
    assert f"needs 1 of {SHARED}" in found["shared"]["blockers"][0]
    assert cluster.items("ResourceClaimTemplate") == templates
