"""The webhook configuration is kept as the controller wants it, without a fight."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.serving.path_tokens import PathTokens, paths_in
from controller.serving.registration import PATIENCE_SECONDS, Registration, Service
from controller.serving.review import Kind, Rule, Verdict, Webhook
from dra_driver.cel import cel_literal
from tests.controller.fake_api import WEBHOOK_PATHS, FakeApi, catch_up

PATH = WEBHOOK_PATHS[0]


@pytest.fixture
def api():
    api = FakeApi()
    api.put(PATH, {"metadata": {}})
    return api


def replica(api, *names, conditions=None, side_effects=False):
    webhooks = [
        Webhook(
            name,
            Kind.VALIDATING,
            [Rule("", ["pods"])],
            lambda: conditions or {},
            lambda _: Verdict(),
            side_effects,
        )
        for name in names
    ]
    return Registration(api, Kind.VALIDATING, Service("gpufrac", "controller"), webhooks)


def step(*replicas, now=0, ca=b"CA"):
    for each in replicas:
        catch_up(each.watcher)
        each.reconcile(ca, now)
    return [each.problem for each in replicas]


def test_like_replicas_write_once_and_follow_their_conditions(api):
    conditions = {"ours": "true"}
    replicas = [replica(api, "a", conditions=conditions) for _ in range(2)]
    assert all(each.problem for each in replicas)
    assert step(*replicas, *replicas) == [None] * 4
    assert len(api.writes) == 1
    conditions["ours"] = "false"
    step(*replicas)
    assert api.find(PATH)["webhooks"][0]["matchConditions"] == [{"name": "ours", "expression": "false"}]
    assert len(api.writes) == 2


def test_a_deleted_configuration_stays_deleted_and_an_empty_one_is_filled(api):
    only = replica(api, "a")
    step(only)
    api.put(PATH, None)
    assert "is missing" in step(only)[0]
    assert api.find(PATH) is None
    api.put(PATH, {"metadata": {}})
    assert step(only) == [None]
    assert len(api.find(PATH)["webhooks"]) == 1


def test_replicas_that_disagree_take_slow_turns_and_are_ready_only_for_what_they_serve(api):
    old, new = replica(api, "a"), replica(api, "a", "b")
    step(old, new)
    assert [bool(problem) for problem in step(old, new, now=1)] == [True, False]
    for second in range(600):
        assert step(old, new, now=second)[1] is None
    assert len(api.writes) <= 2 + 600 / PATIENCE_SECONDS * 2
    assert step(old, now=600 + PATIENCE_SECONDS) == [None]
    assert len(api.find(PATH)["webhooks"]) == 1


def test_a_platform_that_edits_every_write_is_not_fought(api):
    replace = api.replace

    def with_selector(path, body):
        edited = [each | {"namespaceSelector": {"matchLabels": {"a": "b"}}} for each in body["webhooks"]]
        return replace(path, body | {"webhooks": edited})

    api.replace = with_selector
    only = replica(api, "a")
    assert [step(only, now=now) for now in (0, 100, 200)] == [[None]] * 3
    assert len(api.writes) == 1


def test_an_injected_bundle_is_waited_for_and_kept(api):
    only = replica(api, "a")
    assert "caBundle" in step(only, ca=None)[0]
    configuration = api.find(PATH)
    configuration["webhooks"][0]["clientConfig"]["caBundle"] = "theirs"
    api.put(PATH, configuration)
    assert step(only, replica(api, "a", "b"), ca=None) == [None, None]
    assert [each["clientConfig"]["caBundle"] for each in api.find(PATH)["webhooks"]] == ["theirs"] * 2


def path(api):
    return paths_in(api.find(PATH))[0]


def test_the_token_changes_at_each_start_and_every_ten_minutes_and_replicas_follow_it(api):
    first, second = (replica(api, "a", side_effects=True) for _ in range(2))
    seen = {}
    for now in range(0, 1500, 5):
        assert step(first, *[second] * (now >= 100), now=now) in ([None], [None, None])
        seen.setdefault(path(api), now)
    assert (list(seen.values()), len(api.writes)) == ([0, 100, 700, 1300], 4)
    step(first, second, now=1500)
    assert all(each.tokens.is_named(path(api)) and not each.tokens.is_named("/a") for each in (first, second))


def test_a_token_comes_only_once_no_replica_is_left_that_would_not_serve_it(api):
    old, new = replica(api, "a"), replica(api, "a", "b", side_effects=True)
    for now in range(300):
        step(old, new, now=now)
        assert path(api) == "/a"
    assert new.tokens.is_named("/a")
    for now in range(300, 450):
        step(new, now=now)
    assert path(api) != "/a"

    # A rollback: the old replica is left to get ready, and the new one still answers.
    old = replica(api, "a")
    assert step(old, new, old, now=450) == [None] * 3
    assert new.tokens.is_named(path(api))


def test_a_path_that_the_configuration_no_longer_names_is_believed_only_for_a_moment():
    clock = SimpleNamespace(now=0)
    tokens = PathTokens(75, lambda: clock.now)
    for named in ("/a/old", "/a/new"):
        tokens.configuration_changed("", None, {"webhooks": [{"clientConfig": {"service": {"path": named}}}]})
    assert tokens.is_named("/a/old")
    clock.now = 31
    assert (tokens.is_named("/a/old"), tokens.is_named("/a/new")) == (False, True)


@given(st.text())
def test_text_stays_text_in_cel(text):
    assert json.loads(cel_literal([text])) == [text]
    assert "\n" not in cel_literal(text)
