"""Where the mode guard, validation, budgets and reserved tiers meet, put together as in the controller."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from controller import app
from controller.budget.webhook import budgets
from controller.cluster.device_classes import StoredClass, classes_for
from controller.cluster.gpus import Inventory
from controller.component import Shared
from controller.serving.review import Review
from controller.tiers.webhook import reserved_tiers
from controller.validation.webhook import claim_validation
from dra_driver.approvals import lease_name, read_ledger
from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.cluster.teams import Demands, assemble_teams
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, CLASSES, LEASES, NAMESPACES, PODS, SLICES
from dra_driver.names import DRIVER, pool_name
from dra_driver.policy import parse_policy
from dra_driver.room.settings import RoomSettings
from dra_driver.sizes import MIB
from dra_driver.waiting.reasons import Reason
from gpufrac.doctor.cluster_facts import shipped_classes
from gpufrac.explain.team_limits import over_budget, refused_allocation
from tests.controller.fake_api import FakeApi, allocation, catch_up, claim_path
from tests.controller.test_budgets import H100, WHOLE, ask, spec

OPEN = replace(H100, node="node-a", pool=pool_name("node-a", "gpu-0"), memory=80000 * MIB)
KEPT = replace(OPEN, pool=pool_name("node-a", "gpu-1"), memory=44400 * MIB, tier="kept", reserved=True)
MODES = LEASES.path("gpufrac", lease_name("node-a"))


class Controller:
    """For the namespace `team`."""

    def __init__(self, monkeypatch, budget=None, reserved_for="others", kept=KEPT):
        self.api = FakeApi()
        annotations = {BUDGET_ANNOTATION: budget} if budget else {}
        self.api.put(NAMESPACES.path(name="team"), {"metadata": {"annotations": annotations}})
        del self.api.objects[NAMESPACES.path(name="team")]["metadata"]["namespace"]
        policy = parse_policy(
            f"{{apiVersion: {DRIVER}/v1alpha1, kind: SharingPolicy,"
            f" rules: [{{match: {{index: 1}}, tier: kept, reservedFor: {reserved_for}}}]}}",
            name="policy",
        )
        classes = {
            name: {"metadata": {"name": name}, "spec": spec} for name, spec in shipped_classes().items()
        }
        self.classes = classes | classes_for(policy)
        for name, each in self.classes.items():
            self.api.put(CLASSES.path(name=name), each)
        stored = {name: StoredClass.of(each) for name, each in self.classes.items()}
        keeper = SimpleNamespace(
            watcher=SimpleNamespace(snapshot=lambda: stored), reservations=lambda: policy.reservations
        )
        self.inventory = inventory = Inventory(self.api)
        monkeypatch.setattr(inventory.watcher, "snapshot", lambda: {gpu.pool: gpu for gpu in (OPEN, kept)})
        for gpu in (OPEN, kept):
            inventory._update(gpu.pool, None, gpu)
        wanted = (budgets, claim_validation, reserved_tiers)
        monkeypatch.setattr(app, "PARTS", [each for each in app.PARTS if each in wanted])
        monkeypatch.setattr("controller.budget.accounts._LAG_SECONDS", 0)
        settings = SimpleNamespace(namespace="gpufrac", room=RoomSettings(), pod_name="", pod_uid="")
        monkeypatch.setattr("controller.cluster.leader.Leader.leading", lambda _: self.leading)
        self.leading = True
        self.parts = app.guarded_parts(Shared(settings, self.api, inventory, keeper, None))
        catch_up(*(watcher for part in self.parts for watcher in part.watchers))
        self.webhooks = {each.name: each for part in self.parts for each in part.webhooks}

    def waiting_pod(self):
        """It has two claims, each for a whole GPU of the standard class."""
        self.api.put(CLAIM_TEMPLATES.path("team", "whole"), {"spec": {"spec": spec(ask(device_class=WHOLE))}})
        claims = [{"name": name, "resourceClaimTemplateName": "whole"} for name in "ab"]
        pod = {"metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"}, "spec": {"resourceClaims": claims}}
        return self.api.put(PODS.path("team", "pair"), pod)

    def validate_template(self, asked):
        template = {"spec": {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": asked}]}}}}
        review = Review(uid="1", kind={"kind": "ResourceClaimTemplate"}, namespace="team", object=template)
        return self.webhooks["claims"].handler(review)

    def allocate(self, gpu, name="claim"):
        """The refusals of every webhook that the API server would call."""
        old = self.api.put(claim_path(name), {"status": {}})
        new = old | {"status": allocation((gpu, "whole"))}
        review = Review(uid="1", namespace="team", operation="UPDATE", object=new, old_object=old)
        called = [
            each for each in self.webhooks.values() if "resourceclaims/status" in each.rules[0].resources
        ]
        return {each.name: each.handler(review).refusal for each in called}


@pytest.mark.parametrize(
    ("budget", "gpu", "reason"),
    [
        ("40Gi", "gpu-0", Reason.OVER_BUDGET),
        ("lots", "gpu-0", Reason.OVER_BUDGET),
        ("100Gi", "gpu-1", Reason.TIER_RESERVED),
    ],
)
def test_an_allocation_that_a_budget_or_tier_refuses_holds_nothing_and_is_explained(
    monkeypatch, budget, gpu, reason
):
    controller = Controller(monkeypatch, budget)
    [(name, refusal)] = controller.allocate(gpu).items()
    assert read_ledger(controller.api.find(MODES)).claims == {}
    assert reason is Reason.OVER_BUDGET or controller.api.writes == []
    message = f'admission webhook "{name}.{DRIVER}" denied the request: {refusal}'
    pod = {"status": {"conditions": [{"message": message}]}}
    assert [finding.reason for finding in refused_allocation(pod)] == [reason]


def test_an_allocation_that_the_guard_refuses_gives_its_budget_back(monkeypatch):
    controller = Controller(monkeypatch, "100000Mi")
    with monkeypatch.context() as patch:
        patch.setattr("controller.guard.webhook._refusal", lambda *_, **__: "another mode")
        assert controller.allocate("gpu-0") == {"guard": "another mode"}
    assert controller.allocate("gpu-0", "second") == {"guard": None}
    assert "80000Mi of 100000Mi is allocated" in controller.allocate("gpu-0")["guard"]


def test_without_a_budget_an_allocation_costs_only_the_write_of_the_guard(monkeypatch):
    controller = Controller(monkeypatch)
    with monkeypatch.context() as patch:
        for read in ("find", "get", "items", "pages"):
            patch.setattr(controller.api, read, None)
        assert controller.allocate("gpu-0") == {"guard": None}
    assert controller.api.writes == [MODES]
    assert read_ledger(controller.api.find(MODES)).modes() == {"gpu-0": "whole"}


@pytest.mark.parametrize(("budget", "fits"), [("88800Mi", True), ("88799Mi", False)])
def test_a_pod_is_admitted_woken_and_explained_at_the_price_of_its_tier(monkeypatch, budget, fits):
    controller, woken = Controller(monkeypatch, budget, reserved_for="team"), []
    pod = controller.waiting_pod()

    controller.api.patch = lambda path, body: woken.append(path)
    monkeypatch.setattr("controller.budget.accounts.Accounts.follow_if_needed", lambda self: None)
    [part] = [each for each in controller.parts if controller.webhooks["budget-claims"] in each.webhooks]
    part.chores[0].run()
    assert woken == ([PODS.path("team", "pair", "status")] if fits else [])

    metadata = {
        "name": "pair-a",
        "uid": "u",
        "annotations": {"resource.kubernetes.io/pod-claim-name": "a"},
        "ownerReferences": [{"kind": "Pod", "name": "pair", "uid": pod["metadata"]["uid"]}],
    }
    claim = {"metadata": metadata, "spec": spec(ask(device_class=f"{WHOLE}-kept"))}
    refusal = (
        controller.webhooks["budget-claims"].handler(Review(uid="1", namespace="team", object=claim)).refusal
    )
    assert refusal is None if fits else "claims need 88800Mi" in refusal

    namespace = controller.api.find(NAMESPACES.path(name="team"))
    teams = assemble_teams([namespace], controller.classes.values(), [OPEN, KEPT], Demands())
    absent = SimpleNamespace(claim=None, **spec(ask(device_class=WHOLE)))
    finding = over_budget(pod, [absent, absent], teams)
    assert finding is None if fits else "needs 88800Mi" in finding.message


def test_only_the_leader_wakes_pods(monkeypatch):
    controller, woken = Controller(monkeypatch, "1Ti"), []
    controller.waiting_pod()
    controller.api.patch = lambda path, body: woken.append(path)
    monkeypatch.setattr("controller.budget.accounts.Accounts.follow_if_needed", lambda self: None)
    [part] = [each for each in controller.parts if controller.webhooks["budget-claims"] in each.webhooks]
    for controller.leading, count in ((False, 0), (True, 1)):
        part.chores[0].run()
        assert len(woken) == count


GROUP = "/apis/scheduling.k8s.io/v1beta1/namespaces/team/podgroups/gang"


def gang(controller, *shared):
    """Gives the PodGroup and its one pod. Of the pod's claims a and b, those in `shared` are the group's."""
    versions = [{"groupVersion": f"scheduling.k8s.io/{each}"} for each in ("v1", "v1beta1")]
    controller.api.objects["/apis/scheduling.k8s.io"] = {"versions": versions}
    pod = controller.waiting_pod()
    pod["spec"]["schedulingGroup"] = {"podGroupName": "gang"}
    group = {
        "apiVersion": "scheduling.k8s.io/v1beta1",
        "metadata": {"creationTimestamp": "2025-01-01T00:00:00Z"},
        "spec": {
            "resourceClaims": [each for each in pod["spec"]["resourceClaims"] if each["name"] in shared]
        },
    }
    return controller.api.put(GROUP, group), controller.api.put(PODS.path("team", "pair"), pod)


def create_claim(controller, kind, owner, name, attempt=1):
    """The refusal, if any, of a claim as kube-controller-manager makes it: under a new name each time."""
    metadata = {
        "name": f"{name}-{attempt}",
        "uid": f"uid-{name}-{attempt}",
        "annotations": {"resource.kubernetes.io/pod-claim-name": name},
        "ownerReferences": [{"kind": kind} | {key: owner["metadata"][key] for key in ("name", "uid")}],
    }
    claim = {"metadata": metadata, "spec": spec(ask(device_class=WHOLE))}
    review = Review(uid="1", namespace="team", object=claim)
    return controller.webhooks["budget-claims"].handler(review).refusal


@pytest.mark.parametrize(("budget", "fits"), [("160000Mi", True), ("159999Mi", False)])
def test_a_pod_groups_claims_get_room_together_and_it_is_the_group_that_is_woken(monkeypatch, budget, fits):
    controller, woken = Controller(monkeypatch, budget), []
    group, _ = gang(controller, "a", "b")
    controller.api.patch = lambda path, body: woken.append(path)
    monkeypatch.setattr("controller.budget.accounts.Accounts.follow_if_needed", lambda self: None)
    [part] = [each for each in controller.parts if controller.webhooks["budget-claims"] in each.webhooks]
    part.chores[0].run()
    assert woken == ([f"{GROUP}/status"] if fits else [])
    refusal = create_claim(controller, "PodGroup", group, "a")
    assert refusal is None if fits else "claims need 160000Mi" in refusal


def test_a_pod_groups_claim_is_charged_once_and_not_again_to_its_pods(monkeypatch):
    controller = Controller(monkeypatch, "160000Mi")
    group, pod = gang(controller, "a")
    assert [create_claim(controller, "PodGroup", group, "a", attempt) for attempt in (1, 2, 3)] == [None] * 3
    assert create_claim(controller, "Pod", pod, "b") is None


@pytest.mark.parametrize(("reserved_for", "largest"), [("team", 140000), ("others", 80000)])
def test_a_template_is_measured_against_the_gpus_that_its_claims_go_to(monkeypatch, reserved_for, largest):
    controller = Controller(monkeypatch, reserved_for=reserved_for, kept=replace(KEPT, memory=140000 * MIB))
    assert controller.validate_template(ask(f"{largest}Mi")).warnings == ()
    (warning,) = controller.validate_template(ask(f"{largest + 1}Mi")).warnings
    assert f"will wait: the largest offers {largest}Mi" in warning


def test_a_template_may_count_slots_only_where_its_claims_get_slots(monkeypatch):
    def refusal(reserved_for):
        controller = Controller(monkeypatch, reserved_for=reserved_for, kept=replace(KEPT, slots=4))
        return controller.validate_template(ask(count=2)).refusal

    assert refusal("team") is None
    assert "can crash the scheduler" in refusal("others")


@pytest.mark.parametrize(
    ("path", "refusal"),
    [
        (CLAIMS.path(), "held by a claim that gpufrac cannot read"),
        (NAMESPACES.path(), "cannot read the budget of namespace team"),
        (SLICES.path(), "cannot read ResourceSlice odd"),
    ],
)
def test_an_object_that_cannot_be_read_keeps_allocations_off_what_it_may_hold(monkeypatch, path, refusal):
    controller = Controller(monkeypatch)
    controller.api.put(claim_path("odd"), {"status": allocation(("gpu-0", "sm-sharing"))})
    controller.api.put(SLICES.path(name="odd"), {"spec": {"pool": {"name": OPEN.pool}}})
    watchers = [controller.inventory.watcher, *(each for part in controller.parts for each in part.watchers)]
    watcher = next(each for each in watchers if each.path == path)
    monkeypatch.setattr(watcher, "_reduce", lambda _: 1 / 0)
    catch_up(watcher)
    assert refusal in controller.allocate("gpu-0")["guard"]
    assert path == NAMESPACES.path() or controller.allocate("gpu-2") == {"guard": None}
