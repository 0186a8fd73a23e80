"""Where the real scheduler puts translated pods, on nodes that have no kubelet."""

import contextlib
import json

import pytest

from benchmarks.connection import SandboxKube
from benchmarks.fleet import Fleet, FleetNode, fleet_pod, like_nodes
from benchmarks.packing import Plan, Run, summarise
from benchmarks.tenants import Tenants
from controller.translation.claims.fleet import Fleet as KnownGpus
from controller.translation.packing import Packing, Placement, place
from controller.translation.translator import Settings, translate_to_native
from dra_driver.kube import PODS
from sandbox.api import ApiError
from tests.controller.translation.samples import long


@contextlib.contextmanager
def tenants_on(cluster, nodes, name="fleet"):
    kube = SandboxKube(cluster.sandbox)
    with Fleet(kube, nodes) as fleet, Tenants(kube, fleet, f"{cluster.namespace}-{name}") as tenants:
        yield kube, fleet, tenants


def fraction(name, mib, mode="time-slicing", devices=1, **spec):
    annotations = {
        long("main", "memory.request"): f"{mib}Mi",
        long("main", "compute.mode"): mode,
        "gpu-fraction-num-devices": str(devices),
    }
    return fleet_pod(name, annotations, requests={"cpu": "8"}, **spec)


def touched(tenants):
    """How many nodes, and how many GPUs."""
    shares = tenants.settled_shares()
    assert not tenants.over_booked()
    return len({each.node for each in shares}), len({each.gpu for each in shares})


def test_pods_fill_one_gpu_and_one_node_before_the_next_and_all_that_fit_are_placed(cluster):
    # These take no pod. Without them the sandbox's own node, which has few CPUs, has so many of the GPUs that
    # CPU counts as short, and nodes are then not kept empty.
    bystanders = [FleetNode(f"bystander-{number}", allocatable={"pods": "0"}) for number in range(3)]
    with tenants_on(cluster, [*like_nodes(3, "h100=3"), *bystanders]) as (_, _, tenants):
        for number in range(3):
            tenants.add_all([fraction(f"small-{number}", 20000)])
            assert touched(tenants) == (1, 1)
        # The last quarter of the GPU that is in use, and an idle one.
        tenants.add_all([fraction("pair", 20000, devices=2)])
        assert touched(tenants) == (1, 2)
        tenants.add_all([fraction("other-mode", 40000, "sm-sharing")])
        assert touched(tenants) == (1, 3)
        tenants.add_all([fraction("large", 70000)])
        assert touched(tenants) == (2, 4)

        # Only the last node still has three GPUs with this much room.
        tenants.add_all([fraction("triple", 80000, devices=3)])
        tenants.add_all([fraction(f"rest-{number}", 60000) for number in range(3)])
        assert touched(tenants) == (3, 9)
        assert tenants.add([fraction("no-room", 40000)]) == {"no-room"}
        assert len(cluster.api.items("ResourceClaimTemplate", tenants.namespace)) == 7


def test_spreading_takes_an_empty_node_and_then_an_idle_gpu(cluster):
    with tenants_on(cluster, like_nodes(2, "h100=3")) as (_, _, tenants):
        for number, expected in enumerate([(1, 1), (2, 2), (2, 3), (2, 4), (2, 5), (2, 6), (2, 6)]):
            native = translate_to_native(fraction(f"pod-{number}", 1000), KnownGpus(), Settings())
            spread = place(native, Packing(Placement.SPREAD))
            cluster.api.apply(spread.templates[0].manifest({}), tenants.namespace)
            tenants.add_all([spread.manifest])
            assert touched(tenants) == expected


def test_packing_costs_a_pod_nothing_under_resource_quotas(cluster):
    def quota(name, hard, **spec):
        return {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": name},
            "spec": {"hard": hard, **spec},
        }

    def dry_run():
        return json.loads(
            cluster.api.request("POST", f"{PODS.path(cluster.namespace)}?dryRun=All", fraction("one", 1000))
        )

    def terms(pod):
        preferred = pod["spec"]["affinity"]["podAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
        return ["namespaceSelector" in each["podAffinityTerm"] for each in preferred]

    assert terms(dry_run()) == [True, True]
    devices = "fraction-time-slicing.deviceclass.resource.k8s.io/devices"
    scope = {"matchExpressions": [{"scopeName": "CrossNamespacePodAffinity", "operator": "Exists"}]}
    cluster.apply(quota("confined", {"pods": "0"}, scopeSelector=scope), quota("devices", {devices: "1"}))
    cluster.wait_for(
        lambda: all(each["status"].get("used") for each in cluster.items("ResourceQuota")), "the quotas"
    )
    crossing = fleet_pod(
        "crossing",
        {},
        affinity={
            "podAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": [
                    {"topologyKey": "zone", "namespaceSelector": {}}
                ]
            }
        },
    )
    with pytest.raises(ApiError, match="exceeded quota: confined"):
        cluster.apply(crossing)

    (made,) = cluster.wait_for(
        lambda: cluster.apply(fraction("one", 1000)), "the controller to see the quota"
    )
    assert terms(made) == [False, False]
    (claim,) = cluster.wait_for(
        lambda: cluster.items("ResourceClaim"), "two subrequests to count as one device"
    )
    assert [each["name"] for each in claim["spec"]["devices"]["requests"][0]["firstAvailable"]] == [
        "in-use",
        "idle",
    ]


def test_a_steered_pod_without_a_gpu_leaves_the_emptiest_node_to_its_gpus(cluster):
    args = cluster.sandbox.settings.args
    cluster.sandbox.reconfigure(args={**args, "controller": ["--steer-other-pods"]})
    try:
        with tenants_on(cluster, like_nodes(2, "h100=1")) as (kube, _, tenants):
            path, web = PODS.path(tenants.namespace), fleet_pod("web", {}, requests={"cpu": "100"})

            def is_steered(pod):
                return "affinity" in kube.create(path, pod, dryRun="All")["spec"]

            tenants.add_all([fraction("tenant", 70000)])
            (share,) = tenants.settled_shares()
            cluster.wait_for(lambda: is_steered(web), "the controller to know the pods")
            tenants.add_all([web])
            assert kube.get(PODS.path(tenants.namespace, "web"))["spec"]["nodeName"] == share.node

            owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": "1"}
            agent = fleet_pod("agent", {}, requests={"cpu": "1"})
            assert is_steered(agent)
            assert not is_steered(agent | {"metadata": {"name": "agent", "ownerReferences": [owner]}})
    finally:
        cluster.sandbox.reconfigure(args=args)


def test_the_benchmark_counts_what_the_scheduler_allocated(cluster):
    with tenants_on(cluster, like_nodes(2, "h100=2")) as (kube, fleet, tenants):
        # Few seeds fit on four GPUs however a wave's pods happen to split them between the modes.
        run = Run(kube, fleet, tenants, Plan(seed=10, wave=4, turnover=0.3))
        half = summarise(run.half_load(lambda sample: None))
        assert 0.5 <= half["memory_booked"] < 0.62
        assert half["gpus_needed"] <= half["gpus_in_use"] == 4 - half["gpus_free"]

        full = run.full_load()
        pods = cluster.api.items("Pod", tenants.namespace)
        assert sum("nodeName" in each["spec"] for each in pods) == len(pods) - 1 == full["pods"]["gpufrac"]
        assert full["pods"]["whole_gpus"] == 4 < full["pods"]["gpufrac"] <= full["pods"]["memory_alone"]
        assert full["end"]["gpus_free"] == 0
