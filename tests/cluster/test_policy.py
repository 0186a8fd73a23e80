"""The node's side of a policy file: shapes, reloading, and the settings of a whole GPU."""

import re

import pytest

from dra_driver.names import Mode
from dra_driver.sizes import MIB
from tests.cluster.asking import ask, gpufrac
from tests.cluster.harness import PLUGIN_URL, claim_template, pod
from tests.cluster.node import SM_SHARING, driver, on_gpus, published, seen_by

HOLD = ["gpu-alloc", "--info", "--hold"]
HEADER = "apiVersion: fractions.dra.internal/v1alpha1\nkind: SharingPolicy\nrules:\n"


@pytest.fixture
def write_policy(cluster, tmp_path):
    """Starts the plugin on a policy at the first call, and only replaces the file at later ones."""
    path = tmp_path / "policy.yaml"

    def write(*rules):
        first = not path.exists()
        tmp_path.joinpath("new").write_text(HEADER + "".join(f"- {rule}\n" for rule in rules))
        tmp_path.joinpath("new").replace(path)
        if first:
            cluster.configure("plugin", args=[f"--policy={path}"])

    before = published(cluster)
    yield write
    cluster.clear()
    cluster.configure("plugin", args=[])
    cluster.wait_for(lambda: published(cluster) == before, "the GPUs to take their usual shape")


def shape(cluster, index, field):
    return getattr(published(cluster).get(index), field, None)


def test_each_gpu_is_shared_as_its_rules_say(cluster, write_policy):
    write_policy(
        "{match: {index: 0}, tier: latency, maxShares: 2, headroom: 4Gi, timeSlice: long, burst: none}",
        "{match: {index: 1}, replicas: 4, modes: [sm-sharing]}",
        "{match: {index: 2}, exclude: true}",
        "{match: {index: 3, nodeLabels: {pool: elsewhere}}, exclude: true}",
    )
    cluster.wait_for(
        lambda: shape(cluster, 0, "tier") == "latency" and shape(cluster, 1, "slots"), "new shapes"
    )
    gpus = published(cluster)
    assert (gpus[0].memory, gpus[0].burst) == (76900 * MIB, "none")
    assert (gpus[1].slots, gpus[1].offers) == (4, {Mode.SM_SHARING})
    assert sorted(gpus) == [0, 1, 3, 4, 5, 6, 7]

    cluster.apply(claim_template("small", "1Gi", selector=on_gpus(0)))
    cluster.apply(claim_template("slot", device_class=SM_SHARING, selector=on_gpus(1)))
    cluster.apply(
        *(pod(name, HOLD, templates=["small"]) for name in "ab"), pod("slot", HOLD, templates=["slot"])
    )
    assert seen_by(cluster, "slot") == {gpus[1].uuid: 20000}
    assert int(re.search(r"sms=(\d+) mps=on", cluster.logs("slot"))[1]) in (32, 33)
    cluster.wait_for_phase("a", "b")
    cluster.apply(pod("third", HOLD, templates=["small"]))
    cluster.wait_for_event("third", "cannot allocate all claims")

    assert driver(cluster).state()["gpus"][0]["time_slice"] == 3
    cluster.restart("plugin")
    cluster.clear()
    assert driver(cluster).state()["gpus"][0]["time_slice"] == 0


def test_a_change_waits_for_a_gpu_in_use_and_a_bad_one_changes_nothing(cluster, write_policy):
    write_policy("{match: {index: 7}, maxShares: 48}")
    cluster.apply(claim_template("most", "60Gi", selector=on_gpus(0)), pod("one", HOLD, templates=["most"]))
    seen_by(cluster, "one")

    write_policy("{match: {index: [0, 1]}, replicas: 2}")
    cluster.wait_for(lambda: shape(cluster, 1, "slots") == 2, "the idle GPU to change")
    assert published(cluster)[0].slots is None

    write_policy("{match: {index: [0, 1]}, replicas: 2}", "{match: {productName: '*h100*'}, replicas: 3}")
    cluster.wait_for(
        lambda: "gpufrac_policy_valid 0" in cluster.http_get(f"{PLUGIN_URL}/metrics").text, "a complaint"
    )
    events = cluster.wait_for(
        lambda: cluster.api.items("Event", "default", fields="reason=PolicyInvalid"), "an event on the Node"
    )
    assert re.search(r"policy.yaml:5: .*line 4", events[-1]["message"])
    cluster.wait_for(lambda: ask(cluster, "status")["nodes"][0]["policyProblem"], "status to show it")
    for command in ("status", "doctor"):
        shown = gpufrac(cluster, command, check=False).stdout
        assert "policy.yaml:5" in shown
        assert "policy (replicas) is pending on GPU 0" in shown
    cluster.delete("Pod", "one")
    cluster.wait_for(lambda: shape(cluster, 0, "slots") == 2, "the last good policy to reach the freed GPU")

    cluster.restart("plugin")
    assert [shape(cluster, index, "slots") for index in range(3)] == [2, 2, None]


def test_a_busy_gpu_that_is_excluded_takes_no_new_share(cluster, write_policy):
    write_policy("{match: {index: 7}, maxShares: 48}")
    cluster.apply(
        claim_template("first", "8Gi", selector=on_gpus(0)), pod("stays", HOLD, templates=["first"])
    )
    seen_by(cluster, "stays")
    write_policy("{match: {index: 0}, exclude: true}")
    cluster.wait_for(lambda: shape(cluster, 0, "closed") == "leaving", "the GPU to close")

    cluster.apply(claim_template("any", "8Gi", selector=on_gpus(0, 1)), pod("next", HOLD, templates=["any"]))
    assert list(seen_by(cluster, "next")) == [published(cluster)[1].uuid]
    first = ask(cluster, "status")["nodes"][0]["gpus"][0]
    assert (first["health"], first["withheld"]["reason"], first["largestFitBytes"]) == (
        "closed",
        "leaving",
        0,
    )
    assert [share["pods"] for share in first["shares"]] == [["stays"]]
