"""A tier reserved for one namespace, on a node that is already in use."""

import json

import pytest

from dra_driver import assets
from dra_driver.claim_specs import all_options
from dra_driver.names import DRIVER
from tests.cluster.harness import Cluster, claim_template, pod
from tests.cluster.node import SM_SHARING, TIME_SLICING, on_gpus, published, seen_by
from tests.cluster.teams import claim, explained, refusal_of, rehearse, wait_for_webhook

HOLD = ["gpu-alloc", "--hold"]
EXAMPLE = assets.folder("examples") / "policies" / "reserved.yaml"
SHARED_FRACTION = {
    "nvidia.com/container.main.gpu-memory.request": "4Gi",
    "nvidia.com/container.main.gpu-compute.mode": "sm-sharing",
}
SHARED_HALF = {"gpu-fraction": "0.5", "nvidia.com/container.main.gpu-compute.mode": "sm-sharing"}


@pytest.fixture
def reserve(cluster, tmp_path):
    """Applies the example, with the test's own namespace as production. `cluster` undoes the arguments."""
    path, before = tmp_path / "policy.yaml", published(cluster)

    def apply():
        path.write_text(EXAMPLE.read_text().replace("[production]", f"[{cluster.namespace}]"))
        cluster.sandbox.reconfigure(args=dict.fromkeys(("plugin", "controller"), (f"--policy={path}",)))
        return path

    arguments = cluster.sandbox.settings.args
    yield apply
    cluster.clear()
    cluster.sandbox.reconfigure(args=arguments)
    cluster.wait_for(lambda: published(cluster) == before, "the GPUs to take their usual shape")


def class_of(stored):
    return next(all_options(stored["spec"]))["deviceClassName"]


def mps_server(cluster, name):
    """The MPS server behind a pod's one claim, from the node's record."""
    [entry] = cluster.get("Pod", name)["status"]["resourceClaimStatuses"]
    uid = cluster.get("ResourceClaim", entry["resourceClaimName"])["metadata"]["uid"]
    [record] = cluster.path("/run/gpufrac/claims").glob(f"*{uid}*")
    return json.loads(record.read_text())["shares"][0]["mps"]["directory"].partition("/")[0]


def test_a_reserved_tier_serves_its_namespace_and_no_other(cluster, reserve):
    own_class = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": f"{cluster.namespace}-own"},
        "spec": {"selectors": [{"cel": {"expression": f'device.driver == "{DRIVER}"'}}]},
    }
    with Cluster(cluster.sandbox) as other:
        own = other.apply(own_class)[0]["metadata"]["name"]
        other.apply(
            claim_template("early", "4Gi", selector=on_gpus(1)), pod("early", HOLD, templates=["early"])
        )
        other.apply(claim("before", "4Gi", device_class=own, selector=on_gpus(0)))
        other.apply(claim_template("old", "4Gi", device_class=own, selector=on_gpus(0)))
        other.apply(pod("gated", templates=["old"], schedulingGates=[{"name": "test"}]))
        other.wait_for_phase("early")
        policy = reserve()
        cluster.wait_for(lambda: getattr(published(cluster).get(0), "tier", "") == "production", "the tier")
        gpus = published(cluster)
        # GPU 1 takes nobody new, and joins the tier when its tenant has left.
        assert [(gpus[n].closed, gpus[n].reserved) for n in (1, 2)] == [("reserving", True), (None, False)]

        theirs = f"{SM_SHARING}-production"
        refusal = wait_for_webhook(other, claim("named", "4Gi", device_class=theirs), "is reserved")
        assert f"not for namespace {other.namespace}" in refusal
        assert "is reserved" in refusal_of(other, claim_template("named", "4Gi", device_class=theirs))
        cluster.wait_for(
            lambda: class_of(rehearse(cluster, claim("c", "1Gi"))) == f"{TIME_SLICING}-production", "steering"
        )
        common = claim("c", "1Gi", device_class=f"{TIME_SLICING}-default")
        assert class_of(rehearse(cluster, common)) == f"{TIME_SLICING}-default"

        # Applying a hand-written claim again must not trip over what was done to it.
        for each, manifest in (
            (cluster, claim("mine", "1Gi")),
            (other, claim("mine", "1Gi", device_class=own)),
        ):
            [first], [second] = each.apply(manifest), each.apply(manifest)
            assert first["spec"] == second["spec"]
            assert "reserved" in json.dumps(first["spec"]) or class_of(first).endswith("-production")

        cluster.apply(pod("server", HOLD, annotations=SHARED_FRACTION))
        other.apply(pod("plain", HOLD, annotations=SHARED_FRACTION))
        other.apply(
            claim_template(
                "own", "4Gi", device_class=own, selector=on_gpus(0, 1, 7), computeMode="sm-sharing"
            )
        )
        other.apply(pod("own", HOLD, templates=["own"]))
        assert list(seen_by(cluster, "server")) == [gpus[0].uuid]
        assert seen_by(other, "plain").keys().isdisjoint({gpus[0].uuid, gpus[1].uuid})
        assert list(seen_by(other, "own")) == [gpus[7].uuid]
        # A portion is planned for the tier's H100 alone, though there are L40S too.
        cluster.apply(pod("half", HOLD, annotations=SHARED_HALF))
        assert seen_by(cluster, "half") == {gpus[0].uuid: 40000}
        record = json.loads(cluster.get("Pod", "half")["metadata"]["annotations"][f"{DRIVER}/translation"])
        assert record["claims"][0]["sizesMib"] == [80000]
        assert not [line for line in other.events() if "is reserved" in line]
        assert mps_server(cluster, "server") != mps_server(other, "plain")
        other.apply(claim_template("there", "4Gi", selector=on_gpus(1)), pod("there", templates=["there"]))
        other.wait_for_event("there", "cannot allocate all claims")
        [told] = explained(other, "there")
        assert told["reason"] == "TierReserved"
        assert "tier production" in told["message"]
        cluster.apply(claim_template("next", "8Gi", selector=on_gpus(1)), pod("next", templates=["next"]))
        cluster.wait_for_event("next", "cannot allocate all claims")
        [told] = explained(cluster, "next")
        assert told["reason"] == "GpuClosed"
        assert "It waits for 1 share on GPU 1 of node-a" in told["message"]
        assert other.namespace not in str(told)
        assert (
            f"Tier production is reserved for {cluster.namespace}." in cluster.run("gpufrac", "status").stdout
        )

        # A claim from before the reservation meets the last line.
        other.apply(pod("late", resourceClaims=[{"name": "gpu", "resourceClaimName": "before"}]))
        cluster.delete("Pod", "server", "half")
        other.wait_for_event("late", "the tier production is reserved")
        assert "allocation" not in other.get("ResourceClaim", "before")["status"]
        assert [each["reason"] for each in explained(other, "late")] == ["TierReserved"]
        # One from a template is made again, and then leaves the tier out.
        other.api.patch("Pod", "gated", {"spec": {"schedulingGates": None}}, other.namespace)
        other.wait_for_event("gated", "the tier production is reserved")
        other.wait_for(
            lambda: any(
                each["metadata"]["name"].startswith("gated-") and "reserved" in json.dumps(each["spec"])
                for each in other.items("ResourceClaim")
            ),
            "a new claim",
        )
        other.delete("Pod", "late", "early", "gated")
        cluster.wait_for(
            lambda: (gpu := published(cluster).get(1)) and (gpu.tier, gpu.closed) == ("production", None),
            "GPU 1 to join",
        )
        other.api.delete("DeviceClass", own)

        # Both of the tier's GPUs are filled first, and the pod that then waits goes on once it may overflow.
        cluster.delete("Pod", "next")
        large = {"gpu-memory": "60000"}
        cluster.apply(*(pod(name, annotations=large) for name in ("one", "two")))
        cluster.wait_for_phase("one", "two")
        cluster.apply(pod("three", annotations=large))
        cluster.wait_for_event("three", "KeptToTier")
        policy.write_text(policy.read_text() + "  overflow: true\n")
        cluster.wait_for_phase("three")
        cluster.apply(pod("small", HOLD, annotations={"gpu-memory": "1000"}))
        assert seen_by(cluster, "small").keys() < {gpus[0].uuid, gpus[1].uuid}
        assert "/in-tier-" in str(cluster.items("ResourceClaim"))
