"""What Cluster Autoscaler would conclude about a new node. It is not run: it asks the scheduler's own filters
about a copy of an existing node, and these tests put such a copy before the real scheduler."""

import contextlib

from benchmarks.fleet import FleetNode
from dra_driver import assets
from dra_driver.policy import GpuFacts, load_policy
from tests.cluster.test_packing import fraction, tenants_on


@contextlib.contextmanager
def modelled_on(cluster, node):
    """As in Cluster Autoscaler's SanitizedNodeResourceSlices: new names, and the devices as they are."""
    original, name = cluster.api.get("Node", node), f"template-for-{node}"
    labels = original["metadata"]["labels"] | {"kubernetes.io/hostname": name}
    cluster.api.create(original | {"metadata": {"name": name, "labels": labels}})
    try:
        for each in cluster.api.items("ResourceSlice", fields=f"spec.nodeName={node}"):
            pool = each["spec"]["pool"] | {"name": f"{each['spec']['pool']['name']}-copy"}
            cluster.api.create(
                {
                    "apiVersion": "resource.k8s.io/v1",
                    "kind": "ResourceSlice",
                    "metadata": {"name": f"{each['metadata']['name']}-copy"},
                    "spec": each["spec"] | {"nodeName": name, "pool": pool},
                }
            )
        cluster.wait_for(lambda: len(cluster.api.get("Node", name)["spec"]["taints"]) == 1, "the copy")
        yield name
    finally:
        for each in cluster.api.items("ResourceSlice", fields=f"spec.nodeName={name}"):
            cluster.api.delete("ResourceSlice", each["metadata"]["name"])
        cluster.api.delete("Node", name)


def node_of(cluster, tenants, pod):
    return cluster.api.get("Pod", pod, tenants.namespace)["spec"].get("nodeName")


def test_a_full_group_grows_only_for_its_own_mode_so_each_mode_gets_a_group(cluster):
    policy = load_policy(assets.folder("examples") / "policies/autoscaled.yaml")
    facts = GpuFacts(index=0, uuid="GPU-0", product="H100")
    groups = [
        FleetNode(pool, "h100=1", policy.resolve([facts], {"pool": pool})["GPU-0"])
        for pool in ("notebooks", "inference")
    ]
    with tenants_on(cluster, groups) as (_, _, tenants):
        # The policy keeps notebooks off the inference group, however many there are.
        tenants.add_all([fraction("notebook", 80000)])
        assert tenants.add([fraction("notebook-2", 1000)]) == {"notebook-2"}
        tenants.remove(["notebook-2"])
        tenants.add_all([fraction("model", 80000, "sm-sharing")])
        tenants.settled_shares()
        with modelled_on(cluster, "inference") as copy:
            tenants.add_all([fraction("model-2", 40000, "sm-sharing")])
            assert node_of(cluster, tenants, "model-2") == copy
            tenants.remove(["model-2"])

    with tenants_on(cluster, [FleetNode("any-mode", "h100=1")], "mixed") as (_, _, tenants):
        tenants.add_all([fraction("notebook", 80000)])
        tenants.settled_shares()
        with modelled_on(cluster, "any-mode") as copy:
            tenants.add_all([fraction("notebook-2", 1000)])
            assert node_of(cluster, tenants, "notebook-2") == copy
            assert tenants.add([fraction("model", 1000, "sm-sharing")]) == {"model"}
            tenants.remove(["notebook-2", "model"])
