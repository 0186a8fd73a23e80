import json
import queue
import random
import socket
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
from kubernetes.client.configuration import Configuration
from kubernetes.config.incluster_config import InClusterConfigLoader

from dra_driver import watching
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, PODS, ApiError, Kube, _parse
from dra_driver.watching import Watcher
from tests.controller.fake_api import FakeApi, catch_up, feed_of
from tests.shared.api_server import ApiServer


def scripted(*answers):
    """After the last answer, requests hang as a quiet watch does."""
    remaining = iter(answers)
    return ApiServer(lambda request: next(remaining, None) or threading.Event().wait())


def item(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


def listing(version, *items, more=""):
    return 200, {"metadata": {"resourceVersion": str(version), "continue": more}, "items": list(items)}


def test_a_429_is_tried_again():
    busy = (429, {"message": "slow down"}, ("Retry-After", "0"))
    with scripted(busy, busy, (200, {"kind": "Pod"})) as server:
        assert server.kube().get("/api") == {"kind": "Pod"}


@pytest.mark.parametrize(
    ("status", "asked", "slept"),
    [(429, 32, []), (429, 4, [4, 4]), (429, 1, [1, 1, 1]), (503, 6, [6]), (500, 1, [])],
)
def test_retry_after_is_followed_only_within_the_calls_timeout(monkeypatch, status, asked, slept):
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr("dra_driver.kube.time", clock)
    with (
        ApiServer(lambda request: (status, {"message": "busy"}, ("Retry-After", str(asked)))) as server,
        pytest.raises(ApiError, match="busy") as refusal,
    ):
        server.kube().get("/api", timeout=10)
    assert (refusal.value.status, pauses, len(server.requests)) == (status, slept, len(slept) + 1)


def test_a_refusal_carries_the_servers_words_and_only_a_404_means_absent():
    with scripted((404, {"message": "gone"}), (403, {"message": "not for you"})) as server:
        assert server.kube().find("/api") is None
        with pytest.raises(ApiError, match="not for you") as refusal:
            server.kube().find("/api")
    assert refusal.value.status == 403


@pytest.mark.parametrize("depth", [201, 1000, 5000])
def test_a_value_nested_too_deep_is_dropped_and_the_rest_is_read(depth):
    text = b'["[{\\"", ' + b'{"a": [' * depth + b'"]"' + b"]}" * depth + b', "after"]'
    before, deep, after = _parse(text)
    assert (before, after) == ('[{"', "after")
    assert json.dumps(deep) == '{"a": [' * 49 + '{"a": null}' + "]}" * 49


@pytest.mark.parametrize("text", [b"<html>", b"[" * 5000, b'"' + b"\\" * 99_999], ids=len)
def test_an_answer_that_is_not_json_is_an_api_error(text):
    with pytest.raises(ApiError, match="not JSON"):
        _parse(text)


def test_a_server_that_is_away_is_named():
    with scripted() as server:
        kube = server.kube()
    with pytest.raises(ApiError, match=f"cannot reach the API server at {server.url}") as failure:
        kube.get("/api")
    assert failure.value.status == 0


def test_names_stay_inside_their_path_segment():
    assert (
        CLAIMS.path("a/b", "../c?d") == "/apis/resource.k8s.io/v1/namespaces/a%2Fb/resourceclaims/..%2Fc%3Fd"
    )


def test_a_missing_kubeconfig_says_what_to_do(tmp_path):
    with pytest.raises(GpufracError, match="pass --kubeconfig or set KUBECONFIG"):
        Kube.connect(str(tmp_path / "absent"))


def test_a_rotated_service_account_token_is_picked_up(tmp_path):
    token, configuration = tmp_path / "token", Configuration()
    token.write_text("first")
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "1"}
    loader = InClusterConfigLoader(str(token), str(token), environ=environment)
    loader._token_refresh_period = timedelta(0)
    loader.load_and_set(configuration)
    with ApiServer(lambda request: (200, {})) as server:
        configuration.host = loader.host = server.url
        kube = Kube(configuration)
        for rotated in ("second", "third"):
            kube.get("/api")
            token.write_text(rotated)
        kube.get("/api")
    assert [request.headers["authorization"].split()[1] for request in server.requests] == [
        "first",
        "second",
        "third",
    ]


@pytest.mark.parametrize(
    "interruption",
    [
        (200, [{"type": "ERROR", "object": {"code": 410, "message": "too old"}}]),
        (410, {"message": "too old"}),
        (504, {"message": "Too large resource version"}),
    ],
    ids=["410 in the stream", "410", "504"],
)
def test_a_watcher_catches_up_with_what_it_missed(monkeypatch, interruption):
    monkeypatch.setattr(watching, "_SPREAD_SECONDS", 0)
    changes = queue.SimpleQueue()
    with scripted(
        listing(2, item("a", 1), more="next"),
        listing(2, item("b", 2)),
        (200, [{"type": "MODIFIED", "object": item("a", 3)}, {"type": "BOOKMARK", "object": item("", 4)}]),
        interruption,
        listing(6, item("a", 3), item("c", 6)),
    ) as server:
        watcher = Watcher(
            server.kube(),
            PODS.path(),
            lambda pod: pod["metadata"]["resourceVersion"],
            lambda *change: changes.put(change),
        )
        watcher.start()
        seen = [changes.get(timeout=30) for _ in range(5)]
        watcher.stop()
    assert seen == [("a", None, "1"), ("b", None, "2"), ("a", "1", "3"), ("c", None, "6"), ("b", "2", None)]
    assert watcher.snapshot() == {"a": "3", "c": "6"}
    assert [request.query.get("resourceVersion") for request in server.requests[2:4]] == ["2", "4"]


def run_watcher(*answers, on_list=lambda: None):
    """Until the answers run out. Gives the version that each request asked for, and the pauses."""
    pauses, remaining = [], list(answers)

    def answer(request):
        if remaining:
            return remaining.pop(0)
        feed.stop()
        return 200, []

    with ApiServer(answer) as server:
        feed = feed_of(Watcher(server.kube(), PODS.path(), dict, on_list=on_list), spread_seconds=10)
        feed._stopped.wait = lambda pause: feed._stopped.is_set() or pauses.append(pause)
        feed.run()
    return [request.query.get("resourceVersion") for request in server.requests], pauses


CUT_OFF = (200, [b'{"type": "ADDED", "obj'])
FAILING = (500, b"<html>")


@pytest.mark.parametrize(
    "interruption",
    [CUT_OFF, FAILING, (429, {"message": "slow down"}, ("Retry-After", "9999"))],
    ids=["cut off", "500", "429"],
)
def test_a_broken_watch_is_resumed_without_a_list_and_that_is_announced(interruption):
    announced = []
    changed = (200, [{"type": "ADDED", "object": item("a", 3)}])
    versions, _ = run_watcher(listing(2), changed, interruption, on_list=lambda: announced.append(True))
    assert versions == [None, "2", "3", "3"]
    assert len(announced) == 2


def test_a_list_that_fails_after_a_410_is_not_taken_for_done():
    versions, pauses = run_watcher(listing(2), FAILING, (410, {"message": "too old"}), FAILING, listing(9))
    assert versions == [None, "2", "2", None, None, "9"]
    assert len(pauses) == 4


def test_the_lists_after_a_restart_of_the_server_are_spread(monkeypatch):
    monkeypatch.setattr(watching, "random", random.Random(1))
    restart = (CUT_OFF, (200, [{"type": "ERROR", "object": {"code": 410}}]), listing(9))
    _, pauses = run_watcher(listing(2), *restart * 40)
    assert {int(pause) for pause in pauses[1::3]} == set(range(10))


def test_a_watch_that_ends_at_once_is_not_opened_again_at_once():
    _, pauses = run_watcher(listing(2), *[(200, [])] * 3)
    assert len(pauses) == 3


@pytest.mark.parametrize(("failure", "longest"), [(FAILING, 30), (CUT_OFF, 2)], ids=["refused", "no answer"])
def test_a_watcher_backs_off_with_jitter_until_it_makes_progress(failure, longest):
    progress = (200, [{"type": "BOOKMARK", "object": item("", 4)}, *CUT_OFF[1]])
    _, pauses = run_watcher(listing(2), *[failure] * 12, progress)
    limits = [min(0.1 * 2**attempt, longest) for attempt in range(12)] + [0.1]
    assert all(limit / 2 <= pause <= limit for pause, limit in zip(pauses, limits, strict=True))
    assert len(set(pauses)) == len(pauses)


def test_an_unreadable_object_keeps_its_last_value_and_holds_up_no_other(caplog):
    api = FakeApi()
    watcher = Watcher(api, PODS.path(), lambda pod: int(pod["size"]))

    def put(**sizes):
        for name, size in sizes.items():
            api.put(PODS.path(name=name), size and {"size": size})
        catch_up(watcher)
        return watcher.snapshot(), set(watcher.unreadable())

    assert put(a="1", b="two", c="3") == ({"a": 1, "c": 3}, {"b"})
    assert put(a="one", c="4") == ({"a": 1, "c": 4}, {"a", "b"})
    assert put(a="5", b=None) == ({"a": 5, "c": 4}, set())
    assert len(caplog.messages) == 2


def test_age_is_zero_while_a_watch_works_and_grows_through_attempts_that_fail(monkeypatch):
    clock, ages = SimpleNamespace(now=0), []
    monkeypatch.setattr(watching, "time", SimpleNamespace(monotonic=lambda: clock.now))
    api, lasting = FakeApi(), [200, 0, 0, 200]

    def watch(path, version, on_open):
        on_open(lambda: None)
        clock.now += lasting.pop(0)
        ages.append(feed.age())
        if not lasting:
            feed.stop()
        raise ApiError(0, "broke")

    api.watch = watch
    feed = feed_of(Watcher(api, PODS.path(), dict))
    feed._stopped.wait = lambda pause: setattr(clock, "now", clock.now + 7)
    feed.run()
    assert ages == [0, 7, 14, 0]


def test_a_reader_that_joins_a_quiet_watch_gets_its_list_and_the_same_events():
    watching_now, done = queue.SimpleQueue(), threading.Event()

    def answer(request):
        if "watch" not in request.query:
            return listing(1, item("a", 1))
        request.send_response(200)
        request.end_headers()
        watching_now.put(request)
        done.wait(30)
        return 200, []

    with ApiServer(answer) as server:
        server.handle_error = lambda *_: None  # It answers watches that have been hung up.
        kube, changes = server.kube(), queue.SimpleQueue()
        first, second = (Watcher(kube, PODS.path(), bool, lambda key, *_: changes.put(key)) for _ in range(2))
        first.start()
        old = watching_now.get(timeout=20)
        second.start()
        new = watching_now.get(timeout=20)
        new.wfile.write(json.dumps({"type": "ADDED", "object": item("b", 2)}).encode() + b"\n")
        new.connection.shutdown(socket.SHUT_WR)
        assert [changes.get(timeout=20) for _ in range(4)] == ["a", "a", "b", "b"]
        assert old.connection.recv(1) == b""
        first.stop()
        second.stop()
        done.set()


def test_readers_with_one_reduce_share_its_results():
    api = FakeApi()
    api.put(PODS.path("team", "a"), {"metadata": {}})
    first, other, second = readers = [Watcher(api, PODS.path(), reduce) for reduce in (list, tuple, list)]
    feed = feed_of(first)
    feed.readers = readers
    feed.take_list()
    assert first.get("team/a") is second.get("team/a")
    assert (first.get("team/a"), other.get("team/a")) == (["metadata"], ("metadata",))
