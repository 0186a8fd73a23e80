"""What a person learns who has Kubernetes' `view` or `admin` role in one namespace, and nothing else."""

import json

from tests.cluster.asking import ask, deployment, gpufrac, on_gpus, tenant_options
from tests.cluster.harness import Cluster, claim_template, container, pod
from tests.cluster.teams import claim


def as_tenant(cluster, options, *args):
    return json.loads(gpufrac(cluster, *args, *options, "-o", "json").stdout)


def test_a_tenant_is_told_what_an_administrator_is_and_no_other_teams_names(cluster):
    viewer, admin = tenant_options(cluster, "view"), tenant_options(cluster, "admin")
    with Cluster(cluster.sandbox) as other:
        other.apply(
            claim_template("secret", "60Gi", selector=on_gpus(0)), pod("secret", templates=["secret"])
        )
        other.wait_for(lambda: other.get("Pod", "secret")["spec"].get("nodeName"), "a node")
        cluster.apply(claim_template("big", "40Gi", selector=on_gpus(0)), pod("big", templates=["big"]))
        cluster.wait_for_event("big", "WaitingForGpu: NoRoom: Too little memory is free")

        truth = ask(cluster, "explain", "big")["findings"]
        assert as_tenant(cluster, viewer, "explain", f"{cluster.namespace}/big")["findings"] == truth
        status = as_tenant(cluster, admin, "status")
        assert status["waiting"] == [{"namespace": cluster.namespace, "pod": "big", "findings": truth}]
        described = cluster.kubectl("describe", "pod", "big", *viewer).stdout
        assert truth[0]["message"] in described
        for shown in (described, str(status), str(truth)):
            assert other.namespace not in shown
            assert "secret" not in shown

        # An event that expires is written again.
        [event] = cluster.items("Event", fields="reason=WaitingForGpu")
        cluster.api.delete("Event", event["metadata"]["name"], cluster.namespace)
        cluster.wait_for_event("big", "WaitingForGpu: NoRoom")


def test_a_rollout_that_waits_for_itself_is_named_and_the_fix_works(cluster):
    cluster.apply(claim_template("model", "36Gi", selector=on_gpus(1)), deployment("web", 2, "model"))
    cluster.kubectl("rollout", "status", "deploy/web")
    cluster.kubectl("rollout", "restart", "deploy/web")
    cluster.wait_for(lambda: any("RolloutDeadlock" in line for line in cluster.events()), "the reason")

    stuck, running = as_tenant(cluster, tenant_options(cluster), "explain", "deploy/web")["pods"]
    [finding] = stuck["findings"]
    assert (finding["reason"], running["state"], len(running["alike"])) == ("RolloutDeadlock", "Running", 1)
    assert "`maxSurge: 0` and `maxUnavailable: 1`" in finding["fix"]

    strategy = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    cluster.api.patch("Deployment", "web", {"spec": {"strategy": strategy}}, cluster.namespace)
    cluster.wait_for(
        lambda: cluster.get("Deployment", "web")["status"]["updatedReplicas"] == 2, "the rollout"
    )


def test_a_tenant_is_told_why_a_pod_on_a_node_does_not_run(cluster):
    viewer = tenant_options(cluster)
    cluster.apply(claim_template("small", "4Gi"), pod("greedy", ["gpu-alloc", "5Gi"], templates=["small"]))
    sysctls = {"sysctls": [{"name": "net.ipv4.ip_local_port_range", "value": "nonsense"}]}
    cluster.apply(pod("unset", templates=["small"], securityContext=sysctls))
    # Unlike kubectl, this client puts spaces in its JSON.
    cluster.api.create(claim("spaced", "1Gi", memoryLimit="2Gi"), cluster.namespace)
    uses_it = {"containers": [container(claims=["gpu"])]}
    cluster.apply(pod("spaced", resourceClaims=[{"name": "gpu", "resourceClaimName": "spaced"}], **uses_it))

    def findings(name, reason):
        return [f for f in as_tenant(cluster, viewer, "explain", name)["findings"] if f["reason"] == reason]

    cluster.wait_for_event("unset", "FailedCreatePodSandBox")
    assert "ip_local_port_range" in findings("unset", "CannotStart")[0]["message"]
    [crash] = cluster.wait_for(lambda: findings("greedy", "OutOfGpuMemory"), "the crash to be explained")
    assert "Its GPU memory limit is 4Gi" in crash["message"]
    cluster.wait_for_event("spaced", "ClaimStatusRefused")
