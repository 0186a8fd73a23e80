"""Who gets a budget's room: the plan, the order that admission keeps, and the withdrawal of claims."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.budget.line import Waiter, make_plan
from controller.budget.requeue import Waker
from controller.budget.rules import TURN_SECONDS, Creation, Draft, Ledger, Turn, View, read_claim
from controller.budget.waiters import is_stuck
from controller.cluster.withdrawal import POD_CLAIM
from controller.tiers.outdated import OutdatedClaims
from dra_driver.charges import SET_ASIDE_ANNOTATION, Tariff, Usage, read_demand
from dra_driver.kube import CLAIM_TEMPLATES, PODS, ApiError
from dra_driver.sizes import GIB
from tests.controller.fake_api import FakeApi, allocation, catch_up, claim_path
from tests.controller.test_budgets import CLASSES, LEASE, SLICED, TARIFF, WHOLE, World, ask, spec

NO_SUCH_NODE = "0/3 nodes are available: 3 node(s) didn't match Pod's node affinity/selector."


def waiter(name, priority=0, **fields):
    return Waiter(name, Turn(priority=priority, created="2026", name=name), **fields)


def names(waiters):
    return "".join(each.uid for each in waiters)


@pytest.mark.parametrize(
    ("waiters", "room", "served", "aside", "first"),
    [
        # A lower priority neither passes a larger pod, nor keeps it out with a claim that only waits.
        ([waiter("a", lacks=1), waiter("b", 9, lacks=6)], 5, "", "", "b"),
        ([waiter("a", holds=5), waiter("b", 9, lacks=6)], 10, "b", "", "b"),
        ([waiter("a", holds=4), waiter("b", 9, holds=6)], 10, "ba", "", None),
        # Within a priority a claim is kept, and a small pod may pass.
        ([waiter("a", lacks=6), waiter("b", holds=5), waiter("c", lacks=2)], 10, "bc", "", "a"),
        # What can never fit, or waits for something else, is in nobody's way.
        ([waiter("a", lacks=1), waiter("b", 9, lacks=11)], 5, "a", "", "a"),
        ([waiter("a", lacks=1), waiter("b", 9, holds=6, allocated=5)], 5, "a", "", "a"),
        ([waiter("a", lacks=1), waiter("b", 9, lacks=6, hindered=True)], 5, "ba", "", "a"),
        ([waiter("a", lacks=9), waiter("b", 9, holds=9, stuck=True)], 10, "a", "b", "a"),
        # A budget's worth of stuck pods have claims, and they take turns.
        ([waiter(each, holds=4, stuck=True) for each in "abc"], 10, "", "ab", None),
        ([waiter("a", holds=6, stuck=True), waiter("b", lacks=6, stuck=True)], 10, "", "a", None),
        (
            [waiter("a", holds=6, stuck=True, tried_enough=True), waiter("b", lacks=6, stuck=True)],
            10,
            "",
            "b",
            None,
        ),
    ],
)
def test_the_plan_for_a_budget_of_ten(waiters, room, served, aside, first):
    plan = make_plan(waiters, 10, room)
    assert (names(plan.served), names(plan.set_aside), plan.first and plan.first.name) == (
        served,
        aside,
        first,
    )


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 12), st.booleans(), st.booleans()), max_size=8),
    st.integers(-2, 10),
)
def test_a_plan_stays_in_the_budget_and_in_order_and_is_the_same_once_carried_out(pods, room):
    waiters = [
        waiter(str(number), priority, stuck=stuck, **{"holds" if has_claims else "lacks": size})
        for number, (priority, size, has_claims, stuck) in enumerate(pods)
    ]
    plan = make_plan(waiters, 10, room)
    assert sorted(names([*plan.served, *plan.set_aside, *plan.left_out])) == sorted(names(waiters))
    left = max(room, 0) - sum(each.needs for each in plan.served)
    assert left >= 0
    assert sum(each.needs for each in plan.set_aside) <= 10
    blocked = [each for each in plan.left_out if not each.stuck and each.needs <= 10]
    assert all(each.turn.priority >= other.turn.priority for each in plan.served for other in blocked)
    assert not blocked or blocked[0].needs > left

    given_claims = [replace(each, holds=each.needs, lacks=0) for each in (*plan.served, *plan.set_aside)]
    again = make_plan([*given_claims, *(replace(w, holds=0, lacks=w.needs) for w in plan.left_out)], 10, room)
    assert set(names(again.served)) == set(names(plan.served))
    assert not any(each.holds for each in again.left_out)


@pytest.mark.parametrize(
    ("message", "stuck"),
    [
        (NO_SUCH_NODE, True),
        ("no nodes available to schedule pods", True),
        ("0/2 nodes are available: 1 cannot allocate all claims, 1 node(s) had untolerated taint.", False),
        ("0/1 nodes are available: 1 Insufficient cpu. preemption: 1 No preemption victims found.", False),
        ("0/1 nodes are available: 1 Insufficient cpu. preemption: not eligible.", False),
        ("0/1 nodes are available: 1 Insufficient cpu. preemption: 1 Preemption is not helpful.", True),
        ('0/1 nodes are available: resourceclaim "a" is being deleted.', False),
        ("Its queue is over its quota.", False),
    ],
)
def test_a_pod_is_stuck_only_if_the_scheduler_says_that_room_would_not_help(message, stuck):
    assert is_stuck({"spec": {}, "status": unschedulable(message)}) == stuck


def unschedulable(message):
    return {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}


@pytest.mark.parametrize(
    ("requests", "placeable"),
    [
        ([ask("80Gi")], True),
        ([ask("81Gi")], False),
        ([[ask("81Gi"), ask("40Gi", count=3)]], True),
        ([ask(device_class=WHOLE, count=2)], True),
        ([ask(device_class=WHOLE, count=3)], False),
        ([ask("1Gi", f"{SLICED}-cut", count=5)], False),
        ([ask("80Gi"), ask("40Gi")], True),
        ([ask("80Gi"), ask("41Gi")], False),
        ([ask("1Gi", f"{SLICED}-cut"), ask("1Gi", f"{SLICED}-small")], False),
        ([ask("1Gi"), ask("500Gi", "nic")], True),
    ],
)
def test_a_claim_that_no_node_could_serve_is_not_counted(requests, placeable):
    demand = read_demand({"spec": spec(*requests)})
    charge = TARIFF.charge(demand)
    assert TARIFF.usage(Counter([demand])) == (
        Usage(waiting=charge) if placeable else Usage(set_aside=charge)
    )
    assert Tariff([], CLASSES, sees_gpus=False).counts(demand)


def creation(name, gib, priority=0, **fields):
    claim = read_claim({"metadata": {"name": name, "uid": name}, "spec": spec(ask(f"{gib}Gi"))})
    return Creation(claim, turn=Turn(priority=priority, created="2026", name=name), waits=True, **fields)


def test_every_replica_keeps_the_room_for_the_first_pod():
    world = World(budget=10)

    def behind(replica, *pod):
        """Whom the pod waits for: nobody if it is let in, and itself if there is no room."""
        excess = world.ledgers[replica].approve("team", creation(*pod), world.budget)
        return excess and (excess.behind.name if excess.behind else pod[0])

    world.commit(world.propose(0, 5, "running"))
    world.catch_up(0)
    assert [behind(0, "huge", 11, 99), behind(0, "large", 6, 9), behind(1, "low", 1)] == [
        "huge",
        "large",
        "large",
    ]
    assert behind(1, "small", 1, 9) is None
    world.api.put(claim_path("running"), None)
    for replica in range(2):
        world.catch_up(replica)
    assert [behind(0, "later", 4, 9), behind(0, "large", 6, 9), behind(1, "low", 1)] == [
        "large",
        None,
        "large",
    ]
    stored = json.loads(next(iter(world.api.objects[LEASE]["metadata"]["annotations"].values())))
    assert (stored["format"], stored["first"]["name"]) == (1, "large")
    world.now += TURN_SECONDS
    assert behind(1, "low", 1) is None


def test_claims_that_cannot_be_placed_keep_out_only_their_like():
    view = View()
    view.add(creation("waits", 90).claim)
    draft = Draft(Ledger(), view, TARIFF, 0)
    assert draft.admit(creation("too", 90, stuck=True), 100 * GIB).used == 90 * GIB
    assert draft.first is None
    assert draft.admit(creation("fits", 80), 100 * GIB) is None


class Team:
    """Pods with claims of 6Gi, and a Waker whose writes are only noted."""

    def __init__(self):
        self.api, self.now, self.written = FakeApi(), 0.0, []
        self.api.put(CLAIM_TEMPLATES.path("team", "six"), {"spec": {"spec": spec(ask("6Gi"))}})
        self.api.patch = lambda path, body, *_, **__: self.written.append((path.split("/team/")[1], body))
        self.waker = Waker(self.api, lambda spec, namespace: spec, lambda: self.now, self._announce)
        self.first = None

    def _announce(self, namespace, old, new):
        self.first = new

    def add(self, name, priority=0, *, claim=True, template="six", status=None, **more):
        source = {"resourceClaimTemplateName": template} if template else {"resourceClaimName": name}
        pod = {
            "metadata": {"uid": f"uid-{name}", "creationTimestamp": "2026-01-01T00:00:00Z"},
            "spec": {"priority": priority, "resourceClaims": [{"name": "gpu", **source}], **more},
            "status": {
                "resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}],
                **(status or {}),
            },
        }
        self.api.put(PODS.path("team", name), pod)
        owner = {"kind": "Pod", "name": name, "uid": f"uid-{name}"}
        metadata = {"annotations": {POD_CLAIM: "gpu"}, "ownerReferences": [owner]} if template else {}
        if claim:
            self.api.put(claim_path(name), {"metadata": metadata, "spec": spec(ask("6Gi"))})

    def claims(self):
        return [each["metadata"]["name"] for each in self.api.items(claim_path(None))]

    def look(self, budget=10, seconds=1):
        """The paths that it patches."""
        view, self.written = View(), []
        for claim in self.api.items(claim_path(None)):
            view.add(read_claim(claim))
        draft = Draft(Ledger(), view, TARIFF, 0)
        self.now += seconds
        self.waker.look_soon("team")
        self.waker.offer("team", budget * GIB - draft.used, draft, TARIFF)
        return [path for path, _ in self.written]


def test_a_waiting_claim_gives_way_to_a_higher_priority_in_three_steps():
    team = Team()
    team.add("low")
    team.add("high", 9, claim=False)
    assert team.look() == ["pods/low/status"]
    assert team.written[0][1]["status"] == {"resourceClaimStatuses": None}
    assert (team.claims(), team.first.name) == (["low"], "high")
    assert (team.look(), team.claims()) == ([], [])
    assert team.look() == ["pods/high/status"]


def test_a_claim_that_is_allocated_while_it_is_being_withdrawn_stays():
    team = Team()
    team.add("low")
    team.look(budget=0)
    allocated = team.api.find(claim_path("low")) | {"status": allocation(("gpu-0", "time-slicing"))}
    team.api.before_write = lambda: team.api.put(claim_path("low"), allocated)
    team.look(budget=0)
    assert team.claims() == ["low"]


@pytest.mark.parametrize("fields", [{"template": None}, {"template": "deleted"}, {"nodeName": "a"}])
def test_a_claim_that_would_not_be_made_again_is_set_aside_and_never_deleted(fields):
    team = Team()
    team.add("low", **fields)
    assert [team.look(budget=0) for _ in range(2)] == [["resourceclaims/low"]] * 2
    assert team.written[0][1]["metadata"]["annotations"] == {SET_ASIDE_ANNOTATION: "true"}
    assert team.claims() == ["low"]


def test_without_the_right_to_delete_claims_are_set_aside(caplog):
    def forbidden():
        raise ApiError(403, "forbidden")

    team = Team()
    team.add("low")
    team.api.before_write = forbidden
    assert [team.look(budget=0) for _ in range(3)] == [["pods/low/status"], [], ["resourceclaims/low"]]
    assert caplog.text.count("apply this version's RBAC") == 1


def test_a_claim_counts_again_when_its_pod_is_stuck_no_more():
    team = Team()
    team.add("stuck", status=unschedulable(NO_SUCH_NODE))
    assert team.look() == ["resourceclaims/stuck"]
    team.add("stuck", status=unschedulable("0/3 nodes are available: 1 cannot allocate all claims."))
    team.api.objects[claim_path("stuck")]["metadata"]["annotations"][SET_ASIDE_ANNOTATION] = "true"
    assert team.look() == ["resourceclaims/stuck"]
    assert team.written[0][1]["metadata"]["annotations"] == {SET_ASIDE_ANNOTATION: None}


def test_a_pod_that_does_not_take_its_room_loses_its_place():
    team = Team()
    team.add("high", 9, claim=False)
    team.add("low", claim=False)
    assert [team.look(seconds=10) for _ in range(3)] == [["pods/high/status"]] * 2 + [["pods/low/status"]]


@pytest.mark.parametrize(
    ("classes", "leading", "left"), [(CLASSES, True, []), (CLASSES, False, ["old"]), ({}, True, ["old"])]
)
def test_the_leader_withdraws_a_claim_that_a_tier_refused_if_a_new_one_would_be_steered(
    classes, leading, left
):
    team = Team()
    team.add("old")
    outdated = OutdatedClaims(team.api, lambda: leading)
    outdated.note(team.api.find(claim_path("old")), classes)
    for _, body in team.written:
        team.api.objects[claim_path("old")]["metadata"]["annotations"] |= body["metadata"]["annotations"]
    catch_up(outdated.watcher)
    outdated.tick()
    outdated.tick()
    assert team.claims() == left
