"""Mistakes in claims and templates show at `kubectl apply`."""

import json

from dra_driver.names import DRIVER
from tests.cluster.harness import claim_template


def kubectl_apply(cluster, *manifests):
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
    return cluster.kubectl("apply", "--filename=-", input=listing, check=False)


def with_request(template, **fields):
    template["spec"]["spec"]["devices"]["requests"][0]["exactly"].update(fields)
    return template


def as_claim(template):
    return template | {"kind": "ResourceClaim", "spec": template["spec"]["spec"]}


def as_option(template):
    [request] = template["spec"]["spec"]["devices"]["requests"]
    request["firstAvailable"] = [{"name": "only", **request.pop("exactly")}]
    return template


def test_mistakes_are_refused_with_the_right_form_and_slips_are_warned_about(cluster):
    mixed = with_request(claim_template("mixed", "1Gi", "1Gi"), deviceClassName="fraction-sm-sharing")
    del mixed["spec"]["spec"]["devices"]["constraints"]
    mistakes = {
        "did you mean memoryLimit?": claim_template("field", "10Gi", memoryLimt="20Gi"),
        "is below the request of 10Gi": as_claim(claim_template("limit", "10Gi", memoryLimit="5Gi")),
        "contradicts the class": claim_template("mode", "10Gi", computeMode="sm-sharing"),
        "no GPU has a capacity named": with_request(
            claim_template("name"), capacity={"requests": {f"{DRIVER}/memory": "1Gi"}}
        ),
        "memory 0 must be above zero": as_option(claim_template("zero", "0")),
        "memory -1Gi must be above zero": as_claim(claim_template("negative", "-1Gi")),
        "more than any GPU has": claim_template("absurd", "7Ei"),
        "takes a whole GPU": claim_template("whole", "10Gi", device_class="whole-device"),
        "count: 2 can crash the scheduler": with_request(claim_template("count", "1Gi"), count=2),
        "All can crash the scheduler": with_request(claim_template("all", "1Gi"), allocationMode="All"),
        "could land on one GPU": mixed,
        "is not a mode": claim_template("config-only", device_class="home-made", computeMode="turbo"),
    }
    done = kubectl_apply(cluster, *mistakes.values())
    assert (done.returncode, done.stdout) == (1, "")
    assert [message for message in mistakes if message not in done.stderr] == []

    done = kubectl_apply(cluster, claim_template("half", "40Gi"), as_claim(claim_template("tiny", "100Mi")))
    assert done.returncode == 0
    assert "Warning: request gpu-0: two shares of 40Gi do not fit" in done.stderr
    assert "Warning: request gpu-0: 100Mi may not hold a CUDA context" in done.stderr

    done = kubectl_apply(cluster, claim_template("good", "30Gi", "30Gi", memoryLimit="60Gi"))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_class_that_carries_our_config_is_validated_too(cluster):
    name = cluster.namespace
    spec = cluster.api.get("DeviceClass", "fraction-sm-sharing")["spec"]
    mistake = json.dumps(claim_template("zero", "0", device_class=name))

    def refusal():
        return cluster.kubectl(
            "create", "--dry-run=server", "--filename=-", input=mistake, check=False
        ).stderr

    assert not refusal()
    cluster.apply(
        {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}
    )
    try:
        cluster.wait_for(lambda: "must be above zero" in refusal(), "the new class to be covered")
    finally:
        cluster.api.delete("DeviceClass", name)
