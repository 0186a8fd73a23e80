"""Each story is told to the history as the API server would tell it."""

import json

import pytest

from tests.soak import room_rules
from tests.soak.history import History, Life
from tests.soak.workloads import BORROWER, DRIVER, LENDER, Kind

HALF = Kind("half", "time-slicing", 40000, 40000)
EVICTED = {"type": "DisruptionTarget", "reason": "EvictionByEvictionAPI"}


class Story(History):
    def waits(self, name, team, priority=0, kind=HALF):
        self.add(Life(name, f"soak-{team}", kind, priority))

    def runs(self, name, team, priority=0, kind=HALF, pool="A"):
        self.waits(name, team, priority, kind)
        self.claim(name, name, "own", f"{kind.request}Mi", pool)
        self.pod(name, 1)

    def pod(self, name, now, *conditions, is_gone=False):
        metadata = {"name": name, "uid": name} | ({"deletionTimestamp": "now"} if conditions else {})
        status = {"phase": "Running", "conditions": conditions}
        self.take_pod({"metadata": metadata, "spec": {"nodeName": "node"}, "status": status}, is_gone, now)

    def claim(self, name, pod, role, memory, pool="A"):
        results = [{"pool": pool, "consumedCapacity": {"memory": memory}}]
        metadata = _metadata(name, role) | {"ownerReferences": [{"name": pod}]}
        status = {"allocation": {"devices": {"results": results}}}
        self.take_claim({"metadata": metadata, "status": status}, False, 1)

    def hold(self, waiter, *victims):
        plan = {
            "reason": "Priority",
            "bookings": [{"name": waiter, "places": [{"pool": "A"}]}],
            "victims": [{"name": each} for each in victims],
        }
        metadata = _metadata("hold", "hold") | {"annotations": {f"{DRIVER}/hold": json.dumps(plan)}}
        self.take_claim({"metadata": metadata}, False, 99)

    def evict(self, *victims):
        """What is wrong with that, if it is for the pod called waiter."""
        self.hold("waiter", *victims)
        for name in victims:
            self.pod(name, 100, EVICTED)
        return "\n".join(each for name in victims for each in room_rules.in_eviction(self.lives[name], self))

    def unfinished(self):
        return "\n".join(room_rules.unfinished(self, 100))


def _metadata(name, role):
    return {"name": name, "uid": name, "labels": {"app.kubernetes.io/component": role}}


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize(
    ("victim", "waiter", "is_allowed"),
    [
        (("plain", 0), ("plain", 10), True),
        (("plain", 10), ("plain", 10), False),
        (("vision", 0), ("vision", 10), True),
        (("vision", 0), ("vision", 0), False),
        (("research", 1000), ("vision", 0), True),
        (("research", 0), ("plain", 0), False),
        (("plain", 0), ("vision", 0), False),
    ],
)
def test_an_eviction_needs_a_higher_priority_or_a_loan(story, victim, waiter, is_allowed):
    story.runs("victim", *victim)
    story.waits("waiter", *waiter)
    found = story.evict("victim")
    assert found == "" if is_allowed else "neither a higher priority nor a guarantee" in found


@pytest.mark.parametrize(("extra", "is_allowed"), [("10000Mi", True), ("10001Mi", False)])
def test_a_team_takes_back_no_more_than_its_guarantee_with_its_top_ups(story, extra, is_allowed):
    story.runs("victim", "research")
    story.runs("own", "vision", pool="B")
    story.claim("top-up", "own", "top-up", extra, "B")
    story.waits("waiter", "vision")
    assert (story.evict("victim") == "") == is_allowed


@pytest.mark.parametrize(("victims", "is_allowed"), [("a", True), ("ab", False)])
def test_a_plans_victims_together_leave_their_team_its_guarantee(story, victims, is_allowed):
    for name in "abcd":
        story.runs(name, "vision")
    story.waits("waiter", "plain", 1000)
    found = story.evict(*victims)
    assert found == "" if is_allowed else found.count("below its guarantee") == 2


@pytest.mark.parametrize(("bound", "is_allowed"), [(98, True), (96, False)])
def test_the_pod_must_have_waited_until_just_before(story, bound, is_allowed):
    story.runs("victim", "plain")
    story.waits("waiter", "plain", 10)
    story.pod("waiter", bound)
    found = story.evict("victim")
    assert found == "" if is_allowed else "was not waiting" in found


def test_a_victim_must_be_named_by_a_hold_and_be_in_the_way(story):
    story.runs("victim", "plain", pool="B")
    story.waits("waiter", "plain", 10)
    story.pod("victim", 100, EVICTED)
    assert "no hold named it" in next(room_rules.in_eviction(story.lives["victim"], story))
    assert "it was not on a GPU" in story.evict("victim")


def test_a_pod_that_vanishes_is_seen_even_after_a_break_in_the_watch(story):
    story.runs("one", "plain")
    story.take_pods([], 100)
    assert story.lives["one"].ending == 100
    assert "not by the soak" in next(room_rules.in_ending(story.lives["one"]))
    story.lives["one"].deleted = 99
    assert list(room_rules.in_ending(story.lives["one"])) == []


def test_a_hold_is_left_behind_once_its_pod_is_bound(story):
    story.waits("waiter", "plain")
    story.hold("waiter")
    assert story.unfinished() == ""
    story.pod("waiter", 100)
    assert "the hold hold was left behind" in story.unfinished()


def test_a_top_up_is_left_behind_beside_another_or_after_its_pod(story):
    for name in "ab":
        story.runs(name, "plain")
        story.claim(f"{name}-1", name, "top-up", "1Gi")
    assert story.unfinished() == ""
    story.claim("a-2", "a", "top-up", "2Gi")
    story.pod("b", 100, is_gone=True)
    assert [line.split()[2] for line in story.unfinished().splitlines()] == ["a-1", "b-1", "a-2"]


@pytest.mark.parametrize(
    ("borrowing", "lending", "is_owed"),
    [
        ("research", "lender", True),
        ("plain", "lender", False),
        ("vision", "lender", False),
        ("research", "plain", False),
    ],
)
def test_a_guarantee_is_due_while_a_borrower_has_its_room(story, borrowing, lending, is_owed):
    story.runs("borrower", borrowing, 2000, BORROWER)
    story.waits("waiter", lending, 0, LENDER)
    assert ("was not given back" in story.unfinished()) == is_owed
    story.pod("borrower", 100, EVICTED)
    assert story.unfinished() == ""


def test_only_what_lasts_is_overdue():
    since, late = room_rules.overdue({}, ["a", "b"], 0, patience=10)
    since, late = room_rules.overdue(since, ["a"], 10, patience=10)
    assert late == []
    assert room_rules.overdue(since, ["a", "b"], 11, patience=10)[1] == ["for 10 s, a"]
