"""The webhook configuration is kept as the controller wants it, without a fight."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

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


def replica(api, *names, conditions=None):
    webhooks = [
        Webhook(name, Kind.VALIDATING, [Rule("", ["pods"])], lambda: conditions or {}, lambda _: Verdict())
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


@given(st.text())
def test_text_stays_text_in_cel(text):
    assert json.loads(cel_literal([text])) == [text]
    assert "\n" not in cel_literal(text)
