"""The reasons that the leader finds for waiting pods, and how often it writes them."""

from types import SimpleNamespace

import pytest

from controller.guard.webhook import _on_open_gpus
from controller.reasons import writer
from controller.reasons.finder import Finder
from controller.serving.review import Review
from dra_driver.approvals import CONFLICT_ENDING
from dra_driver.cluster.node_filters import Volumes
from dra_driver.devices import CLOSED_DEVICES, PENDING_CHANGE, Withheld, read_slice, write_closed_devices
from dra_driver.kube import ApiError
from dra_driver.names import DRIVER
from dra_driver.room.settings import RoomSettings
from dra_driver.waiting.notices import read_notice
from tests.room.worlds import World


class Leader:
    """Its clock moves only by `turn`, and each look at the cluster costs a tenth of a second."""

    def __init__(self, world):
        self.world, self.now, self.looks, self.version, self.written = world, 0.0, 0, 0, []
        self.finder = Finder(
            RoomSettings(), self._look, lambda pod: Volumes(), self._clock, lambda: self.looks / 10
        )
        self.writer, self.events = writer.Writer(self, self._clock), {}
        self.writer.watcher = self.events

    def turn(self, seconds=0.5, *, changed=True):
        self.now, self.version = self.now + seconds, self.version + changed
        before, waiting = (
            len(self.written),
            {uid for uid, pod in self.world.pods.items() if "nodeName" not in pod["spec"]},
        )
        self.finder.update(waiting, self.version)
        self.writer.write(self.finder.found)
        return self.written[before:]

    def replace(self, path, event):
        pod, notice = event["involvedObject"], read_notice(event)
        self.events[f"{pod['namespace']}/{event['metadata']['name']}"] = notice
        self.written.append((pod["name"], notice.findings[0].reason))

    def _clock(self):
        return self.now

    def _look(self):
        self.looks += 1
        return self.world.snapshot()


def close(resource_slice):
    notes = {CLOSED_DEVICES: write_closed_devices(resource_slice["spec"].pop("devices"))}
    resource_slice["metadata"]["annotations"] = (
        notes | Withheld("cordoned", "it is cordoned (secret)").annotations
    )


@pytest.fixture
def world():
    world = World(a=1)
    world.running("tenant", "a", (0, 60), namespace="other")
    world.waiting("big", 40)
    return world


def test_a_reason_is_written_once_and_again_only_if_it_changes_or_expires(world):
    leader = Leader(world)
    assert leader.turn() == [("big", "NoRoom")]
    assert (leader.turn(3600, changed=False), leader.looks) == ([], 1)
    assert leader.turn(60) == []
    leader.events.clear()
    assert leader.turn(changed=False) == [("big", "NoRoom")]
    world.running("small", "a", (0, 5))
    assert (leader.turn(10), leader.turn(60)) == ([], [("big", "NoRoom")])
    close(world.slices["a", 0])
    assert leader.turn(10) == [("big", "GpuClosed")]
    assert not any(word in str(leader.events) for word in ("secret", "namespace other", "tenant"))


def test_room_that_the_scheduler_is_about_to_use_is_not_announced(world):
    world.waiting("fits", 10)
    leader = Leader(world)
    assert (leader.turn(), leader.turn(writer.SCHEDULER_SECONDS)) == (
        [("big", "NoRoom")],
        [("fits", "GpusAvailable")],
    )


def test_a_cluster_that_never_rests_costs_a_bounded_share_and_delays_no_new_pod(world):
    leader = Leader(world)
    for _ in range(200):
        leader.turn()
    assert 0.02 < leader.looks / 10 / leader.now < 0.03
    for name in ("new", "newer"):
        world.waiting(name, 50)
        assert leader.turn() == [(name, "NoRoom")]


def test_writes_are_bounded_for_all_pods_together(world, monkeypatch):
    monkeypatch.setattr(writer, "BURST", 20)
    for number in range(99):
        world.waiting(f"pod-{number}", 40)
    leader = Leader(world)
    assert [len(leader.turn(1)) for _ in range(3)] == [20, writer.RATE, writer.RATE]


@pytest.mark.parametrize(("change", "is_stuck"), [(None, True), ("ending", False), ("another", False)])
def test_a_rollout_is_deadlocked_only_while_its_own_old_pods_stay(change, is_stuck):
    def of_revision(pod, revision, deployment="web"):
        name = f"{deployment}-{revision}"
        owner = {"kind": "ReplicaSet", "name": name, "uid": name, "controller": True}
        pod["metadata"] |= {"ownerReferences": [owner], "labels": {"pod-template-hash": revision}}

    world = World(a=1)
    for name in ("one", "two"):
        world.running(name, "a", (0, 36))
        of_revision(world.pods[name], "old", "api" if change == "another" else "web")
    of_revision(world.waiting("new", 36), "new")
    if change == "ending":
        world.delete("one")
    assert Leader(world).turn() == [("new", "RolloutDeadlock" if is_stuck else "NoRoom")]
    world.holds.append(world.planner("new").place_to_wait())
    assert Leader(world).turn() == [("new", "RolloutDeadlock" if is_stuck else "RoomHeld")]


@pytest.mark.parametrize("taint", [None, "repair", f"{DRIVER}/unhealthy"])
def test_the_gpu_that_is_in_the_way_is_named_whichever_request_it_stops(taint):
    world = World(a=3)
    world.running("half", "a", (1, 40))
    world.running("full", "a", (2, 75))
    world.waiting("two", 60, 30)
    if taint:
        world.slices["a", 1]["spec"]["devices"][0]["taints"] = [
            {"key": taint, "value": "x", "effect": "NoSchedule"}
        ]
    else:
        close(world.slices["a", 1])
    leader = Leader(world)
    leader.turn()
    assert leader.finder.found["two"].findings[0].message.startswith("It would fit GPU 1 of a,")


def test_a_pod_whose_reason_cannot_be_worked_out_leaves_no_other_without_one(world):
    def volumes_of(pod):
        if pod.name == "big":
            raise ApiError(403, "forbidden")
        return Volumes()

    world.waiting("other", 50)
    finder = Finder(RoomSettings(), world.snapshot, volumes_of, effort=lambda: 0)
    finder.update(["big", "other"], 1)
    assert [each.findings[0].reason for each in finder.found.values()] == ["Undecided", "NoRoom"]


@pytest.mark.parametrize("state", ["open", "closed", "pending"])
def test_nobody_is_evicted_for_a_gpu_that_is_closed_or_about_to_change(world, state):
    world.waiting("urgent", 40, priority=100)
    if state == "closed":
        close(world.slices["a", 0])
    elif state == "pending":
        world.slices["a", 0]["metadata"]["annotations"] = {PENDING_CHANGE: "replicas"}
    assert bool(world.planner("urgent").cheapest()) == (state == "open")


def test_the_guard_refuses_a_gpu_that_has_just_closed(world):
    def refusal():
        inventory = SimpleNamespace(in_pool=lambda pool: read_slice(world.slices["a", 0]))
        return _on_open_gpus(
            inventory, Review(uid="1", namespace="other", object=world.claims["tenant"])
        ).refusal

    assert refusal() is None
    close(world.slices["a", 0])
    # The leader's rehearsal would take that ending for a conflict that its evictions will end.
    assert refusal().startswith("a/gpu-0 is cordoned")
    assert CONFLICT_ENDING not in refusal()
