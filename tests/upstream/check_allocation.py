"""What each release's allocator makes of gpufrac's slices, classes and claims."""

from functools import partial

import pytest

from controller.cluster import device_classes
from controller.translation import packing
from controller.translation.workloads import sites_of
from dra_driver.kube import CLAIM_TEMPLATES
from tests.controller.translation.samples import long, pod
from tests.upstream.cluster import EXAMPLES, Cluster, Grant, RefusedError, manifests_in
from tests.upstream.nodes import H100, L40S, Node
from tests.upstream.releases import UpstreamError

SM, WHOLE = "sm-sharing", "whole"


@pytest.fixture(params=["default", "needed", "alpha"])
def cluster_of(judge, request):
    return partial(Cluster, judge, gates=request.param)


def sized(size, mode="time-slicing", gpus=1, **spec):
    annotations = {long("app", "memory.request"): size, long("app", "compute.mode"): mode}
    return pod(annotations | {"gpu-fraction-num-devices": str(gpus)}, **spec)


def portion(amount):
    return pod({"gpu-fraction": amount})


def limited(limits):
    asking = pod({})
    asking["spec"]["containers"][0]["resources"] = {"limits": limits}
    return asking


def policy(name):
    return f"--policy={EXAMPLES / 'policies' / name}.yaml"


def by_hand(cluster, device_class, namespace="team", **request):
    """A pod with a claim that the translator did not write."""
    requests = [{"name": "gpu", "exactly": {"deviceClassName": device_class, **request}}]
    template = {"apiVersion": CLAIM_TEMPLATES.api_version, "kind": "ResourceClaimTemplate"}
    template |= {"metadata": {"name": device_class}, "spec": {"spec": {"devices": {"requests": requests}}}}
    cluster.apply(template, namespace)
    return pod({}, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": device_class}])


def memory(size):
    return {"requests": {"memory": size}}


@pytest.mark.parametrize("placement", ["--placement=pack", "--placement=none", "--plain-claims"])
def test_shares_fill_a_gpu_to_the_last_mib(cluster_of, placement):
    cluster = cluster_of([Node("a", [H100])], placement)
    assert cluster.fill(sized("30Gi")) == [Grant("a/gpu-0", 30720)] * 2
    assert cluster.run(sized("18561Mi")) == []
    assert cluster.run(pod({"gpu-memory": "18560"})) == [Grant("a/gpu-0", 18560)]
    assert cluster.run(sized("1Mi")) == []
    consumed = [result["consumedCapacity"] for result in cluster.results]
    assert consumed == [{"memory": size, "shares": "1"} for size in ("30Gi", "30Gi", "18560Mi")]


def test_a_gpu_takes_48_shares(cluster_of):
    assert cluster_of([Node("a", [H100])]).fill(sized("1Mi")) == [Grant("a/gpu-0", 1)] * 48


def test_a_size_is_rounded_up_and_no_size_takes_everything(cluster_of):
    cluster = cluster_of([Node("a", [H100] * 2)])
    (rounded,) = cluster.run(by_hand(cluster, "fraction-sm-sharing", capacity=memory("1G")))
    (everything,) = cluster.run(by_hand(cluster, "fraction-time-slicing"))
    assert (rounded.mib, everything.mib) == (954, 80000)


def test_a_portion_is_of_whichever_gpu_it_gets(cluster_of):
    cluster = cluster_of([Node("a", [H100, L40S]), Node("b", [L40S])])
    quarters = [Grant("a/gpu-0", 20000), Grant("a/gpu-1", 11100), Grant("b/gpu-0", 11100)]
    first = cluster.run(portion("0.25"))
    assert first == [quarters[1]], "the smallest size comes first"
    assert sorted(first + cluster.fill(portion("0.25"))) == sorted(quarters * 4)


def test_a_size_passes_over_gpus_that_are_too_small(cluster_of):
    assert cluster_of([Node("a", [L40S, H100, L40S])]).fill(sized("50Gi")) == [Grant("a/gpu-1", 51200)]


@pytest.mark.parametrize("gpus", [2, 3, 4, 8])
def test_several_gpus_are_distinct_and_on_one_node(cluster_of, gpus):
    cluster = cluster_of([Node("small", [H100] * (gpus - 1)), Node("large", [H100] * gpus)])
    assert cluster.run(sized("1Gi", SM, gpus)) == [Grant(f"large/gpu-{at}", 1024, SM) for at in range(gpus)]


def test_modes_stay_apart(cluster_of):
    cluster = cluster_of([Node("a", [H100] * 3)], "--translate-whole-gpus")
    (sliced,), (shared,) = cluster.run(sized("40000Mi")), cluster.run(sized("40000Mi", SM))
    (whole,) = cluster.fill(limited({"nvidia.com/gpu": "1"}))
    assert [grant[1:] for grant in (sliced, shared, whole)] == [
        (40000, "time-slicing"),
        (40000, SM),
        (80000, WHOLE),
    ]
    assert len({sliced.gpu, shared.gpu, whole.gpu}) == 3
    assert cluster.fill(sized("40000Mi", SM)) == [shared]
    assert cluster.fill(sized("40000Mi")) == [sliced]


@pytest.mark.parametrize("busy", ["gpu-0", "gpu-1"])
@pytest.mark.parametrize(("placement", "joins"), [("pack", True), ("spread", False)])
def test_placement_orders_a_nodes_gpus(cluster_of, placement, joins, busy):
    cluster = cluster_of([Node("a", [H100] * 2, modes={busy: "time-slicing"})], f"--placement={placement}")
    (grant,) = cluster.run(sized("1Gi"))
    assert (grant.gpu == f"a/{busy}") == joins
    assert cluster.results[0]["request"].endswith("/in-use" if joins else "/idle")


def test_tainted_and_withdrawn_gpus_are_passed_over(cluster_of):
    nodes = [
        Node("empty", [H100], withdrawn=("gpu-0",)),
        Node("a", [H100] * 3, faults={"gpu-0": "xid-79"}, withdrawn=("gpu-1",)),
    ]
    assert cluster_of(nodes).fill(portion("0.5")) == [Grant("a/gpu-2", 40000)] * 2


def test_a_reserved_tier_is_for_its_namespaces_alone(cluster_of):
    cluster = cluster_of([Node("a", [H100] * 3)], policy("reserved"))
    assert cluster.fill(sized("50Gi")) == [Grant("a/gpu-2", 51200)]
    assert cluster.fill(sized("20Gi"), "production") == sorted(
        [Grant("a/gpu-0", 20480), Grant("a/gpu-1", 20480)] * 3
    )
    with pytest.raises(RefusedError, match="production"):
        by_hand(cluster, "fraction-time-slicing-production", capacity=memory("1Gi"))


def test_a_tiers_class_keeps_to_its_gpu_and_its_number_of_shares(cluster_of):
    cluster = cluster_of([Node("a", [H100] * 3)], policy("tiers"))
    latency = by_hand(cluster, "fraction-sm-sharing-latency", capacity=memory("1Gi"))
    batch = by_hand(cluster, "fraction-time-slicing-batch", capacity=memory("1Gi"))
    assert cluster.fill(latency) == [Grant("a/gpu-0", 1024, SM)] * 2
    assert cluster.fill(batch) == [Grant("a/gpu-1", 1024)] * 8


def test_a_node_group_offers_only_its_mode(cluster_of):
    nodes = [Node(pool, [H100], {"pool": pool}) for pool in ("training", "inference", "notebooks")]
    cluster = cluster_of(nodes, policy("autoscaled"))
    assert cluster.fill(sized("50Gi")) == [Grant("notebooks/gpu-0", 51200)]
    assert cluster.fill(sized("50Gi", SM)) == [Grant("inference/gpu-0", 51200, SM)]
    assert cluster.fill(by_hand(cluster, "whole-device")) == [Grant("training/gpu-0", 80000, WHOLE)]


@pytest.mark.parametrize("consumable_capacity", [True, False])
def test_named_slots_are_for_their_name_alone(cluster_of, consumable_capacity):
    node = Node("a", [H100, H100, L40S, H100], {"example.com/migration": "started"})
    cluster = cluster_of([node], policy("slots"), consumable_capacity=consumable_capacity)
    assert {grant.gpu for grant in cluster.fill(sized("10000Mi", SM))} == {"a/gpu-3"}
    assert cluster.fill(limited({"example.com/l40s-quarter": "1"})) == [Grant("a/gpu-2", 11100, SM)] * 4


def test_a_share_keeps_off_open_slots_unless_it_can_reach_nothing_else(cluster_of, tmp_path):
    rules = tmp_path / "policy.yaml"
    rules.write_text(
        "apiVersion: fractions.dra.internal/v1alpha1\nkind: SharingPolicy\n"
        "rules: [{match: {nodeLabels: {pool: slots}}, replicas: 4}]\n"
    )
    cluster = cluster_of([Node("a", [H100], {"pool": "slots"}), Node("b", [H100])], f"--policy={rules}")
    assert cluster.fill(sized("15Gi")) == [Grant("b/gpu-0", 15360)] * 5
    assert cluster.fill(sized("30Gi", nodeSelector={"pool": "slots"})) == [Grant("a/gpu-0", 20000)] * 4


@pytest.mark.parametrize(
    ("asking", "slots_of_each"),
    [
        (sized("10000Mi"), {"a/gpu-0": [1] * 8, "a/gpu-1": [2] * 4}),
        (sized("20Gi"), {"a/gpu-0": [3] * 2, "a/gpu-1": [4] * 2}),
        (portion("0.3"), {"a/gpu-0": [3] * 2, "a/gpu-1": [3] * 2}),
        (limited({"nvidia.com/gpu": "1"}), {"a/gpu-0": [8], "a/gpu-1": [8]}),
    ],
    ids=["10000Mi", "20Gi", "0.3", "whole"],
)
def test_fallback_slots_of_one_gpu_cover_a_fraction(cluster_of, asking, slots_of_each):
    cluster = cluster_of([Node("a", [H100, L40S])], "--translate-whole-gpus", consumable_capacity=False)
    found = {}
    while grants := cluster.run(asking):
        (slot,) = set(grants)
        assert slot.mib == {"a/gpu-0": 10000, "a/gpu-1": 5550}[slot.gpu]
        found.setdefault(slot.gpu, []).append(len(grants))
    assert found == slots_of_each


# The MiB that each pod of a file is granted, when it has a node of eight H100s to itself.
GRANTED = {
    "burst-neighbour": [[30720]],
    "burst": [[40960]],
    "kai/development-job": [[40000] * 2],
    "kai/inference-server": [[40960] * 4],
    "migration/device-plugin-pods": [[40000], [10000]],
    "migration/hami-pod": [[3000, 3000, 20000]],
    "migration/whole-gpu-job": [[80000] * 2],
    "out-of-memory": [[4096]],
    "schedulers/kai-gang": [[30720]],
    "schedulers/kueue-queue": [[30720] * 2],
    "schedulers/volcano-gang": [[30720]],
    "schedulers/volcano-queue": [[30720] * 2],
    "several-containers": [[2048, 12288]],
    "several-gpus": [[10240, 20480]],
    "share-a-gpu": [[49152], [16384]],
    "sm-sharing": [[40960], [8192]],
    "waiting": [[32768]],
    "whole-device": [[80000]],
    "workloads/embeddings": [[4096]],
    "workloads/fine-tuning": [[36864] * 4],
    "workloads/vllm": [[24576]],
}


def apply_example(cluster, name):
    manifests = manifests_in(EXAMPLES / f"{name}.yaml")
    return [sorted(grant.mib for grant in grants) for each in manifests for grants in cluster.apply(each)]


def test_every_example_with_a_pod_is_listed():
    with_pods = [path for path in EXAMPLES.rglob("*.yaml") if any(map(sites_of, manifests_in(path)))]
    assert {str(path.relative_to(EXAMPLES).with_suffix("")) for path in with_pods} == set(GRANTED)


@pytest.mark.parametrize("name", GRANTED)
def test_an_example_gets_what_it_asks_for(cluster_of, name):
    flags = ["--translate-hami", "--translate-whole-gpus", policy("device-plugin")]
    cluster = cluster_of([Node("a", [H100] * 8)], *(flags if name.startswith("migration/") else ()))
    assert apply_example(cluster, name) == GRANTED[name]


def test_the_waiting_example_waits(cluster_of):
    cluster = cluster_of([Node("a", [H100] * 2)])
    apply_example(cluster, "share-a-gpu")
    assert apply_example(cluster, "waiting") == [[]]


@pytest.mark.parametrize(
    ("selector", "complaint"),
    [
        ("device.attributes[", "Syntax error"),
        ('device.attributes["fractions.dra.internal"].absent', "no such key: absent"),
        ("device.attributes.all(a, " * 5 + "true" + ")" * 5, "over the limit"),
    ],
    ids=["malformed", "fails-on-a-device", "too-costly"],
)
def test_a_broken_selector_in_a_claim_is_reported(judge, monkeypatch, selector, complaint):
    monkeypatch.setitem(packing._STATES, "in-use", selector)
    with pytest.raises(UpstreamError, match=complaint):
        Cluster(judge, [Node("a", [H100])]).run(sized("1Gi"))


def test_a_broken_selector_in_a_generated_class_is_reported(judge, monkeypatch):
    monkeypatch.setattr(device_classes, "cel_literal", str)
    with pytest.raises(UpstreamError, match="undeclared reference to 'batch'"):
        Cluster(judge, [Node("a", [H100] * 2)], policy("tiers"))
