"""The leader's steps against an API server in memory, with the real guard and the test as the node."""

import contextlib
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.guard.ledgers import Ledgers
from controller.guard.webhook import review_allocation
from controller.resize.resizer import Resizer
from controller.serving.review import Review
from controller.usage.sources import read_bookings
from dra_driver.approvals import lease_name, read_ledger
from dra_driver.devices import read_slice
from dra_driver.errors import GpufracError
from dra_driver.fraction_config import ConfigError, parse_config
from dra_driver.kube import CLAIMS, LEASES, PODS, ApiError
from dra_driver.resize_annotations import ANNOTATION, STATUS_ANNOTATION, read_outcomes
from dra_driver.sizes import GIB
from dra_driver.top_ups import read_top_up
from tests.cli.insight_samples import gpu_slice, held, snapshot
from tests.controller.fake_api import catch_up
from tests.room.test_engine import Api, DeathError, merged
from tests.room.worlds import World


class Cluster(Api):
    """One GPU of 80000Mi. Its watches never lag."""

    def __init__(self, **attributes):
        super().__init__(World())
        self.slice = gpu_slice("a", 0, **{"resizable": True, **attributes})
        self.ledgers = Ledgers(
            self, "gpufrac", lambda node: True, capacity=lambda pool: self.gpu(pool).memory
        )
        self.elect()

    def gpu(self, pool):
        return read_slice(self.slice)

    def elect(self):
        self.resizer = Resizer(self, self.gpu, itertools.count().__next__)

    def run_pod(self, name, memory, mode="time-slicing", **report):
        claim = held(
            "a",
            0,
            memory,
            mode,
            pod=name,
            **{"memoryLimit": memory or "1Gi", "memoryEnforcement": "cgroup"} | report,
        )
        status = claim["status"]
        status["reservedFor"][0]["uid"] = name
        for each in (*status["devices"], *status["allocation"]["devices"]["results"]) if memory else ():
            each["shareID"] = f"{name}-share"
        self.put(CLAIMS.path("team", f"{name}-claim"), claim)
        spec = {
            "nodeName": "a",
            "containers": [{"name": "main", "resources": {"claims": [{"name": "gpu"}]}}, {"name": "logs"}],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": f"{name}-claim"}],
        }
        metadata = {"uid": name, "creationTimestamp": "2026-01-01T00:00:00Z"}
        self.put(
            PODS.path("team", name), {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}
        )

    def create(self, path, body, **query):
        return super().create(path, body | {"status": {}} if path.endswith("claims") else body)

    def patch(self, path, body):
        if body.get("status", {}).get("allocation"):
            old = self.objects[path.removesuffix("/status")]
            review = Review(uid="", object=merged(old, body), old_object=old)
            if refusal := review_allocation(self.ledgers, review).refusal:
                raise ApiError(403, f'admission webhook "guard" denied the request: {refusal}')
        return super().patch(path, body)

    def delete(self, path, options=None):
        if path in self.objects:
            super().delete(path)

    def _survive(self, result):
        catch_up(self.resizer.store.watcher)
        return super()._survive(result)

    def turn(self):
        catch_up(self.resizer.store.watcher, self.resizer.pods, self.resizer.answers, self.ledgers.claims)
        self.ledgers._due = dict.fromkeys(self.ledgers._due, 0)
        self.ledgers.tidy()
        self.resizer.turn()

    def ask(self, name, container="main", **sizes):
        annotations = {ANNOTATION: json.dumps({container: sizes}), STATUS_ANNOTATION: None}
        self.change(PODS.path("team", name), {"metadata": {"annotations": annotations}})

    def answer(self, name, refuse=False):
        """As the plugin does, of the newest top-up in the ledger."""
        ledger = read_ledger(self.find(LEASES.path("gpufrac", lease_name("a"))))
        listed = [
            (e.top_up.generation, uid)
            for uid, e in ledger.claims.items()
            if e.top_up and e.top_up.pod_uid == name
        ]
        claim = self.find(path := CLAIMS.path("team", f"{name}-claim"))
        said = claim["status"]["devices"][0]["data"].setdefault("resize", {})
        if listed and (newest := max(listed)[1]) != said.get("inForce"):
            said |= (
                {"refused": newest, "cause": "BelowUse", "message": "it uses more"}
                if refuse
                else {"inForce": newest}
            )
            self.put(path, claim)

    def resize(self, name, refuse=False, **asked):
        self.ask(name, **asked)
        for _ in range(3):
            self.turn()
            self.answer(name, refuse)
        return self.outcome(name)

    def outcome(self, name):
        [outcome] = read_outcomes(self.find(PODS.path("team", name))).values()
        return outcome

    def top_ups(self):
        return [each for each in self.items(CLAIMS.path()) if "top-up" in each["metadata"]["name"]]

    def booked(self):
        [gpu] = snapshot([self.slice], self.items(CLAIMS.path())).gpus
        return {share.holder: share.memory // GIB for share in gpu.shares}


@pytest.fixture
def cluster():
    made = Cluster()
    made.run_pod("one", "8Gi")
    return made


@pytest.mark.parametrize(
    ("steps", "has"),
    [
        ([{"request": "12Gi"}], "request of 12Gi and a limit of 12Gi"),
        ([{"request": "12Gi"}, {"request": "8Gi"}], "request of 8Gi and a limit of 8Gi"),
        ([{"limit": "20Gi"}, {"request": "12Gi"}], "request of 12Gi and a limit of 20Gi"),
        ([{"limit": "20Gi"}, {"request": "30Gi"}], "request of 30Gi and a limit of 30Gi"),
        ([{"request": "8Gi"}], "request of 8Gi and a limit of 8Gi"),
    ],
)
def test_a_limit_follows_the_request_unless_it_is_above_it(cluster, steps, has):
    *_, last = (cluster.resize("one", **each) for each in steps)
    assert (last.state, last.message) == ("Done", f"It has a {has}.")
    assert len(cluster.top_ups()) <= 1


@pytest.mark.parametrize("attributes", [None, {"resizable": True, "burst": "none"}])
def test_a_size_that_is_in_force_is_done_whatever_has_become_of_its_gpu(cluster, attributes):
    cluster.ask("one", request="12Gi", limit="20Gi")
    cluster.turn()
    cluster.turn()
    cluster.answer("one")
    cluster.resizer._gpu_in = lambda pool: attributes and read_slice(gpu_slice("a", 0, **attributes))
    cluster.turn()
    outcome = cluster.outcome("one")
    assert (outcome.state, outcome.message) == ("Done", "It has a request of 12Gi and a limit of 20Gi.")


@pytest.mark.parametrize(
    ("gpu", "share", "asked", "reason", "said"),
    [
        ({}, {}, {"request": "4Gi"}, "BelowFirstSize", "below the 8Gi that it started with"),
        ({}, {}, {"limit": "4Gi"}, "Invalid", "below its request of 8Gi"),
        ({}, {}, {"request": "90Gi"}, "NoRoom", "has only 80000Mi in all"),
        (
            {},
            {},
            {"container": "other", "limit": "9Gi"},
            "Invalid",
            "no container 'other', only main and logs",
        ),
        ({}, {}, {"container": "logs", "limit": "9Gi"}, "NotResizable", "has no share"),
        ({}, {}, {"request": "lots"}, "Invalid", "write it like 24Gi"),
        ({"burst": "sm-sharing"}, {}, {"limit": "9Gi"}, "Forbidden", "only an sm-sharing share"),
        ({"fault": "xid-79"}, {}, {"request": "9Gi"}, "NoRoom", "is unhealthy"),
        ({"slots": 4}, {"memory": None}, {"request": "9Gi"}, "NotResizable", "it has a slot"),
        ({}, {"mode": "whole"}, {"request": "9Gi"}, "NotResizable", "it has a whole device"),
        ({}, {"memoryEnforcement": "mps"}, {"request": "9Gi"}, "NotResizable", "takes r615 or later"),
    ],
)
def test_a_refusal_names_its_cause_and_books_nothing(gpu, share, asked, reason, said):
    cluster = Cluster(**gpu)
    cluster.run_pod("one", **{"memory": "8Gi"} | share)
    outcome = cluster.resize("one", **asked)
    assert (outcome.state, outcome.reason, cluster.top_ups()) == ("Refused", reason, [])
    assert said in outcome.message
    assert [event[1] for event in cluster.events] == ["ResizeRefused"]


def test_a_plugin_that_could_never_answer_is_not_asked(cluster):
    del cluster.slice["spec"]["devices"][0]["attributes"]["resizable"]
    assert "too old to resize" in cluster.resize("one", request="9Gi").message


def test_a_class_caps_a_resize(cluster):
    claim = cluster.find(path := CLAIMS.path("team", "one-claim"))
    claim["status"]["allocation"]["devices"]["config"][0]["opaque"]["parameters"]["memoryLimit"] = "10Gi"
    cluster.put(path, claim)
    assert "allows a share 10Gi at most" in cluster.resize("one", request="11Gi").message


def test_memory_is_released_only_once_the_node_has_lowered_the_limit(cluster):
    cluster.resize("one", request="20Gi")
    assert cluster.resize("one", refuse=True, request="10Gi").reason == "BelowUse"
    cluster.ask("one", request="12Gi")
    cluster.turn(), cluster.turn()
    assert (cluster.outcome("one").state, cluster.booked()) == ("InProgress", {"one": 20})
    cluster.answer("one"), cluster.turn()
    assert (cluster.outcome("one").state, cluster.booked()) == ("Done", {"one": 12})


def test_a_resize_is_not_refused_for_room_that_another_only_seems_to_take(cluster):
    cluster.run_pod("two", "8Gi")
    cluster.resize("one", request="30Gi")
    cluster.ask("one", request="40Gi")
    cluster.turn()
    cluster.ask("two", request="38Gi")
    with pytest.raises(GpufracError, match="cannot resize team/two yet"):
        cluster.turn()
    cluster.answer("one")
    with contextlib.suppress(GpufracError):  # If it comes to two before one.
        cluster.turn()
    cluster.turn(), cluster.turn(), cluster.answer("two"), cluster.turn()
    assert (cluster.outcome("two").state, cluster.booked()) == ("Done", {"one": 40, "two": 38})


def test_a_resize_waits_only_so_long_for_another_whose_node_is_silent(cluster):
    cluster.run_pod("two", "8Gi")
    cluster.resize("one", request="30Gi")
    cluster.ask("one", request="40Gi")
    cluster.turn()
    cluster.ask("two", request="75Gi")
    for _ in range(20):
        with contextlib.suppress(GpufracError):
            cluster.turn()
    assert cluster.outcome("two").reason == "NoRoom"
    assert sum("two-top-up" in path for path in cluster.writes) == 5


def test_a_size_whose_top_up_was_taken_away_is_booked_again(cluster):
    cluster.resize("one", request="12Gi")
    cluster.put(CLAIMS.path("team", cluster.top_ups()[0]["metadata"]["name"]), None)
    cluster.turn()
    assert (cluster.outcome("one").state, cluster.booked()) == ("InProgress", {"one": 12})


def test_a_shrink_needs_room_if_the_top_up_that_it_replaces_has_gone(cluster):
    cluster.resize("one", request="40Gi")
    [old] = cluster.top_ups()
    cluster.put(CLAIMS.path("team", old["metadata"]["name"]), None)
    cluster.run_pod("two", "70Gi")
    cluster.turn()
    smaller = read_top_up(old).model_copy(update={"grows": False, "replaces": old["metadata"]["uid"]})
    with pytest.raises(ApiError, match="cannot take"):
        cluster.resizer.store.book(cluster.find(PODS.path("team", "one")), smaller)


def test_a_pod_that_a_queue_has_charged_may_burst_higher_but_not_book_more(cluster):
    cluster.change(PODS.path("team", "one"), {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "a"}}})
    assert "Kueue has charged its first size" in cluster.resize("one", request="9Gi").message
    assert cluster.resize("one", limit="9Gi").state == "Done"


def test_a_successor_finishes_what_a_leader_that_died_at_any_write_began():
    for writes in itertools.count(1):
        cluster = Cluster()
        cluster.run_pod("one", "8Gi")
        cluster.resize("one", request="12Gi")
        cluster.writes_left, died = writes, False
        cluster.ask("one", request="16Gi")
        for _ in range(6):
            try:
                cluster.turn()
            except DeathError:
                died = True
                cluster.elect()
            cluster.answer("one")
        assert (cluster.outcome("one").state, cluster.booked(), len(cluster.top_ups())) == (
            "Done",
            {"one": 16},
            1,
        )
        if not died:
            assert writes > 6
            break


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(8, 70), st.booleans()), max_size=6))
def test_just_the_resizes_that_fit_are_done(steps):
    cluster, sizes = Cluster(), dict.fromkeys("abc", 8)
    for name in sizes:
        cluster.run_pod(name, "8Gi")
    for name, size, refuse in steps:
        fits = sum((sizes | {name: size}).values()) <= 78
        is_done = size == sizes[name] or (fits and not refuse)
        assert cluster.resize(name, refuse, request=f"{size}Gi").state == ("Done" if is_done else "Refused")
        sizes[name] = size if is_done else sizes[name]
        assert cluster.booked() == sizes


@pytest.mark.parametrize("change", [{"status": {"phase": "Failed"}}, {"metadata": {"uid": "its-successor"}}])
def test_a_top_up_goes_when_its_pod_has_ended(cluster, change):
    cluster.resize("one", request="12Gi")
    cluster.change(PODS.path("team", "one"), change)
    cluster.turn()
    assert cluster.top_ups() == []


def test_usage_charges_a_top_up_to_its_pod_and_measures_it_with_its_share(cluster):
    cluster.resize("one", request="12Gi")
    [own], [extra] = map(read_bookings, [cluster.find(CLAIMS.path("team", "one-claim")), *cluster.top_ups()])
    assert (extra.memory, extra.pod, extra.claim, extra.share) == (4 * GIB, "one", own.claim, own.share)
    assert extra.id != own.id


def test_no_tenant_can_write_a_top_up_and_no_earlier_release_would_prepare_one(cluster):
    cluster.resize("one", request="12Gi")
    [claim] = cluster.top_ups()
    [entry] = claim["status"]["allocation"]["devices"]["config"]
    with pytest.raises(ConfigError):
        parse_config(entry["opaque"]["parameters"])
    entry["source"] = "FromClaim"
    assert read_top_up(claim) is None
