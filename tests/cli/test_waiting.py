"""Why a pod waits. tests/cluster/test_explain.py holds the same reasons against the real scheduler."""

import itertools
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.translation.claims.spec import plan_claim
from controller.translation.model import GpuFraction, Portion, Supply
from dra_driver.cluster.needs import extended_resource_claim
from dra_driver.names import DRIVER, Mode
from dra_driver.sizes import MIB
from tests.cli.insight_samples import CLASSES, explained, gpu_slice, held, node, reasons, snapshot
from tests.cluster.harness import claim_template

TWO = [gpu_slice("a", 0), gpu_slice("a", 1)]
SMALL = claim_template("c", "1Gi")


def with_request(template, **fields):
    template["spec"]["spec"]["devices"]["requests"][0]["exactly"] |= fields
    return template


def withdrawn(resource_slice):
    del resource_slice["spec"]["devices"]
    return resource_slice


@pytest.mark.parametrize(
    ("cluster", "template", "expected"),
    [
        (snapshot([]), SMALL, ["NoGpus"]),
        (snapshot([withdrawn(gpu_slice("a", 0))]), SMALL, ["NoGpus", "GpuWithdrawn"]),
        (snapshot(TWO), SMALL, ["GpusAvailable"]),
        (snapshot([gpu_slice("a", 0, offers=[Mode.WHOLE])]), SMALL, ["ModeNotOffered"]),
        (snapshot([gpu_slice("a", 0, "9Gi", slots=2, resourceName="x/y")]), SMALL, ["NoGpuMatches"]),
        (snapshot([gpu_slice("a", 0, "512Mi", slots=2)]), SMALL, ["TooLarge"]),
        (snapshot([gpu_slice("a", 0, "512Mi", slots=2, fallback=True)]), SMALL, ["GateOff"]),
        (snapshot([gpu_slice("a", 0), gpu_slice("b", 0)]), claim_template("c", "1Gi", "1Gi"), ["TooFewGpus"]),
        (
            snapshot([gpu_slice("a", n) for n in range(16)]),
            claim_template("c", *["1Gi"] * 17),
            ["TooFewGpus"],
        ),
        (snapshot(TWO, [held("a", 0, "70Gi")]), claim_template("c", "9Gi", "9Gi"), ["NoRoom"]),
        (snapshot(TWO, [held("a", n, "80000Mi", "whole") for n in (0, 1)]), SMALL, ["NoRoom"]),
        (
            snapshot(TWO, [held("a", n, "1Gi") for n in (0, 1)]),
            claim_template("c", device_class="whole-device"),
            ["NoRoom"],
        ),
        (
            snapshot([gpu_slice("a", 0, computeMode="sm-sharing"), gpu_slice("a", 1, fault="ecc")]),
            SMALL,
            ["GpuUnhealthy", "OtherMode"],
        ),
        (
            snapshot([gpu_slice("a", 0, fault="ecc")]),
            with_request(claim_template("c", "1Gi"), tolerations=[{"operator": "Exists"}]),
            ["GpusAvailable"],
        ),
        (snapshot(TWO), with_request(claim_template("c"), allocationMode="All"), ["Undecided"]),
        (snapshot(TWO, sees_all_claims=False), SMALL, ["Undecided"]),
        (snapshot(TWO, sees_all_claims=False), claim_template("c", "90Gi"), ["TooLarge"]),
        (snapshot([], sees_slices=False), SMALL, ["Undecided"]),
    ],
)
def test_reasons(cluster, template, expected):
    assert reasons(explained(cluster, template)) == expected


def test_a_taint_matters_only_where_the_room_is():
    taint = {"key": "team", "value": "x", "effect": "NoSchedule"}
    cluster = snapshot(
        [gpu_slice("a", 0), gpu_slice("b", 0)],
        [held("a", 0, "80000Mi")],
        [node("a"), node("b", taints=[taint])],
    )
    (finding,) = explained(cluster, SMALL).findings
    assert finding.message == "It would fit b, but does not tolerate team=x:NoSchedule."
    assert reasons(explained(cluster, SMALL, tolerations=[{"key": "team", "value": "y"}])) == [finding.reason]
    assert reasons(explained(cluster, SMALL, tolerations=[{"key": "team", "value": "x"}])) == [
        "GpusAvailable"
    ]


def test_a_portion_is_weighed_on_each_size_by_its_own_band():
    half = GpuFraction(Portion(Fraction(1, 2), Fraction(1, 2)), Mode.TIME_SLICING, 1, None)
    template = {
        "metadata": {"name": "c"},
        "spec": {"spec": plan_claim(half, Supply((44000 * MIB, 80000 * MIB)))},
    }
    slices = [gpu_slice("a", 0), gpu_slice("a", 1, "44000Mi")]
    # 30000Mi is free on the large GPU: enough for half of the small one, but not for half of itself.
    large = held("a", 0, "50000Mi")
    assert reasons(explained(snapshot(slices, [large, held("a", 1, "22000Mi")]), template)) == [
        "GpusAvailable"
    ]
    (finding,) = explained(snapshot(slices, [large, held("a", 1, "22001Mi")]), template).findings
    assert finding.reason == "MemorySplit"
    assert reasons(explained(snapshot([gpu_slice("a", 0, "140Gi")]), template)) == ["NoGpuMatches"]


def test_slots_that_must_share_a_gpu():
    template = with_request(claim_template("c"), count=2)
    template["spec"]["spec"]["devices"]["constraints"] = [{"matchAttribute": f"{DRIVER}/uuid"}]
    slices = [gpu_slice("a", index, "10Gi", slots=2) for index in (0, 1)]
    assert reasons(explained(snapshot(slices, [held("a", 0, None)]), template)) == ["GpusAvailable"]
    assert reasons(explained(snapshot(slices, [held("a", n, None) for n in (0, 1)]), template)) == [
        "NoFreeSlot"
    ]


def test_two_modes_need_two_gpus_and_an_allocated_claim_ties_the_node():
    other = claim_template("d", "1Gi", device_class="fraction-sm-sharing")
    assert reasons(explained(snapshot(TWO[:1]), SMALL, other)) == ["TooFewGpus"]
    mine = held("a", 0, "1Gi")
    cluster = snapshot([gpu_slice("a", 0), gpu_slice("b", 0)], [mine])
    assert reasons(explained(cluster, SMALL, other, claim=mine)) == ["OtherMode"]


def test_nothing_is_promised_about_evictions_where_the_pods_cannot_be_seen():
    cluster = snapshot(TWO[:1], [held("a", 0, "80000Mi")])
    assert "To tell whether pods can be evicted for it" in explained(cluster, SMALL).findings[0].fix


def test_a_resource_limit_that_a_class_serves_is_a_request():
    classes = {
        "light": {"spec": CLASSES["fraction-time-slicing"]["spec"] | {"extendedResourceName": "x/light"}}
    }
    pod = {"spec": {"containers": [{"name": "app", "resources": {"limits": {"x/light": "2", "cpu": "1"}}}]}}
    (request,) = extended_resource_claim(pod, classes).devices["requests"]
    assert request["exactly"] == {"deviceClassName": "light", "count": 2}


@given(
    taken=st.lists(st.integers(0, 8), min_size=1, max_size=4),
    asked=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    distinct=st.booleans(),
)
def test_room_is_reported_exactly_when_some_placement_fits(taken, asked, distinct):
    slices = [gpu_slice("a", index, "8Gi") for index in range(len(taken))]
    claims = [held("a", index, f"{size}Gi") for index, size in enumerate(taken) if size]
    template = claim_template("c", *(f"{size}Gi" for size in asked))
    if not distinct:
        template["spec"]["spec"]["devices"].pop("constraints", None)
    fits = any(
        all(
            used + sum(size for size, at in zip(asked, where, strict=True) if at == gpu) <= 8
            for gpu, used in enumerate(taken)
        )
        for where in itertools.product(range(len(taken)), repeat=len(asked))
        if not distinct or len(set(where)) == len(where)
    )
    (reason,) = reasons(explained(snapshot(slices, claims), template))
    assert reason in (["GpusAvailable"] if fits else ["TooLarge", "TooFewGpus", "NoRoom", "MemorySplit"])
