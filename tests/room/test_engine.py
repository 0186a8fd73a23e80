"""The leader's loop against an API server in memory, with the test in the place of scheduler and kubelet."""

import contextlib
import copy
import itertools
import time
from unittest.mock import Mock

import pytest

from controller.room.engine import Engine
from controller.room.part import leave_no_hold
from controller.room.webhook import HoldGuard
from controller.serving.review import Review
from dra_driver.cluster.disruption_budgets import DISRUPTION_BUDGETS
from dra_driver.cluster.holds import ANNOTATION
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, CLASSES, NAMESPACES, NODES, PODS, SLICES, ApiError
from dra_driver.names import FINALIZER
from dra_driver.repeating import poll
from dra_driver.room.planner import WAITING_SECONDS
from dra_driver.room.settings import RoomSettings
from dra_driver.shares import read_grants
from tests.cli.insight_samples import CLASSES as STANDARD_CLASSES
from tests.controller.fake_api import FakeApi
from tests.room.worlds import World, timestamp


class DeathError(Exception):
    pass


def merged(old, patch):
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    return {
        k: v for k, v in (old | {k: merged(old.get(k), v) for k, v in patch.items()}).items() if v is not None
    }


class Api(FakeApi):
    """Dies at the write that `writes_left` counts down to, after making it."""

    def __init__(self, world):
        super().__init__()
        self.writes_left, self.evicted, self.events, self.refused = -1, [], [], set()
        kinds = [(NODES, world.nodes), (SLICES, world.slices), (CLASSES, STANDARD_CLASSES)]
        kinds += [(NAMESPACES, world.namespaces), (CLAIMS, world.claims), (PODS, world.pods)]
        for kind, objects in [*kinds, (DISRUPTION_BUDGETS, dict(enumerate(world.budgets)))]:
            for each in objects.values():
                self.put(kind.path(each["metadata"].get("namespace"), each["metadata"]["name"]), each)

    def create(self, path, body, dryRun=""):
        if path.endswith("/eviction"):
            if body["metadata"]["name"] in self.refused:
                raise ApiError(429, "Cannot evict pod")
            if not dryRun:
                self.evicted.append(body["metadata"]["name"])
                self.change(
                    path.removesuffix("/eviction"),
                    {"metadata": {"deletionTimestamp": timestamp(time.time() + 30)}},
                )
        elif path.endswith("/events"):
            self.events.append((body["involvedObject"]["name"], body["reason"], body["message"]))
        else:
            body = super().create(path, body)
        return body if dryRun else self._survive(body)

    def patch(self, path, body, dryRun=""):
        path = path.removesuffix("/status")
        if path not in self.objects:
            raise ApiError(404, "not found")
        version = self.objects[path]["metadata"]["resourceVersion"]
        if body.get("metadata", {}).get("resourceVersion", version) != version:
            raise ApiError(409, "conflict")
        return body if dryRun else self._survive(self.change(path, body))

    def delete(self, path):
        self._survive(self.put(path, None))

    def change(self, path, patch):
        return self.put(path, merged(self.objects[path], copy.deepcopy(patch)))

    def holds(self):
        return [each for path, each in self.objects.items() if path.startswith(CLAIMS.path("gpufrac"))]

    def allocation(self, name, namespace="team"):
        return self.objects[CLAIMS.path(namespace, f"{name}-gpu")]["status"].get("allocation")

    def end(self, *names):
        for name in names:
            for path in [path for path in self.objects if path.endswith((f"/pods/{name}", f"/{name}-gpu"))]:
                self.put(path, None)

    def bind(self, name, node="a"):
        users = [{"resource": "pods", "name": name, "uid": name}]
        self.change(CLAIMS.path("team", f"{name}-gpu"), {"status": {"reservedFor": users}})
        self.change(PODS.path("team", name), {"spec": {"nodeName": node}})

    def _survive(self, result):
        self.writes_left -= 1
        if self.writes_left == 0:
            raise DeathError
        return result


class Rig:
    def __init__(self, world, **settings):
        self.api, self.settings, self.now, self.deaths = Api(world), RoomSettings(**settings), time.time(), 0
        self.leading = True
        self._elect()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for watcher in self._watchers:
            watcher.stop()

    def turns(self, count=4, seconds=1.1):
        """If the leader dies, another takes the next turn."""
        for _ in range(count):
            self.now += seconds
            latest = str(len(self.api._events))
            assert poll(lambda: all(each.version == latest for each in self._watchers), 20, 0.001)  # noqa: B023
            try:
                self.engine.turn()
            except DeathError:
                self.deaths += 1
                self.__exit__()
                self._elect()

    def refusal(self, name, pool, by_scheduler=False):
        result = {"driver": "fractions.dra.internal", "pool": pool}
        metadata = {
            "namespace": "team",
            "name": f"{name}-gpu",
            "ownerReferences": [{"kind": "Pod", "name": name}],
        }
        claim = {"metadata": metadata, "status": {"allocation": {"devices": {"results": [result]}}}}
        claim["status"]["reservedFor"] = [{"resource": "pods", "name": name}] * by_scheduler
        return (
            HoldGuard(self.api, self.engine.store)
            .review_allocation(Review(uid="1", namespace="team", object=claim))
            .refusal
        )

    def _elect(self):
        pod = f"controller-{self.deaths}"
        self.engine = Engine(
            self.api, "gpufrac", (pod, pod), self.settings, lambda: self.leading, lambda: self.now
        )
        self._watchers = [self.engine.store.watcher, *self.engine.view.watchers]
        self.engine.view.start()
        self.engine.store.watcher.start()


def crowded(gpu=None, size=60, **waiter):
    world = World(a=[gpu or {}])
    for name in ("one", "two"):
        world.running(name, "a", (0, 40), namespace="other")
    world.waiting("high", size, priority=9, **waiter)
    return world


def test_whichever_write_the_leader_dies_after_its_successor_finishes_the_plan():
    for writes in range(1, 100):
        with Rig(crowded()) as rig:
            rig.api.writes_left = writes
            rig.turns(6)
            assert sorted(rig.api.evicted) == ["one", "two"]
            assert "held for another pod" in rig.refusal("rival", "a/gpu-0")
            assert rig.refusal("high", "a/gpu-0") is None
            [hold] = rig.api.holds()
            assert hold["metadata"]["ownerReferences"][0]["uid"] == f"controller-{rig.deaths}"
            assert read_grants(hold["status"]["allocation"]) == []

            rig.api.end("one")
            rig.turns(1)
            assert not rig.api.allocation("high")
            rig.api.end("two")
            rig.turns(2)
            [grant] = read_grants(rig.api.allocation("high"))
            assert (grant.node, grant.pool, grant.amount, grant.mode) == (
                "a",
                "a/gpu-0",
                "60Gi",
                "time-slicing",
            )
            assert "allocationTimestamp" in rig.api.allocation("high")
            assert rig.api.find(CLAIMS.path("team", "high-gpu"))["metadata"]["finalizers"] == [FINALIZER]
            rig.api.bind("high")
            rig.turns(2)
            assert (rig.api.holds(), len(rig.api.evicted)) == ([], 2)
            if not rig.deaths:
                break
    assert 10 < writes < 20
    assert [reason for _, reason, _ in rig.api.events] == ["RoomHeld", "Preempted", "Preempted"]
    assert not any("high" in message for _, _, message in rig.api.events if message.startswith("Evicted"))


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda api: api.end("high"),
        lambda api: api.bind("high", "elsewhere"),
        lambda api: api.change(NODES.path(name="a"), {"spec": {"unschedulable": True}}),
        lambda api: api.refused.add("two"),
        lambda api: api.refused.add("one"),
    ],
)
def test_nobody_is_evicted_if_the_plan_falls_through_once_the_room_is_held(meanwhile):
    with Rig(crowded()) as rig:
        rig.turns(1)
        assert rig.api.holds()
        meanwhile(rig.api)
        rig.turns(8)
        assert rig.api.evicted == []
        # A pod that may evict nobody still has its place in the line.
        assert [each.reason for each in rig.engine.store.in_force(rig.now)] == ["Waiting"] * len(
            rig.api.refused
        )


def test_a_victim_is_spared_if_another_pods_end_has_made_it_needless():
    with Rig(crowded(size=40)) as rig:
        rig.turns(1)
        assert '"one"' in rig.api.holds()[0]["metadata"]["annotations"][ANNOTATION]
        rig.api.end("two")
        rig.turns()
        assert rig.api.evicted == []
        assert rig.api.allocation("high")


@pytest.mark.parametrize(
    ("priority", "booked", "is_closed"),
    [(0, 20, True), (9, 20, False), (0, 21, False)],
    ids=["it could", "it may not preempt there", "it would find no GPU memory there"],
)
def test_the_scheduler_is_kept_from_preempting_elsewhere_for_a_pod_that_gets_room(
    priority, booked, is_closed
):
    world = World(a=1, b=1)
    world.running("victim", "a", (0, 40))
    world.running("equal", "b", (0, booked), priority=9)
    world.without_gpu("busy", "b", priority=priority, cpu=8)
    world.waiting("high", 60, priority=9, cpu=1)
    with Rig(world) as rig:
        closed_at_eviction = []
        evict = rig.api.create

        def noting(path, body, dryRun=""):
            if path.endswith("/eviction") and not dryRun:
                results = rig.api.holds()[0]["status"]["allocation"]["devices"]["results"]
                closed_at_eviction.extend(each["pool"] for each in results)
            return evict(path, body, dryRun)

        rig.api.create = noting
        rig.turns(6)
        assert rig.api.evicted == ["victim"]
        assert sorted(closed_at_eviction) == ["a/gpu-0", "b/gpu-0"][: 1 + is_closed]


def test_nobody_is_evicted_for_a_pod_that_is_bound_during_the_dry_runs():
    with Rig(crowded()) as rig:
        create = rig.api.create

        def binding(path, body, dryRun=""):
            if path.endswith("/eviction") and dryRun:
                rig.api.bind("high", "elsewhere")
                assert poll(lambda: not rig.engine.view.waiting, 20, 0.001)
            return create(path, body, dryRun)

        rig.api.create = binding
        rig.turns()
        assert (rig.api.evicted, rig.api.holds()) == ([], [])


def test_a_replica_that_is_not_the_leader_writes_nothing():
    with Rig(crowded()) as rig:
        rig.turns(2)
        rig.leading, before = False, len(rig.api._events)
        rig.turns()
        assert (len(rig.api._events), rig.api.evicted) == (before, [])


def test_at_the_deadline_the_hold_and_an_unused_allocation_go_and_no_more_pods_are_evicted_for_it():
    world = crowded(size=40)
    with Rig(world) as rig:
        rig.turns()
        rig.api.end(*rig.api.evicted)
        rig.turns(1)
        assert rig.api.allocation("high")
        rig.turns(1, seconds=200)
        assert (rig.api.holds(), rig.api.allocation("high")) == ([], None)
        assert rig.api.events[-1][:2] == ("high", "HoldAbandoned")

        world.running("newcomer", "a", (0, 40))
        rig.api.put(CLAIMS.path("team", "newcomer-gpu"), world.claims["newcomer"])
        rig.api.put(PODS.path("team", "newcomer"), world.pods["newcomer"])
        rig.turns()
        assert len(rig.api.evicted) == 1


def test_a_pod_that_waits_its_turn_on_a_gpu_cannot_take_the_room_that_is_made_there_for_another():
    world = crowded({"slots": 2}, size=40)
    world.waiting("patient", 40, priority=5, preemptionPolicy="Never")
    with Rig(world) as rig:
        rig.turns()
        assert {each.reason for each in rig.engine.store.in_force(rig.now)} == {"Priority", "Waiting"}
        for name in ("patient", "high"):
            assert "gpufrac will allocate it" in rig.refusal(name, "a/gpu-0", by_scheduler=True)
        rig.api.end(*rig.api.evicted)
        rig.turns()
        assert rig.api.allocation("high")
        assert not rig.api.allocation("patient")


@pytest.mark.parametrize("priority", [5, 9])
def test_a_second_pod_gets_what_a_plan_leaves_over_without_upsetting_that_plan(priority):
    world = crowded(size=16, mode="sm-sharing", age=200)
    world.waiting("second", 16, mode="sm-sharing", priority=priority)
    with Rig(world) as rig:
        rig.turns()
        rig.api.end(*rig.api.evicted)
        rig.turns()
        assert sorted(rig.api.evicted) == ["one", "two"]
        assert rig.api.allocation("high")
        assert rig.api.allocation("second")
        assert "HoldAbandoned" not in [reason for _, reason, _ in rig.api.events]


def test_a_slow_leader_in_a_changing_cluster_still_gets_to_the_pod_of_lowest_priority(monkeypatch):
    monkeypatch.setattr("controller.room.engine._PLANNING_SECONDS", 0)
    world = crowded()
    for number in range(3):
        world.waiting(f"too-large-{number}", 90 + number, priority=20)
    with Rig(world) as rig:
        for number in range(8):
            rig.api.change(NODES.path(name="a"), {"metadata": {"labels": {"change": str(number)}}})
            rig.turns(1)
        assert sorted(rig.api.evicted) == ["one", "two"]


def test_a_slot_is_never_in_two_allocations_at_once():
    world = World(a=[{"slots": 4}])
    for name in ("one", "two", "three"):
        world.running(name, "a", (0, 20))
    world.waiting("high", 20, 20, 20, apart=False, priority=9)
    with Rig(world) as rig:
        listed = []

        def step():
            rig.turns(2)
            allocations = (each.get("status", {}).get("allocation") for each in rig.api.objects.values())
            slots = [
                result["device"] for each in allocations if each for result in each["devices"]["results"]
            ]
            assert sorted(slots) == [f"gpu-0-slot-{number}" for number in range(4)]
            listed.append(len(rig.api.holds()[0]["status"]["allocation"]["devices"]["results"]))

        rig.turns(2)
        step()
        for name in rig.api.evicted:
            rig.api.end(name)
            step()
        assert listed == [1, 2, 0]


def test_a_hold_for_a_pod_that_may_evict_nobody_is_renewed_and_then_handed_over():
    with Rig(crowded(preemptionPolicy="Never")) as rig:
        rig.turns(10, seconds=WAITING_SECONDS / 3)
        assert [reason for _, reason, _ in rig.api.events] == ["RoomHeld"]
        assert rig.api.holds()
        rig.api.end("one", "two")
        rig.turns()
        assert rig.api.allocation("high")
        assert rig.api.evicted == []


def test_where_all_pods_are_equal_nothing_is_held():
    world = crowded()
    world.pods["high"]["spec"]["priority"] = 0
    world.delete("one")
    world.delete("two")
    with Rig(world) as rig:
        before = len(rig.api._events)
        rig.turns()
        assert (len(rig.api._events), rig.api.events) == (before, [])


def test_a_dry_run_writes_each_event_once_and_nothing_else():
    with Rig(crowded(), preemption="dry-run") as rig:
        before = len(rig.api._events)
        rig.turns(4, seconds=40)
        assert sorted(each[:2] for each in rig.api.events) == [
            (n, "PreemptionDryRun") for n in ("high", "one", "two")
        ]
        assert (len(rig.api._events), rig.api.evicted) == (before, [])


def test_a_dry_run_that_is_cut_short_goes_on_with_the_next_pod(monkeypatch):
    world = World(a=3)
    for index in range(3):
        world.running(f"low-{index}", "a", (index, 60))
        world.waiting(f"high-{index}", 60, priority=9)
    # Each look at this clock takes so long that a turn has time for one plan.
    monkeypatch.setattr("controller.room.engine.time", Mock(monotonic=itertools.count(0, 0.25).__next__))
    with Rig(world, preemption="dry-run") as rig:
        rig.turns(1, seconds=0)
        assert len(rig.api.events) == 2
        rig.turns(2, seconds=0)
        assert sorted(name for name, _, _ in rig.api.events) == sorted(world.pods)


def test_an_eviction_has_a_span_in_the_trace_of_each_pods_claim(finished_spans):
    world = crowded(size=40)
    with Rig(world) as rig:
        rig.turns()
        [victim] = rig.api.evicted
    evict, make_room = finished_spans()
    for span, name, pod in ((evict, "evict", victim), (make_room, "make-room", "high")):
        assert (span.name, span.attributes["k8s.pod.name"]) == (name, pod)
        assert span.attributes["k8s.resourceclaim.uid"] == world.claims[pod]["metadata"]["uid"]
    assert [link.context.span_id for link in evict.links] == [make_room.context.span_id]


@pytest.mark.parametrize("has_successor", [True, False])
def test_a_leader_that_ends_leaves_its_holds_only_to_a_successor(has_successor, monkeypatch):
    monkeypatch.setattr("controller.room.part._SUCCESSOR_SECONDS", 0)
    with Rig(crowded()) as rig:
        rig.turns(2)
        leave_no_hold(rig.engine, Mock(has_successor=lambda: has_successor))
        assert len(rig.api.holds()) == has_successor


@pytest.mark.parametrize(("preemption", "text"), [("off", None), ("on", "{}"), ("on", '{"format": 2}')])
def test_a_leader_drops_a_hold_that_it_may_not_or_cannot_finish(preemption, text):
    world = crowded()
    manifest = world.planner("high").cheapest().manifest()
    manifest["metadata"]["annotations"] |= {ANNOTATION: text} if text else {}
    del world.pods["high"]["status"]["conditions"]
    with Rig(world, preemption=preemption) as rig:
        rig.api.create(CLAIMS.path("gpufrac"), manifest)
        rig.turns(1)
        assert (rig.api.holds(), rig.api.evicted) == ([], [])


def test_a_moved_pod_keeps_its_new_room_even_if_the_pod_that_it_moved_for_goes():
    world = World(a=1, b=1)
    world.running("web", "a", (0, 30), owner="ReplicaSet")
    world.running("fixed", "b", (0, 40))
    world.waiting("large", 60)
    with Rig(world, defragment=True) as rig:
        rig.turns()
        assert rig.api.evicted == ["web"]
        rig.api.end("large")
        rig.turns(1)
        replacement = world.waiting("web-2", 30, app="web", owner="ReplicaSet")
        rig.api.put(CLAIMS.path("team", "web-2-gpu"), world.claims["web-2"])
        rig.api.put(PODS.path("team", "web-2"), replacement)
        assert "is being moved" in rig.refusal("web-2", "c/gpu-0")
        assert rig.refusal("fixed", "c/gpu-0") is None
        rig.turns(1)
        assert [each.pool for each in read_grants(rig.api.allocation("web-2"))] == ["b/gpu-0"]


def test_a_pod_of_another_namespace_that_names_the_moved_pods_owner_does_not_get_its_room():
    world = World(a=1, b=1)
    world.running("web", "a", (0, 30), owner="ReplicaSet")
    world.running("fixed", "b", (0, 40))
    world.waiting("large", 60)
    with Rig(world, defragment=True) as rig:
        rig.turns()
        assert rig.api.evicted == ["web"]
        stranger = world.waiting("stranger", 30, app="web", owner="ReplicaSet", namespace="other")
        rig.api.put(CLAIMS.path("other", "stranger-gpu"), world.claims["stranger"])
        rig.api.put(PODS.path("other", "stranger"), stranger)
        rig.turns(2)
        assert "allocation" not in rig.api.get(CLAIMS.path("other", "stranger-gpu")).get("status", {})


def test_a_plan_that_is_refused_half_way_is_tried_again_rather_than_wasted():
    with Rig(crowded()) as rig:
        create = rig.api.create

        def refusing_after_the_first(path, body, **query):
            rig.api.refused = {"one", "two"} if rig.api.evicted else set()
            return create(path, body, **query)

        rig.api.create = refusing_after_the_first
        for _ in range(6):
            with contextlib.suppress(GpufracError):
                rig.turns(1)
        assert (len(rig.api.evicted), len(rig.api.holds())) == (1, 1)
        rig.api.create, rig.api.refused = create, set()
        rig.turns(2)
        assert sorted(rig.api.evicted) == ["one", "two"]


def add(rig, world, name):
    rig.api.put(CLAIMS.path("team", f"{name}-gpu"), world.claims[name])
    rig.api.put(PODS.path("team", name), world.pods[name])


@pytest.mark.parametrize(
    "unplanned",
    [
        {"marks": {"kueue.x-k8s.io/workload": "w"}},
        {"schedulerName": "kai-scheduler"},
        {"says": "0/2 nodes are available: 1 cannot allocate all claims, 1 node(s) had too many volumes. x"},
    ],
)
@pytest.mark.parametrize(("priority", "size", "passes"), [(5, 10, True), (4, 10, False), (9, 55, False)])
def test_a_waiting_pods_hold_is_lifted_for_its_equal_that_only_a_scheduler_can_place(
    unplanned, priority, size, passes
):
    world = World(a=1)
    world.running("low", "a", (0, 30))
    world.waiting("patient", 60, priority=5, preemptionPolicy="Never")
    with Rig(world) as rig:
        rig.turns(2)
        world.waiting("other", size, priority=priority, **unplanned)
        add(rig, world, "other")
        rig.turns()
        assert (rig.refusal("other", "a/gpu-0", by_scheduler=True) is None) == passes
        rig.api.end("other")
        rig.turns()
        assert rig.api.holds()


def test_without_a_view_of_the_cluster_holds_are_still_taken_over_and_end_on_time(monkeypatch):
    with Rig(crowded()) as rig:
        rig.turns(1)
        rig.__exit__()
        rig.deaths += 1
        rig._elect()
        monkeypatch.setattr(rig.engine.view, "is_current", lambda: False)
        rig.turns(1)
        assert rig.api.holds()[0]["metadata"]["ownerReferences"][0]["uid"] == "controller-1"
        rig.turns(1, seconds=200)
        assert (rig.api.holds(), rig.api.evicted) == ([], [])


def test_a_pod_whose_volume_cannot_be_read_keeps_no_other_waiting(monkeypatch):
    world = crowded(size=40)
    world.waiting("first", 40, priority=20, volumes=[{"name": "d", "persistentVolumeClaim": {}}])
    with Rig(world) as rig:
        find = rig.api.find

        def without_volumes(path, **query):
            if "persistentvolume" in path:
                raise ApiError(403, "forbidden")
            return find(path, **query)

        monkeypatch.setattr(rig.api, "find", without_volumes)
        with pytest.raises(GpufracError, match="team/first"):
            rig.turns(1)
        assert [each.waiter.name for each in rig.engine.store.in_force(rig.now)] == ["high"]


def test_a_new_plan_for_a_pod_leaves_alone_what_its_last_one_owes_to_a_moved_pod():
    world = World(a=1, b=1)
    world.running("web", "a", (0, 30), owner="StatefulSet")
    world.running("fixed", "b", (0, 40))
    world.waiting("large", 60, priority=5)
    with Rig(world, defragment=True) as rig:
        rig.turns()
        rig.api.put(CLAIMS.path("team", "large-gpu"), None)
        rig.turns(1)
        add(rig, world, "large")
        rig.turns()
        booked = [each for hold in rig.engine.store.in_force(rig.now) for each in hold.bookings]
        assert [(each.name, each.node) for each in booked] == [("web", "b")]
