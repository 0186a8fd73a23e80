"""Making room, through the real scheduler. The rules of who goes are in tests/room/."""

import contextlib
import json

import pytest

from benchmarks.connection import SandboxKube
from benchmarks.fleet import Fleet, FleetNode, fleet_pod
from benchmarks.room.kubelets import Kubelets
from dra_driver.names import DEFAULT_NAMESPACE, DRIVER, LEADER_LEASE
from dra_driver.sharing import Sharing
from tests.cluster.harness import claim_template, pod
from tests.cluster.teams import claim, explained, replica_metrics

HIGH = {"priorityClassName": "test-high"}
FIRST_GPU = f'device.attributes["{DRIVER}"].index == 0'


@pytest.fixture(autouse=True)
def _priorities_and_no_hold_left(cluster):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    cluster.apply(kind | {"metadata": {"name": "test-high"}, "value": 1000})
    yield
    cluster.clear()
    cluster.wait_for(lambda: not holds(cluster), "the holds to go")


def holds(cluster):
    return cluster.api.items("ResourceClaim", DEFAULT_NAMESPACE)


def gpufrac(cluster, *arguments):
    return cluster.run("gpufrac", *arguments).stdout


class Site:
    """Nodes without kubelets, on which a deleted pod ends when the test says so."""

    def __init__(self, cluster, kubelets):
        self.cluster, self._kubelets = cluster, kubelets

    def pod(self, name, size, node, cpu="1", **spec):
        """`size` is an annotation's, or else None for a pod that brings its own claims."""
        annotations = {"nvidia.com/container.main.gpu-memory.request": size} if size else {}
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}, "terminationGracePeriodSeconds": 60} | spec
        return fleet_pod(name, annotations, requests={"cpu": cpu}, labels={"app": name}, **spec)

    def pods(self):
        return self._kubelets.pods(self.cluster.namespace)

    def running(self):
        return {name for name, each in self.pods().items() if each.is_ready and not each.ends_by}

    def ending(self):
        return {name for name, each in self.pods().items() if each.ends_by}

    def run(self, *manifests):
        before = len(self.running())
        self.cluster.apply(*manifests)
        self.cluster.wait_for(lambda: len(self.running()) == before + len(manifests), "the pods to run")

    def wait(self, *manifests):
        self.cluster.apply(*manifests)
        names = [each["metadata"]["name"] for each in manifests]
        self.cluster.wait_for(
            lambda: all(n in self.pods() and self.pods()[n].is_waiting for n in names), "a wait"
        )

    def let_go(self):
        for name in self.ending():
            self._kubelets.end(self.pods()[name])


@contextlib.contextmanager
def site_of(cluster, *nodes, ending_seconds=None):
    kube = SandboxKube(cluster.sandbox)
    with Fleet(kube, nodes) as fleet, Kubelets(kube, fleet, ending_seconds) as kubelets:
        try:
            yield Site(cluster, kubelets)
        finally:
            cluster.api.delete("ReplicaSet", namespace=cluster.namespace)
            cluster.api.delete("Pod", namespace=cluster.namespace, grace=0)


def replica_set(template, replicas=1):
    metadata = {key: template["metadata"][key] for key in ("labels", "annotations")}
    return {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": {"name": template["metadata"]["name"]},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": metadata["labels"]},
            "template": {"metadata": metadata, "spec": template["spec"]},
        },
    }


def test_a_pod_of_higher_priority_gets_a_gpu_in_its_own_mode_and_the_next_in_line_does_not(cluster):
    cluster.apply(
        claim_template("half", "36Gi", selector=FIRST_GPU),
        claim_template(
            "shared", "8Gi", selector=FIRST_GPU, device_class="fraction-sm-sharing", memoryLimit="9Gi"
        ),
    )
    cluster.apply(*(pod(name, templates=["half"]) for name in ("low-0", "low-1")))
    cluster.wait_for_phase("low-0", "low-1")
    cluster.apply(pod("rival", templates=["half"]))
    cluster.wait_for_event("rival", "cannot allocate")
    counted = f'gpufrac_room_evictions_total{{namespace="{cluster.namespace}",reason="Priority"}}'

    cluster.apply(pod("urgent", ["gpu-alloc", "--hold", "1Gi"], templates=["shared"], **HIGH))
    assert "total=9216" in cluster.wait_for_log("urgent", "holding")
    assert cluster.phases() == {"urgent": "Running", "rival": "Pending"}
    assert "to make room for pod urgent" in cluster.wait_for_event("low-0", "Preempted")
    assert "2 pods are to be evicted" in cluster.wait_for_event("urgent", "RoomHeld")
    assert sum(replica_metrics(cluster, counted)) == 2

    # Kubernetes releases a claim that the controller allocated, as it does any other.
    cluster.delete("Pod", "urgent", wait=False)
    cluster.wait_for_phase("rival")


def test_room_is_held_through_a_change_of_leader_for_slots_cpu_and_a_shared_claim(cluster):
    nodes = [FleetNode(name, "h100=1") for name in ("busy", "joint", "guarded", "patient")]
    with site_of(cluster, *nodes, FleetNode("slots", "h100=1", Sharing(replicas=4))) as site:
        cluster.apply(claim("joint", "60Gi"), claim_template("one", "1Gi"))
        slot = {"resourceClaimTemplateName": "one"}

        def using(name, node, *entries, **spec):
            claims = [{"name": f"gpu-{at}", **each} for at, each in enumerate(entries)]
            return site.pod(name, None, node, resourceClaims=claims, **spec)

        site.run(
            *(using(f"slot-{n}", "slots", slot) for n in range(3)),
            site.pod("cpu-hog", "1Gi", "busy", cpu="150"),
            site.pod("memory-hog", "70Gi", "busy"),
            replica_set(using("server", "joint", {"resourceClaimName": "joint"})),
            site.pod("protected", "30Gi", "guarded"),
            site.pod("unprotected", "30Gi", "guarded"),
            site.pod("equal", "50Gi", "patient", **HIGH),
        )
        budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "protected"}}}
        kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
        cluster.apply(kind | {"metadata": {"name": "protected"}, "spec": budget})
        volume = {"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}
        site.wait(
            site.pod("blocked", "60Gi", "guarded", **HIGH),
            site.pod("no-volume", "30Gi", "guarded", volumes=[volume], **HIGH),
            site.pod("no-cpu", "30Gi", "guarded", cpu="200", **HIGH),
            site.pod("large", "50Gi", "patient", **HIGH),
            using("wants-slots", "slots", slot, slot, **HIGH),
            site.pod("wants-cpu", "60Gi", "busy", cpu="100", **HIGH),
            site.pod("wants-joint", "60Gi", "joint", **HIGH),
        )
        cluster.wait_for(lambda: len(site.ending()) == 4, "the evictions")
        assert {name.rstrip("012").partition("server-")[0] for name in site.ending()} == {
            "slot-",
            "cpu-hog",
            "memory-hog",
            "",
        }
        cluster.wait_for_event("large", "No pod may be evicted")
        site.wait(site.pod("small", "1Gi", "patient"), site.pod("rival", "1Gi", "busy"))
        cluster.apply(using("slot-rival", "slots", slot))
        assert [each["reason"] for each in explained(cluster, "small")] == ["HeldForAnother"]
        assert f"Held for {cluster.namespace}/wants-cpu" in gpufrac(cluster, "status")

        leader = cluster.api.get("Lease", LEADER_LEASE, DEFAULT_NAMESPACE)["spec"]["holderIdentity"]
        replicas = dict(
            zip(
                cluster.sandbox.settings.controllers,
                replica_metrics(cluster, "gpufrac_controller_leader "),
                strict=True,
            )
        )
        cluster.stop(max(replicas, key=replicas.get))
        site.let_go()
        served = {"wants-slots", "wants-cpu", "wants-joint"}
        cluster.wait_for(lambda: served <= site.running(), "the waiting pods to run")
        assert cluster.api.get("Lease", LEADER_LEASE, DEFAULT_NAMESPACE)["spec"]["holderIdentity"] != leader
        assert {"protected", "unprotected", "equal"} <= site.running()
        assert not {"small", "slot-rival"} & site.running()
        assert not site.ending()

        cluster.api.delete("Pod", "large", cluster.namespace)
        cluster.wait_for(lambda: "small" in site.running(), "the hold to go with its pod")


def test_defrag_moves_a_pod_to_where_it_said_and_the_waiting_pod_runs(cluster):
    with site_of(cluster, FleetNode("split", "h100=2"), ending_seconds=0.1) as site:
        site.run(site.pod("fixed", "40Gi", "split"))
        site.run(site.pod("filler", "38Gi", "split"))
        site.run(replica_set(site.pod("web", "30Gi", "split")))
        cluster.api.delete("Pod", "filler", cluster.namespace, grace=0)
        cluster.wait_for(lambda: len(cluster.items("ResourceClaim")) == 2, "the filler's claim to go")
        site.wait(site.pod("large", "60Gi", "split"))
        [web] = site.running() - {"fixed"}

        [finding] = explained(cluster, "large")
        assert finding["reason"] == "MemorySplit"
        assert f"after 1 move: {web} to GPU" in finding["fix"]
        assert "Its priority of 0 does not help" in finding["fix"]

        [plan] = json.loads(gpufrac(cluster, "defrag", "--apply", "-o", "json"))["plans"]
        [move] = plan["moves"]
        assert (plan["forPod"], move["pod"]) == (f"{cluster.namespace}/large", f"{cluster.namespace}/{web}")
        pools = {
            each["status"]["reservedFor"][0]["name"].partition("-")[0]: [result["pool"]]
            for each in cluster.items("ResourceClaim")
            for result in each["status"]["allocation"]["devices"]["results"]
        }
        assert pools == {"large": move["from"], "web": move["to"], "fixed": move["to"]}
        assert "so that pod large fits" in cluster.wait_for_event(web, "Moved")
