"""What `explain`, `status` and `defrag` say of making room."""

from dataclasses import replace

import pytest

from dra_driver.cluster.node_filters import Volumes
from dra_driver.room.defragmenting import defragment
from dra_driver.room.settings import RoomSettings
from dra_driver.waiting.making_room import RoomFacts, what_priority_does
from gpufrac.defrag.view import Proposal, draw_proposal
from gpufrac.output.status import draw_status, status_json
from tests.cli.insight_samples import text
from tests.room.test_who_may_go import full, split, towards
from tests.room.worlds import NOW, World


def said(world, name="high", **settings):
    return what_priority_does(name, world.snapshot(), RoomFacts(RoomSettings(**settings), Volumes(), NOW))


@pytest.mark.parametrize(
    ("waiter", "change", "words"),
    [
        ({}, None, "Evicting 1 pod would make room on GPU 0 of a (reason: Priority)"),
        ({"priority": 0}, None, "Its priority of 0 does not help"),
        ({"priority": 0}, lambda world: world.team("team", "80Gi"), "namespaces that have no guarantee"),
        ({"priority": 0}, lambda world: world.team("team", "1Gi"), "Its priority of 0 does not help"),
        ({"preemptionPolicy": "Never"}, None, "its preemptionPolicy is Never"),
        ({"schedulerName": "volcano"}, None, "another scheduler"),
        ({"says": "0/1 nodes are available: 1 node(s) declined. "}, None, "objection: node(s) declined"),
        ({"cpu": 9}, None, "would still lack the CPU"),
        ({"affinity": towards("podAffinity", "absent")}, None, "its pod affinity"),
        ({}, lambda world: world.protect("low", 0, "other"), "a PodDisruptionBudget protects"),
        ({}, lambda world: world.team("other", "10Gi"), "below its guarantee"),
        ({}, lambda world: world.team("team", budget="10Gi"), "budget has no room"),
        ({"cpu": 9}, lambda world: world.team("other", "10Gi"), "more than one"),
        ({}, lambda world: world.delete("low"), "Pods that are ending now"),
    ],
)
def test_explain_says_why_a_priority_does_or_does_not_help(waiter, change, words):
    world = full({"namespace": "other"}, **waiter)
    if change:
        change(world)
    assert words in said(world)


def test_explain_says_how_the_controller_is_set_up():
    assert "--preemption off" in said(full(), preemption="off")
    assert "set to dry-run" in said(full(), preemption="dry-run")
    assert "is not known" in what_priority_does("high", full().snapshot(), RoomFacts(None, Volumes(), NOW))


def test_explain_names_the_moves_but_no_pod_of_another_namespace():
    assert "would fit GPU 0 of a after 1 move: web to GPU 0 of b" in said(split(), "large")
    assert "web" not in said(split(namespace="other"), "large")


def test_status_shows_a_hold_and_offers_nothing_of_its_gpu():
    world = World(a=1)
    world.running("low", "a", (0, 50))
    world.waiting("high", 40, priority=9)
    world.holds.append(world.planner("high").cheapest())
    lines = text(draw_status(world.snapshot(), None, 2000, ascii_only=True))
    assert "Held for team/high, until 2027-01-15T08:02:30Z at the latest: GPU 0 of a; 1 pod to evict" in lines
    assert "50/80Gi  held" in lines
    assert "Largest fit: time-slicing 0," in lines
    assert "high" not in text(draw_status(world.snapshot(), "other", 2000, ascii_only=True))
    assert [each["pods"] for each in status_json(world.snapshot(), None)["holds"]] == [["team/high"]]


def test_defrag_prints_the_moves_and_what_then_fits():
    def printed(world):
        outlook = world.outlook()
        holds = defragment(outlook, lambda pod: Volumes())
        after = replace(outlook.snapshot, nodes=tuple(outlook.nodes.values()))
        return text(draw_proposal(Proposal(holds, outlook.snapshot, after), 2000)).splitlines()

    world = split()
    move = "  move team/web (30Gi) from GPU 0 of a to GPU 0 of b"
    assert printed(world)[:2] == ["To run team/large (60Gi) on GPU 0 of a:", move]
    del world.pods["large"]
    assert printed(world) == [
        "To free GPU 0 of a:",
        move,
        "",
        "With 1 pod moved, 1 GPU would be free (now 0). "
        "Largest fit: time-slicing 80Gi (now 50Gi), sm-sharing 80Gi (now 0).",
    ]
    assert printed(split(owner=""))[0].startswith("No move would")
