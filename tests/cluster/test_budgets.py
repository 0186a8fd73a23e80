"""GPU-memory budgets, through the real claim controller and scheduler and two controller replicas."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.approvals import read_ledger
from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION
from dra_driver.names import DRIVER
from sandbox.api import ApiError
from tests.cluster.harness import Cluster, claim_template, pod
from tests.cluster.teams import claim, explained, refusal_of, replica_metrics, wait_for_webhook

ELSEWHERE = {"schedulerName": "none"}


def set_budget(cluster, text):
    cluster.api.patch(
        "Namespace", cluster.namespace, {"metadata": {"annotations": {BUDGET_ANNOTATION: text}}}
    )


def give_budget(cluster, text):
    set_budget(cluster, text)
    wait_for_webhook(cluster, claim("probe", "15Ti"), "budget")


def claimed(cluster):
    """The pods that have all their claims."""
    return {
        each["metadata"]["name"]
        for each in cluster.items("Pod")
        if each["status"].get("resourceClaimStatuses")
    }


def woken(cluster, name):
    return f"{DRIVER}/budget-retry" in cluster.get("Pod", name)["metadata"].get("annotations", {})


def test_a_pod_over_the_budget_waits_with_the_reason_and_starts_when_there_is_room(cluster):
    give_budget(cluster, " 30 gi\n")
    size = "nvidia.com/container.main.gpu-memory.request"
    cluster.apply(pod("first", annotations={size: "10Gi", "gpu-fraction-num-devices": "2"}))
    cluster.wait_for(lambda: claimed(cluster) == {"first"}, "the first claim")
    cluster.apply(claim_template("more", "12Gi"), pod("second", templates=["more"]))
    # The claim controller's own retry can serve "second" before it is woken, but never this one.
    cluster.apply(pod("stuck", templates=["absent", "more"]))

    event = cluster.wait_for_event("second", "FailedResourceClaimCreation")
    assert "by 2Gi: this claim needs 12Gi, and 20Gi of 30Gi is in use" in event
    used = f'gpufrac_budget_memory_used_bytes{{namespace="{cluster.namespace}"}}'
    cluster.wait_for(lambda: replica_metrics(cluster, used) == [20 << 30] * 2, "the metrics to agree")
    assert f"Budget of {cluster.namespace}: 20Gi of 30Gi in use." in cluster.run("gpufrac", "status").stdout
    [finding] = explained(cluster, "second")
    assert finding["reason"] == "OverBudget"
    assert "It is 2Gi over" in finding["message"]
    assert not woken(cluster, "stuck")

    cluster.delete("Pod", "first", wait=False)
    cluster.wait_for_phase("second")
    cluster.wait_for(lambda: woken(cluster, "stuck"), "the waiting pods to be woken")

    # A mistake shuts the namespace, and removing the budget lets everyone in.
    set_budget(cluster, "lots")
    refusal = wait_for_webhook(cluster, claim("probe", "1Gi"), "not a size")
    assert f"kubectl annotate --overwrite namespace {cluster.namespace} {BUDGET_ANNOTATION}=" in refusal
    cluster.apply(pod("third", templates=["more"], **ELSEWHERE))
    cluster.wait_for_event("third", "FailedResourceClaimCreation")
    set_budget(cluster, None)
    cluster.wait_for(lambda: "third" in claimed(cluster), "the third pod's claim")
    cluster.wait_for(
        lambda: not cluster.api.items("Lease", "gpufrac", fields=f"metadata.name={cluster.namespace}-budget"),
        "the ledger to go",
    )


def test_waiting_claims_give_way_by_priority_and_a_stuck_one_keeps_nobody_out(cluster):
    def annotate(*pairs):
        return cluster.kubectl("annotate", "--overwrite", "namespace", cluster.namespace, *pairs, check=False)

    def owners():
        return sorted(
            each["metadata"]["ownerReferences"][0]["name"] for each in cluster.items("ResourceClaim")
        )

    cluster.apply(*(claim_template(name, size) for name, size in (("a", "20Gi"), ("c", "30Gi"))))
    # Its second claim has another driver's class, and stays: Kubernetes must not lose its name meanwhile.
    cluster.apply(claim_template("nic", device_class="nic"), pod("low", templates=["a", "nic"], **ELSEWHERE))
    cluster.apply(pod("stuck", templates=["c"], nodeSelector={"no": "such-node"}))
    cluster.wait_for_event("stuck", "didn't match")
    cluster.wait_for(lambda: owners() == ["low", "low", "stuck"], "the claims")

    assert f"{GUARANTEE_ANNOTATION}=10Gi`" in annotate(f"{GUARANTEE_ANNOTATION}=10GB").stderr
    done = annotate(f"{BUDGET_ANNOTATION}=30Gi", f"{GUARANTEE_ANNOTATION}=40Gi")
    assert (done.returncode, "Warning: The guarantee of" in done.stderr) == (0, True)
    wait_for_webhook(cluster, claim("probe", "15Ti"), "budget")
    cluster.apply(pod("high", templates=["c"], priorityClassName="system-cluster-critical", **ELSEWHERE))
    cluster.wait_for(lambda: owners() == ["high", "low", "stuck"], "the claim of low to give way")
    status = cluster.run("gpufrac", "status").stdout
    assert (
        "kept for pending claims: pod high. Waiting, but set aside and not counted: pod stuck."
        in " ".join(status.split())
    )

    def named():
        statuses = cluster.get("Pod", "low")["status"]["resourceClaimStatuses"]
        existing = {each["metadata"]["name"] for each in cluster.items("ResourceClaim")}
        return {each["name"] for each in statuses if each["resourceClaimName"] in existing}

    cluster.delete("Pod", "high", wait=False)
    cluster.wait_for(lambda: named() == {"a", "nic"}, "low to have both claims again")


def test_it_holds_when_claims_arrive_together_at_two_replicas(cluster):
    give_budget(cluster, "50Gi")

    def create(number):
        try:
            return cluster.api.create(claim(f"c{number}", "2Gi"), cluster.namespace)
        except ApiError as error:
            assert "over the GPU memory budget" in str(error)  # noqa: PT017
            return None

    def answered():
        return replica_metrics(cluster, 'gpufrac_admission_duration_seconds_count{webhook="budget-claims"}')

    before = answered()
    with ThreadPoolExecutor(30) as pool:
        made = list(filter(None, pool.map(create, range(60))))
    assert len(made) == len(cluster.items("ResourceClaim")) == 25
    assert sum(answered()) - sum(before) == 60

    def in_flight():
        lease = cluster.api.get("Lease", f"{cluster.namespace}-budget", "gpufrac")
        return json.loads(lease["metadata"]["annotations"][f"{DRIVER}/budget-approvals"])["entries"]

    cluster.wait_for(lambda: not in_flight(), "the ledger to empty")
    assert "50Gi of 50Gi is in use" in refusal_of(cluster, claim("one-more", "1Gi"))

    # Pods of two claims each get both or neither, so none holds half and blocks the rest.
    cluster.api.delete("ResourceClaim", namespace=cluster.namespace)
    cluster.apply(claim_template("a", "10Gi"), claim_template("b", "15Gi"))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(cluster.apply, [pod(f"p{n}", templates=["a", "b"], **ELSEWHERE) for n in range(6)]))
    cluster.wait_for(lambda: len(claimed(cluster)) == 2, "two pods to have both claims")
    assert len(cluster.items("ResourceClaim")) == 4


@pytest.fixture
def make_class(cluster):
    names = []

    def make(suffix, expression):
        names.append(name := f"{cluster.namespace}-{suffix}")
        spec = {"selectors": [{"cel": {"expression": expression}}]}
        cluster.apply(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "DeviceClass",
                "metadata": {"name": name},
                "spec": spec,
            }
        )
        return name

    yield make
    for name in names:
        cluster.api.delete("DeviceClass", name)


def test_no_class_escapes_it_and_other_drivers_are_left_alone(cluster, make_class):
    give_budget(cluster, "40Gi")
    renamed = make_class("renamed", f'device.driver == "{DRIVER}"')
    obscure = make_class("obscure", 'device.driver.startsWith("fractions.")')
    network = make_class("network", 'device.driver == "nic.example.com"')

    assert "needs 80000Mi" in refusal_of(cluster, claim("whole", device_class="whole-device"))
    assert "needs 41Gi" in wait_for_webhook(cluster, claim("own", "41Gi", device_class=renamed), "budget")
    assert refusal_of(cluster, claim("nic", device_class=network)) is None

    # Nothing shows that this class reaches a GPU, until the scheduler allocates one.
    cluster.apply(claim_template("big", "41Gi", device_class=obscure), pod("sly", templates=["big"]))
    event = cluster.wait_for_event("sly", "over the GPU memory budget")
    assert "by 1Gi: this claim needs 41Gi, and 0 of 40Gi is allocated" in event
    assert not any(each["status"].get("allocation") for each in cluster.items("ResourceClaim"))
    ledgers = [read_ledger(lease) for lease in cluster.api.items("Lease", "gpufrac")]
    assert cluster.namespace not in {each.namespace for ledger in ledgers for each in ledger.claims.values()}
    cluster.wait_for(
        lambda: "OverBudget" in [each["reason"] for each in explained(cluster, "sly")], "the explanation"
    )

    # Only a budgeted namespace is sent to the webhook on creation at all.
    configuration = cluster.api.get("ValidatingWebhookConfiguration", "fractions-gpufrac")
    ours = [each for each in configuration["webhooks"] if each["name"].startswith("budget-")]
    assert [cluster.namespace in each["matchConditions"][0]["expression"] for each in ours] == [True]
    with Cluster(cluster.sandbox) as free:
        calls = 'gpufrac_admission_duration_seconds_count{webhook="budget-claims"}'
        before = replica_metrics(cluster, calls)
        assert refusal_of(free, claim("whole", device_class="whole-device")) is None
        assert replica_metrics(cluster, calls) == before
