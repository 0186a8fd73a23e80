"""Allocations as KAI writes them, made by hand: its binder adds no finalizer, and v0.17 records no amount."""

from controller.guard.rules import FINALIZER
from sandbox.settings import NODE_NAME
from tests.cluster.harness import claim_template, container, pod
from tests.cluster.node import published
from tests.controller.fake_api import allocation


def test_a_share_with_no_amount_is_refused_and_a_claim_with_no_finalizer_is_released(cluster):
    template = claim_template("named", "4Gi")
    _, user = cluster.apply(
        template | {"kind": "ResourceClaim", "spec": template["spec"]["spec"]},
        pod(
            "user",
            schedulerName="by-hand",
            containers=[container(claims=["gpu"])],
            resourceClaims=[{"name": "gpu", "resourceClaimName": "named"}],
        ),
    )
    gpu = published(cluster)[0].pool.partition("/")[2]
    status = allocation((gpu, "time-slicing"), node=NODE_NAME, request="gpu-0")
    status["allocation"]["devices"]["config"][0]["requests"] = ["gpu-0"]
    status["reservedFor"] = [{"resource": "pods", "name": "user", "uid": user["metadata"]["uid"]}]
    cluster.api.patch("ResourceClaim", "named/status", {"status": status}, cluster.namespace)
    binding = {"metadata": {"name": "user"}, "target": {"name": NODE_NAME}}
    cluster.api.request("POST", f"/api/v1/namespaces/{cluster.namespace}/pods/user/binding", binding)

    def claim():
        return cluster.get("ResourceClaim", "named")

    assert "newer than v0.17" in cluster.wait_for_event("user", "records no amount of memory")
    assert cluster.phases() == {"user": "Pending"}
    cluster.wait_for(lambda: claim()["metadata"].get("finalizers") == [FINALIZER], "the finalizer")

    cluster.delete("Pod", "user")
    cluster.wait_for(lambda: "allocation" not in claim()["status"], "the claim to be released")
    cluster.wait_for(lambda: published(cluster)[0].mode is None, "the GPU to be idle")
    cluster.wait_for(lambda: not claim()["metadata"].get("finalizers"), "the finalizer to go")
