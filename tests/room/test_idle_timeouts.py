"""Idle as a reason to make room."""

import time

import pytest

from controller.budget.amounts import check_amounts
from dra_driver.cluster.holds import Reason
from dra_driver.cluster.idle_timeouts import IDLE_TIMEOUT_ANNOTATION
from dra_driver.cluster.node_filters import Volumes
from dra_driver.kube import CLAIMS
from dra_driver.room.settings import RoomSettings
from dra_driver.waiting.making_room import RoomFacts, what_priority_does
from gpufrac.output.teams import describe_teams
from tests.room.test_engine import Rig
from tests.room.worlds import NOW, World

HOUR = 3600


def notebook(timeout="2h", own=None, guarantee=None, now=NOW, **fields):
    """It has been idle for three hours, on two GPUs, and a pod waits for its room."""
    world = World(a=2)
    world.team("lab", guarantee, idle=timeout)
    marks = {IDLE_TIMEOUT_ANNOTATION: own} if own else {}
    age = NOW - now + 9 * HOUR
    world.running("notebook", "a", (0, 60), (1, 60), namespace="lab", age=age, marks=marks, **fields)
    world.idle("notebook", 3 * HOUR, now=now)
    return world


@pytest.mark.parametrize(
    ("timeout", "own", "goes"),
    [
        ("2h", None, True),
        (" 2 Hours\r\n", None, True),
        ("4h", None, False),
        (None, None, False),
        ("4h", "1h", True),
        (None, "1h", True),
        ("2h", "30d", True),
        ("2h", "never", True),
        ("2", None, False),
        ("0s", None, False),
        ("4h", "1", False),
    ],
)
def test_the_shorter_of_the_timeouts_that_can_be_read_counts(timeout, own, goes):
    world = notebook(timeout, own)
    world.waiting("job", 60)
    assert world.victims("job") == ({"notebook"} if goes else None)


@pytest.mark.parametrize(
    "doubt",
    [
        lambda world: world.claims["notebook"]["status"].pop("devices"),
        lambda world: world.idle("notebook", 3 * HOUR, only=1),
        lambda world: world.idle("notebook", 3 * HOUR, confirmed=600),
        lambda world: world.idle("notebook", 60),
        lambda world: world.sharing("newcomer", "notebook", namespace="lab", age=5),
        lambda world: world.protect("notebook", 0, "lab"),
    ],
)
def test_a_pod_stays_unless_all_of_it_is_known_to_be_idle_and_may_be_disrupted(doubt):
    world = notebook()
    world.waiting("job", 60)
    doubt(world)
    assert world.victims("job") is None


def test_neither_priority_nor_a_guarantee_protects_an_idle_pod_and_it_goes_before_a_busy_one():
    world = notebook(guarantee="200Gi", priority=100)
    world.running("batch", "a", (0, 20), priority=-5)
    world.waiting("job", 20, 20)
    hold = world.planner("job").cheapest()
    assert [(each.name, each.reason) for each in hold.victims] == [("notebook", Reason.IDLE)]


@pytest.mark.parametrize(("guarantee", "victims"), [("20Gi", {"idle", "young"}), ("40Gi", None)])
def test_a_busy_pod_is_not_taken_from_a_namespace_that_its_idle_pods_leave_at_its_guarantee(
    guarantee, victims
):
    world = World(a=1)
    world.team("lab", guarantee, idle="1m")
    for name, size, age in (("idle", 30, 500), ("young", 20, 100), ("old", 20, 900)):
        world.running(name, "a", (0, size), namespace="lab", age=age)
    world.idle("idle", 300)
    world.waiting("job", 60, priority=9)
    assert world.victims("job") == victims


@pytest.mark.parametrize(
    ("theirs", "ours", "priority", "goes"),
    [
        (None, None, 0, True),
        (None, None, 1, False),
        ("200Gi", None, 0, True),
        ("200Gi", "0", 0, False),
        ("200Gi", "60Gi", 1, True),
        ("100Gi", "0", 0, True),
    ],
)
def test_an_idle_pod_stays_if_its_replacement_would_evict_the_pod_that_got_its_room(
    theirs, ours, priority, goes
):
    world = notebook(guarantee=theirs, priority=priority, owner="StatefulSet")
    world.team("team", ours)
    world.waiting("job", 60)
    assert world.victims("job") == ({"notebook"} if goes else None)
    said = what_priority_does("job", world.snapshot(), RoomFacts(RoomSettings(), Volumes(), NOW))
    assert ("(reason: Idle)" if goes else "take the room straight back") in said


def test_a_jobs_retry_counts_as_a_replacement():
    world = notebook(priority=1, owner="Job")
    world.waiting("job", 60)
    assert world.victims("job") is None


def test_idle_pods_stay_if_the_first_replacement_would_fit_the_guarantee_that_they_leave_unused():
    world = World(a=1)
    world.team("lab", "40Gi", idle="1m")
    world.team("team", "0")
    for name in ("one", "two"):
        world.running(name, "a", (0, 30), namespace="lab", owner="ReplicaSet", age=500)
        world.idle(name, 300)
    world.waiting("job", 80)
    assert world.victims("job") is None


@pytest.mark.parametrize(("app", "victims"), [("notebook", None), ("another", {"notebook"})])
def test_no_replica_goes_for_another_of_its_own_workload(app, victims):
    world = notebook(owner="ReplicaSet")
    world.waiting("new", 60, namespace="lab", owner="ReplicaSet", app=app)
    assert world.victims("new") == victims


def reasons(rig):
    return [(pod, reason) for pod, reason, _ in rig.api.events]


def test_while_nobody_waits_an_idle_pod_is_only_warned_and_once():
    with Rig(notebook(own="soon", now=time.time())) as rig:
        rig.turns(6, seconds=6)
        assert rig.api.evicted == []
        assert reasons(rig) == [("notebook", "IdleTimeoutPassed"), ("notebook", "InvalidIdleTimeout")]
        assert "for 3h, and its idle timeout is 2h. It will be evicted if" in rig.api.events[0][2]
        assert f"-n lab pod notebook {IDLE_TIMEOUT_ANNOTATION}=2h" in rig.api.events[1][2]


@pytest.mark.parametrize("wakes", [False, True])
def test_it_is_evicted_for_a_waiting_pod_unless_it_computes_at_the_last_moment(wakes):
    world = notebook(now=time.time())
    world.waiting("job", 60)
    with Rig(world) as rig:
        rig.turns(1)
        assert reasons(rig) == [("notebook", "IdleTimeoutPassed"), ("job", "RoomHeld")]
        if wakes:
            rig.api.change(CLAIMS.path("lab", "notebook-gpu"), {"status": {"devices": None}})
        rig.turns()
        assert rig.api.evicted == ([] if wakes else ["notebook"])
        assert reasons(rig)[-1] == (("job", "HoldAbandoned") if wakes else ("notebook", "IdleReclaimed"))


@pytest.mark.parametrize("text", ["2", "", "never", "0h", "-2h"])
def test_a_timeout_that_cannot_be_read_is_refused_and_shown_if_it_got_in(text):
    world = notebook(text)
    fix = f"namespace lab {IDLE_TIMEOUT_ANNOTATION}=2h`"
    assert check_amounts(world.namespaces["lab"], None, {}, 0).refusal.endswith(fix)
    assert check_amounts(world.namespaces["lab"], world.namespaces["lab"], {}, 0).refusal is None
    [said] = describe_teams(world.snapshot().teams, None)
    assert said.endswith(f"{fix}.")
