"""Answers that were once confidently wrong, each with its right value."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.cluster.snapshot import Gpu, read_gpu
from dra_driver.cluster.taint_rules import read_taint_rule, taint_rules_path, tainted
from dra_driver.sizes import GIB, MIB, format_size, parse_quantity
from dra_driver.use_reports import UseReport
from dra_driver.wording import in_one_unit
from gpufrac.cluster.usage import Use
from gpufrac.cordon.cordoning import is_called
from gpufrac.explain.containers import GpuUser, cannot_start, crash
from gpufrac.explain.targets import readings
from gpufrac.output.top import draw_top, sort_uses
from tests.cli.insight_samples import CLASSES, explained, gpu_slice, held, snapshot, text
from tests.cluster.harness import claim_template

H100 = 80000 * MIB


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("78.1Gi, 40000Mi and 30Gi", "78.1Gi, 39Gi and 30Gi"),
        ("40000Mi and 39Gi", "40000Mi and 39936Mi"),
        ("8Gi, and 128Mi is free.", "8192Mi, and 128Mi is free."),
        ("40000Mi and 80000Mi", "40000Mi and 80000Mi"),
        ('`quantity("1500Mi")` and 2Gi', '`quantity("1500Mi")` and 2Gi'),
    ],
)
def test_sizes_side_by_side_have_one_unit(written, shown):
    assert in_one_unit(written) == (shown,)


@given(
    st.lists(st.integers(1, 200_000) | st.integers(1, 200).map(lambda n: n * 1024), min_size=2, max_size=4)
)
def test_one_unit_keeps_sizes_in_order_and_never_rounds_advice_up(mebibytes):
    sizes = sorted({each * MIB for each in mebibytes})
    shown = in_one_unit(*map(format_size, sizes))
    values = list(map(parse_quantity, shown))
    assert len({each[-2:] for each in shown}) == 1
    assert values == sorted(set(values))
    assert all(size - GIB / 10 < value <= size for size, value in zip(sizes, values, strict=True))


@pytest.mark.parametrize(("free", "advice"), [(128, "Wait for other pods"), (2048, "Ask for 2Gi or less")])
def test_nobody_is_told_to_ask_for_less_than_a_cuda_context(free, advice):
    cluster = snapshot([gpu_slice("a", 0)], [held("a", 0, f"{80000 - free}Mi")])
    assert explained(cluster, claim_template("c", "8Gi")).findings[0].fix.startswith(advice)


def use(pod="p", request=None, peak=None):
    return Use("team", pod, "main", "a", "gpu-0", 0, request, request, peak, peak, capacity=H100)


@given(st.integers(MIB, H100) | st.sampled_from([int(70.6 * GIB), H100 - MIB, H100]))
def test_a_suggestion_covers_the_peak_and_can_be_placed(peak):
    suggested = text(draw_top([use(peak=peak)], (), 200, everywhere=False)).split()[-1]
    assert peak <= parse_quantity(suggested) <= H100


def test_top_sorts_from_the_largest_down_and_unknown_comes_last():
    uses = [use("a", 10), use("b", 10, 9), use("c", 5, 1), use("d", 5, 8)]
    orders = {by: "".join(each.pod for each in sort_uses(uses, by)) for by in ("name", "peak", "unused")}
    assert orders == {"name": "abcd", "peak": "bdca", "unused": "cbda"}


@pytest.mark.parametrize(
    ("reason", "peak", "log", "verdict", "words"),
    [
        (
            "Error",
            None,
            "torch.OutOfMemoryError: CUDA out of memory.",
            "OutOfGpuMemory",
            "no use was sampled",
        ),
        ("Error", 3900, "", "OutOfGpuMemory", "limit is 4Gi, and its sampled peak 3.8Gi"),
        ("Error", 1024, "MemoryError: out of memory", "ContainerFailed", "sampled peak 1Gi"),
        ("OOMKilled", 3900, "", "ContainerFailed", "the node's RAM"),
    ],
)
def test_a_crash_is_blamed_on_gpu_memory_only_with_evidence(reason, peak, log, verdict, words):
    container = {
        "name": "main",
        "restartCount": 3,
        "lastState": {"terminated": {"exitCode": 1, "reason": reason}},
    }
    sizes = {"capacity_bytes": H100, "request_bytes": 4 * GIB, "limit_bytes": 4 * GIB}
    report = UseReport(time="", pod="p", container="main", peak_bytes=peak and peak * MIB, **sizes)
    finding = crash(container, GpuUser(None, report, log))
    assert finding.reason == verdict
    assert words in finding.message


def test_a_tenant_who_cannot_see_the_gpu_is_still_told_of_its_fault():
    ended = {"terminated": {"exitCode": 1, "reason": "Error"}}
    status = {
        "phase": "Running",
        "containerStatuses": [{"name": "main", "restartCount": 3, "lastState": ended}],
    }
    found = explained(
        snapshot([], sees_slices=False, sees_nodes=False, unseen=("slices",)),
        claim_template("c", "10Gi"),
        claim=held("a", 0, "10Gi"),
        events=[("GpuUnhealthy", "gpu-0 has Xid 79")],
        status=status,
        nodeName="a",
    )
    assert [each.reason for each in found.findings] == ["GpuUnhealthy"]


def test_a_container_that_cannot_be_created_gets_the_kubelets_cause():
    def causes(**waiting):
        return [each.message for each in cannot_start({"name": "main", "state": {"waiting": waiting}})]

    assert causes(reason="ContainerCreating") == []
    assert causes(reason="ErrImagePull", message="denied") == [
        "Container main cannot start (ErrImagePull): denied"
    ]


@pytest.mark.parametrize(
    ("typed", "first"),
    [
        ("web", ("pod", "here", "web")),
        ("shop/web", ("pod", "shop", "web")),
        ("Deploy/web", ("deployment", "here", "web")),
        ("statefulset.apps/db", ("statefulset", "here", "db")),
        ("job train", ("job", "here", "train")),
    ],
)
def test_explain_takes_what_people_type(typed, first):
    assert readings(tuple(typed.split()), "here")[0] == first


def test_a_namespace_may_have_the_name_of_a_kind():
    assert readings(("jobs/train",), "here") == [("job", "here", "train"), ("pod", "jobs", "train")]


def test_a_gpu_that_no_longer_tells_its_uuid_is_still_found_by_it():
    uuid = "gpu-4bb2613f-bf5e-c8f5-a839-45d90576654d"
    assert [is_called(Gpu("a", f"a/{name}"), uuid) for name in ("gpu-4bb2613f", "gpu-00000000")] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("selector", "taints", "doubted"),
    [
        ({}, 1, False),
        ({"pool": "a/gpu-1"}, 0, False),
        ({"deviceClassName": "absent"}, 0, False),
        ({"device": "gpu-0-slot-1"}, 0, True),
        ({"selectors": [{"cel": {"expression": "[1].exists(i, i == 1)"}}]}, 0, True),
    ],
)
def test_a_taint_rule_is_applied_or_else_doubted(selector, taints, doubted):
    spec = {"deviceSelector": selector, "taint": {"key": "k", "effect": "NoSchedule"}}
    rule = read_taint_rule({"metadata": {"name": "r"}, "spec": spec})
    gpu = tainted(read_gpu(gpu_slice("a", 0, slots=2)), [rule], CLASSES)
    assert (len(gpu.taints), bool(gpu.doubt)) == (taints, doubted)


def test_taint_rules_are_read_in_the_version_that_is_served():
    served = {
        "/apis/resource.k8s.io/v1": {"resources": [{"name": "resourceslices"}]},
        "/apis/resource.k8s.io/v1beta2": {"resources": [{"name": "devicetaintrules"}]},
    }
    assert taint_rules_path(served.get) == "/apis/resource.k8s.io/v1beta2/devicetaintrules"
    assert taint_rules_path({}.get) is None
