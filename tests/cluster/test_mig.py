"""MIG instances beside fractions on one node, through the real scheduler, kubelet and runtime."""

import pytest

from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.names import DRIVER
from tests.cluster.asking import ask, gpufrac
from tests.cluster.harness import claim_template, container, pod
from tests.cluster.node import allocates, driver, seen_by
from tests.cluster.teams import claim, explained, wait_for_webhook

HOLD = ["gpu-alloc", "--hold", "2Gi"]
LAYOUT = ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"]


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    return start_sandbox(gpus="h100-mig,h100", args={"plugin": ["--mig"], "controller": ["--translate-mig"]})


def of_profile(profile):
    return {"device_class": "mig-device", "selector": f'device.attributes["{DRIVER}"].profile == "{profile}"'}


def asking_by_name(name, profile, command=HOLD, **spec):
    limits = {"limits": {f"nvidia.com/mig-{profile}": 1}}
    return pod(name, containers=[container(command=command, resources=limits)], **spec)


def test_instances_and_fractions_run_side_by_side_and_are_shown_and_charged(cluster):
    budget = {"metadata": {"annotations": {BUDGET_ANNOTATION: "60Gi"}}}
    cluster.api.patch("Namespace", cluster.namespace, budget)
    wait_for_webhook(cluster, claim("probe", "15Ti"), "budget")
    cluster.apply(
        claim_template("small", **of_profile("1g.10gb")),
        pod("written", HOLD, templates=["small"]),
        asking_by_name("named", "3g.40gb"),
        pod("fraction", HOLD, annotations={"gpu-memory": "4096"}),
    )
    seen = {name: seen_by(cluster, name) for name in ("written", "named", "fraction")}
    assert {name: [(uuid[:3], mib) for uuid, mib in each.items()] for name, each in seen.items()} == {
        "written": [("MIG", 9984)],
        "named": [("MIG", 40448)],
        "fraction": [("GPU", 4096)],
    }
    assert not allocates(cluster, "written", "9Gi")

    text = gpufrac(cluster, "status", "-A").stdout
    assert "3 shares on 1 GPU and 4 MIG instances" in text
    assert "enforcement" not in text
    gpus = ask(cluster, "status")["nodes"][0]["gpus"]
    assert {share["pods"][0]: gpu["migProfile"] for gpu in gpus for share in gpu["shares"]} == {
        "written": "1g.10gb",
        "named": "3g.40gb",
        "fraction": None,
    }
    cluster.wait_for(
        lambda: (
            [2 <= (row["usedBytes"] or 0) >> 30 <= 3 for row in ask(cluster, "top")["containers"]]
            == [True] * 3
        ),
        "each pod's own use",
    )
    wait_for_webhook(cluster, claim("more", **of_profile("2g.20gb")), "needs 20096Mi, and 54528Mi of 61440Mi")
    assert (
        "only a fraction can be resized"
        in gpufrac(cluster, "resize", "named", "--request=41Gi", "-n", cluster.namespace, check=False).stderr
    )


def test_an_instance_is_preempted_like_any_other_device(cluster):
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000}
    cluster.apply(urgent | {"metadata": {"name": "urgent"}}, asking_by_name("first", "3g.40gb"))
    instance = seen_by(cluster, "first")
    cluster.apply(asking_by_name("equal", "3g.40gb"))
    cluster.wait_for_event("equal", "cannot allocate")
    assert "Too few MIG instances are free: 1 of the 1" in explained(cluster, "equal")[0]["message"]

    cluster.apply(asking_by_name("urgent", "3g.40gb", priorityClassName="urgent"))
    cluster.wait_for_event("first", "Preempted")
    assert seen_by(cluster, "urgent") == instance
    assert cluster.phases()["equal"] == "Pending"


def test_a_new_layout_is_followed_and_the_pod_that_lost_its_instance_is_told(cluster):
    cluster.apply(asking_by_name("idle", "2g.20gb", command=None), asking_by_name("next", "1g.20gb"))
    cluster.wait_for_phase("idle")
    driver(cluster).set_mig_layout(0, ["3g.40gb", "1g.20gb"])
    try:
        assert "MIG layout has changed" in cluster.wait_for_event("idle", "GpuUnhealthy")
        assert "GpuUnhealthy" in [each["reason"] for each in explained(cluster, "idle")]
        assert cluster.phases()["next"] == "Pending"
        cluster.delete("Pod", "idle")
        assert list(seen_by(cluster, "next").values()) == [20096]
    finally:
        cluster.clear()
        driver(cluster).set_mig_layout(0, LAYOUT)
