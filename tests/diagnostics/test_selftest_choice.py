"""Which GPUs the cluster's selftest sends its pods to."""

import threading

import pytest

from dra_driver.kube import CLAIMS, CLASSES, NODES, SLICES
from dra_driver.policy.classes import RESERVATION_ANNOTATION, write_reservation
from gpufrac.selftest.cluster import run_cluster_selftest
from tests.cli.insight_samples import gpu_slice, node
from tests.shared.api_server import ApiServer

TIER_CLASS = {"metadata": {"annotations": {RESERVATION_ANNOTATION: write_reservation("gold", ["ours"])}}}


def chosen(namespace, slices, classes=()):
    """The pool for each mode. With `classes` None they are forbidden, as every write is."""
    lists = {NODES.path(): [node("a")], SLICES.path(): slices, CLAIMS.path(): [], CLASSES.path(): classes}

    def answer(request):
        items = lists.get(request.route)
        return (403, {"message": "forbidden"}) if items is None else (200, {"metadata": {}, "items": items})

    with ApiServer(answer) as server:
        report = run_cluster_selftest(server.kube(), namespace, "image", None, 5, threading.Event(), print)
    return list(report.subject["gpus"].values())


@pytest.mark.parametrize(
    ("namespace", "classes", "pool"),
    [("ours", [TIER_CLASS], "a/gpu-0"), ("theirs", [TIER_CLASS], "a/gpu-1"), ("theirs", None, "a/gpu-1")],
)
def test_pods_go_only_where_the_namespaces_claims_can(namespace, classes, pool):
    slices = [gpu_slice("a", 0, tier="gold", reserved=True), gpu_slice("a", 1)]
    assert chosen(namespace, slices, classes) == [pool, pool]


def test_a_slice_of_another_release_is_passed_over():
    slices = [gpu_slice("a", 0, computeMode="quantum"), gpu_slice("a", 1)]
    assert chosen("ours", slices) == ["a/gpu-1", "a/gpu-1"]
