"""`doctor` on pods without a GPU that take what idle GPUs would need."""

from types import SimpleNamespace

import pytest

from dra_driver.names import Mode
from gpufrac.doctor.findings import Status, Unreadable
from gpufrac.doctor.stranding import check_stranding, read_bound_pod

ALLOCATABLE = {name: {"cpu": "40", "memory": "400Gi"} for name in "ab"}
# Four on each node. Two of a's are in use.
GPUS = [
    SimpleNamespace(node=node, mode=mode)
    for node, mode in zip("aaaabbbb", [Mode.WHOLE] * 2 + [None] * 6, strict=True)
]


def bound(name, node, cpu, memory="1Gi", owner="ReplicaSet", **spec):
    containers = [{"name": "main", "resources": {"requests": {"cpu": cpu, "memory": memory}}}]
    metadata = {"namespace": "team", "name": name, "ownerReferences": [{"kind": owner}]}
    return read_bound_pod(
        {"metadata": metadata, "spec": {"nodeName": node, "containers": containers, **spec}}
    )


def findings(*pods, cpu="16"):
    trainer = bound("trainer", "a", cpu, "100Gi", resourceClaims=[{"name": "gpu"}])
    return list(check_stranding(GPUS, ALLOCATABLE, [trainer, *pods]))


def test_the_gpus_that_such_pods_strand_are_counted_by_what_gpu_pods_take():
    (finding,) = findings(bound("web", "a", "9"), bound("etl", "b", "1", "290Gi"), bound("far", "c", "99"))
    assert (finding.status, finding.observed) == (Status.WARN, {"a": 1, "b": 2})
    assert "such as team/etl" in finding.message
    assert "3 idle GPUs" in finding.message
    assert "8 CPUs and 50Gi for each GPU" in finding.message
    assert "kubectl taint nodes" in finding.fix


@pytest.mark.parametrize(
    ("pods", "cpu", "expected"),
    [
        ([], "16", []),
        ([bound("agent", "b", "39", owner="DaemonSet"), bound("etcd", "a", "20", owner="Node")], "16", []),
        ([bound("web", "a", "8")], "16", [Status.PASS]),
        # The pod with the GPUs has left too little anyway.
        ([bound("web", "a", "2")], "38", [Status.PASS]),
    ],
)
def test_nobody_is_blamed_who_must_be_there_or_makes_no_difference(pods, cpu, expected):
    assert [each.status for each in findings(*pods, cpu=cpu)] == expected


def test_pods_that_cannot_be_listed_skip_the_check():
    assert [each.status for each in check_stranding(GPUS, ALLOCATABLE, Unreadable("forbidden"))] == [
        Status.SKIP
    ]
