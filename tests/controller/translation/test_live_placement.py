"""What the webhooks add to a pod or a claim, from the cluster as its watches show it."""

import copy
import dataclasses

import jsonpatch
import pytest
import yaml

from benchmarks.fleet import FleetNode
from controller.cluster.feature_gates import CapacityGate
from controller.cluster.gpus import Inventory
from controller.cluster.policy import PolicyKeeper
from controller.component import Settings, Shared
from controller.serving.review import Review
from controller.translation import keys
from controller.translation.live import node_rooms
from controller.translation.live.webhooks import translation
from controller.translation.packing import LABEL
from dra_driver import assets
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, CLASSES, NODES, PODS, SLICES, ApiError
from dra_driver.sizes import GIB
from dra_driver.watching import Watcher
from gpufrac.commands.controller import command
from kubelet_plugin.publish.slices import describe_devices, slice_name, slice_spec
from tests.controller.fake_api import FakeApi, allocation, catch_up
from tests.controller.translation.samples import pod

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
THIRTY = {"gpu-memory": "30720"}
OWN = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "mine"}]}


class Api(FakeApi):
    def patch(self, path, body, *content_type, **query):
        return self.put(path, body)


class Cluster:
    """The nodes a, b and c have two GPUs and 20 CPUs each."""

    def __init__(self, monkeypatch, *flags):
        self.api = api = Api()
        for path in assets.folder("deviceclasses").glob("*.yaml"):
            api.put(CLASSES.path(name=path.stem), yaml.safe_load(path.read_text()))
        for name in "abc":
            self.node(name)
            self.publish(name)
        options = command.make_context("controller", list(flags)).params
        settings = Settings(**{each.name: options[each.name] for each in dataclasses.fields(Settings)})
        shared = Shared(settings, api, Inventory(api), PolicyKeeper(api, None), CapacityGate(api, "gpufrac"))
        part = translation(shared)
        self.webhooks = {each.name: each for each in part.webhooks}
        self.watchers = [shared.inventory.watcher, shared.policy.watcher, *part.watchers]
        monkeypatch.setattr(node_rooms, "_VERDICT_SECONDS", 0)
        monkeypatch.setattr(Watcher, "start", lambda watcher: self.watchers.append(watcher))
        for chore in part.chores[1:]:
            chore.run()

    def node(self, name, more=None, **spec):
        status = {"allocatable": {"cpu": "20", "memory": "100Gi", "pods": "110", **(more or {})}}
        labels = {"kubernetes.io/hostname": f"host-{name}", "zone": name}
        self.api.put(NODES.path(name=name), {"metadata": {"labels": labels}, "spec": spec, "status": status})

    def publish(self, name, taken=None):
        node = FleetNode(name, "h100=2")
        for gpu, offer in node.offers().items():
            spec = slice_spec(name, gpu, describe_devices(node.machine(), offer, None, None, taken))
            self.api.put(SLICES.path(name=slice_name(name, gpu)), {"spec": spec})

    def book(self, name, *gib):
        for gpu, size in zip(FleetNode(name, "h100=2").offers(), gib, strict=False):
            status = allocation((gpu, "time-slicing"), node=name, consumedCapacity={"memory": f"{size}Gi"})
            self.api.put(CLAIMS.path("other", f"{name}-{gpu}"), {"status": status})

    def bind(self, name, cpu):
        spec = {"nodeName": name, "containers": [{"name": "web", "resources": {"requests": {"cpu": cpu}}}]}
        self.api.put(PODS.path("other", f"on-{name}"), {"spec": spec} if cpu else None)

    def admit(self, manifest, webhook="translate-pods", old=None):
        catch_up(*self.watchers)
        review = Review(uid="1", namespace="team", object=copy.deepcopy(manifest), old_object=old)
        verdict = self.webhooks[webhook].handler(review)
        assert verdict.refusal is None
        return jsonpatch.apply_patch(manifest, list(verdict.patch))

    def subrequests(self, admitted):
        name = admitted["spec"]["resourceClaims"][0]["resourceClaimTemplateName"]
        return subrequests(self.api.find(CLAIM_TEMPLATES.path("team", name))["spec"])


@pytest.fixture
def cluster(monkeypatch):
    return Cluster(monkeypatch)


def named(admitted, operator="In"):
    terms = admitted["spec"].get("affinity", {}).get("nodeAffinity", {}).get(PREFERRED, [])
    tests = [each["preference"]["matchExpressions"][-1] for each in terms]
    return [
        name.removeprefix("host-")
        for each in tests
        if each["operator"] == operator
        for name in each["values"]
    ]


def is_drawn_to_pods(admitted):
    return "podAffinity" in admitted["spec"].get("affinity", {})


def subrequests(claim):
    return [each["name"] for each in claim["spec"]["devices"]["requests"][0].get("firstAvailable", ())]


def own_claim(device_class="fraction-time-slicing", **fields):
    exactly = {"deviceClassName": device_class, "count": 1, "capacity": {"requests": {"memory": "30Gi"}}}
    owners = [{"kind": "Pod", "name": "mine"}]
    requests = [{"name": "gpu", "exactly": exactly | fields}]
    return {"metadata": {"ownerReferences": owners}, "spec": {"devices": {"requests": requests}}}


def test_each_replica_is_sent_to_the_room_that_there_is_when_it_comes(cluster):
    assert named(cluster.admit(pod(THIRTY))) == []
    cluster.book("a", 10)
    cluster.book("b", 40)
    assert named(cluster.admit(pod(THIRTY))) == ["b", "a"]
    cluster.book("b", 70)
    first = cluster.admit(pod(THIRTY))
    assert named(first) == ["a"]
    assert is_drawn_to_pods(first)

    cluster.book("c", 40)
    assert named(cluster.admit(first)) == ["c", "a"], "a copy does not keep what the original was told"
    applied = pod(THIRTY) | {"spec": {k: v for k, v in first["spec"].items() if k != "affinity"}}
    assert cluster.admit(applied, old=first)["spec"] == first["spec"]


def test_only_nodes_that_would_take_the_pod_are_named(cluster):
    for name in "abc":
        cluster.book(name, 40)
    cluster.node("a", taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
    cluster.node("b", taints=[{"key": "repairs", "effect": "NoSchedule"}])
    assert sorted(named(cluster.admit(pod(THIRTY)))) == ["a", "c"]
    cluster.node("b")
    cluster.node("c", unschedulable=True)
    assert sorted(named(cluster.admit(pod(THIRTY)))) == ["a", "b"]
    assert named(cluster.admit(pod(THIRTY, nodeSelector={"zone": "a"}))) == []


def test_pods_stop_drawing_one_another_while_cpu_is_short_and_known_to_be(cluster, monkeypatch):
    for name in "abc":
        cluster.bind(name, "19")
    short = cluster.admit(pod(THIRTY))
    assert (sorted(named(short)), is_drawn_to_pods(short)) == (["a", "b", "c"], False)
    assert cluster.subrequests(short) == ["in-use", "idle"]
    with monkeypatch.context() as forbidden:
        forbidden.setattr(Watcher, "age", lambda watcher: 61)
        assert is_drawn_to_pods(cluster.admit(pod(THIRTY)))
    cluster.bind("a", None)
    assert is_drawn_to_pods(cluster.admit(pod(THIRTY)))


def test_no_node_is_named_against_a_pods_own_preference_or_under_kueue(cluster):
    cluster.book("a", 40)
    term = {
        "weight": 1,
        "preference": {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["c"]}]},
    }
    own = cluster.admit(pod(THIRTY, affinity={"nodeAffinity": {PREFERRED: [term]}}))
    assert own["spec"]["affinity"]["nodeAffinity"] == {PREFERRED: [term]}
    grouped = pod(THIRTY)
    grouped["metadata"]["labels"] = {"kueue.x-k8s.io/pod-group-name": "group"}
    assert named(cluster.admit(grouped)) == []


@pytest.mark.parametrize("placement", ["pack", "spread", "none"])
def test_an_explicit_placement_names_no_node_and_watches_no_pod(monkeypatch, placement):
    cluster = Cluster(monkeypatch, f"--placement={placement}")
    cluster.book("a", 40)
    for name in "abc":
        cluster.bind(name, "19")
    admitted = cluster.admit(pod(THIRTY))
    assert (named(admitted), is_drawn_to_pods(admitted)) == ([], placement == "pack")
    assert PODS.path() not in [each.path for each in cluster.watchers]


@pytest.mark.parametrize("placement", ["auto", "pack"])
def test_a_borrower_is_avoided_for_as_long_as_it_borrows(monkeypatch, placement):
    cluster = Cluster(monkeypatch, f"--placement={placement}")
    cluster.book("a", 4, 4)
    cluster.publish("a", taken=60 * GIB)
    admitted = cluster.admit(pod(THIRTY))
    assert (named(admitted), named(admitted, "NotIn")) == ([], ["a", "a"])
    assert cluster.subrequests(admitted) == ["in-use", "idle", "spare", "borrowed"]
    cluster.publish("a")
    admitted = cluster.admit(pod(THIRTY))
    assert (named(admitted, "NotIn"), cluster.subrequests(admitted)) == ([], ["in-use", "idle"])


def test_a_pod_with_a_claim_of_its_own_gets_what_an_annotated_one_does(cluster):
    cluster.book("b", 40)
    cluster.api.put(CLAIM_TEMPLATES.path("team", "mine"), {"spec": own_claim()})
    cluster.api.put(CLAIMS.path("team", "mine"), own_claim())
    annotated = cluster.admit(pod(THIRTY))
    for spec in (OWN, {"resourceClaims": [{"name": "gpu", "resourceClaimName": "mine"}]}):
        own = cluster.admit(pod({}, **spec), "place-pods")
        assert own["spec"] == pod({}, **spec)["spec"] | {"affinity": annotated["spec"]["affinity"]}
        assert own["metadata"]["labels"] == {LABEL: "fraction-time-slicing"}
        assert cluster.admit(own, "place-pods") == own

    cluster.api.put(PODS.path("team", "mine"), pod({}, **OWN))
    assert subrequests(cluster.admit(own_claim(), "place-claims")) == cluster.subrequests(annotated) != []


def test_a_pod_whose_claim_is_missing_unreadable_or_another_drivers_is_admitted_as_it_is(
    cluster, monkeypatch
):
    written = pod({}, **OWN)
    assert cluster.admit(written, "place-pods") == written
    cluster.api.put(CLAIM_TEMPLATES.path("team", "mine"), {"spec": own_claim("nic.example.com")})
    assert cluster.admit(written, "place-pods") == written

    def away(path, **options):
        raise ApiError(0, "no answer")

    monkeypatch.setattr(cluster.api, "find", away)
    assert cluster.admit(written, "place-pods") == written


@pytest.mark.parametrize(
    ("claim", "owner"),
    [
        (own_claim(selectors=[{"cel": {"expression": "gpu.computeMode == 'idle'"}}]), pod({}, **OWN)),
        (own_claim(adminAccess=True), pod({}, **OWN)),
        (own_claim(count=2), pod({}, **OWN)),
        (own_claim("nic.example.com"), pod({}, **OWN)),
        (own_claim(), pod({}, schedulerName="volcano", **OWN)),
        (own_claim(), pod({"kueue.x-k8s.io/workload": "job"}, **OWN)),
        (own_claim(), pod({keys.RECORD: "{}"}, **OWN)),
        (own_claim(), pod({}, resourceClaims=OWN["resourceClaims"] * 5)),
    ],
)
def test_a_claim_stays_as_it_is_if_it_has_its_own_preference_or_subrequests_could_harm(cluster, claim, owner):
    cluster.api.put(PODS.path("team", "mine"), owner)
    assert cluster.admit(claim, "place-claims") == claim


def test_a_claim_stays_as_it_is_where_the_api_server_would_drop_subrequests(cluster, monkeypatch):
    def invalid(path, body, **query):
        raise ApiError(422, "exactly one of exactly or firstAvailable is required")

    cluster.api.put(PODS.path("team", "mine"), pod({}, **OWN))
    monkeypatch.setattr(cluster.api, "create", invalid)
    assert cluster.admit(own_claim(), "place-claims") == own_claim()


def without_gpu(requests=None, **spec):
    container = {"name": "web", "resources": {"requests": {"cpu": "2"} if requests is None else requests}}
    return {"metadata": {"name": "web"}, "spec": {"containers": [container], **spec}}


def test_pods_without_a_gpu_are_steered_only_on_request_and_never_wait_for_it(monkeypatch, cluster):
    assert "steer-pods" not in cluster.webhooks
    cluster = Cluster(monkeypatch, "--steer-other-pods", "--placement=none")
    assert cluster.webhooks["steer-pods"].overrides["failurePolicy"] == "Ignore"

    def steered():
        return named(cluster.admit(without_gpu(), "steer-pods"))

    cluster.book("b", 70, 70)
    cluster.bind("c", "10")
    assert steered() == ["b", "a", "c"]
    cluster.node("device-plugin", more={"nvidia.com/gpu": "8"})
    cluster.node("plain")
    assert steered() == ["plain"]
    cluster.bind("plain", "19")
    assert steered() == ["b", "a", "c"]

    cluster.bind("plain", None)
    for name in "abc":
        cluster.node(name, taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
    assert steered() == []


def test_a_pod_is_not_steered_blindly_or_against_its_own_needs(monkeypatch):
    cluster = Cluster(monkeypatch, "--steer-other-pods")
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
    for written in (
        without_gpu({}),
        without_gpu({"cpu": "2", "nvidia.com/gpu": "1"}),
        without_gpu(topologySpreadConstraints=[spread]),
        without_gpu(containers=[{}]),
    ):
        assert cluster.admit(written, "steer-pods") == written
    assert named(cluster.admit(without_gpu(), "steer-pods"))
    monkeypatch.setattr(Watcher, "age", lambda watcher: 61)
    assert cluster.admit(without_gpu(), "steer-pods") == without_gpu()
