"""The controller as a server: real TLS and HTTP on the loopback address, with the API server in memory."""

import asyncio
import base64
import json
import signal
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import urllib3
from click.testing import CliRunner

from controller import app
from controller.app import PARTS
from controller.budget.accounts import Accounts
from controller.cluster.staleness import Staleness
from controller.component import Part, Settings
from controller.serving.certificates import issue
from controller.serving.review import LARGEST_REVIEW, MOST_VALUES, Kind, Rule, Verdict, Webhook
from controller.serving.tls import SECRETS, Credentials, ServerTls
from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.errors import GpufracError
from dra_driver.kube import NAMESPACES, ApiError
from dra_driver.watching import Watcher
from gpufrac.commands.controller import command
from tests.controller.fake_api import WEBHOOK_PATHS, FakeApi

HOST = "gpufrac-controller.gpufrac.svc"
PATCH = [{"op": "add", "path": "/a", "value": 1}]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition):
    deadline = time.monotonic() + 30
    while True:
        try:
            if condition():
                return
        except urllib3.exceptions.HTTPError:
            pass
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Controller:
    """Serves one webhook, which does what the reviewed object's `do` says."""

    def __init__(self, monkeypatch):
        self.api = FakeApi()
        for path in (*WEBHOOK_PATHS, SECRETS.path("gpufrac", "gpufrac-controller-tls")):
            self.api.put(path, {"metadata": {}})
        self.port, self.status_port = free_port(), free_port()
        self.entered, self.proceed = threading.Event(), threading.Event()
        webhook = Webhook("echo", Kind.MUTATING, [Rule("", ["pods"])], dict, self.handle)
        monkeypatch.setattr(app, "PARTS", [lambda shared: Part([webhook])])

    def handle(self, review):
        match review.object.get("do"):
            case "refuse":
                raise GpufracError("write it like this")
            case "lose-the-api":
                raise ApiError(0, "away")
            case "crash":
                raise KeyError("bug")
            case "wait":
                self.entered.set()
                self.proceed.wait()
        return Verdict(warnings=["two\nlines"], patch=PATCH)

    def run(self, scenario, cert=None, key=None):
        flags = (
            f"--bind-address=127.0.0.1 --port={self.port} --status-port={self.status_port} --drain-seconds=0"
        )
        options = command.make_context("controller", flags.split()).params
        del options["kubeconfig"], options["log_level"]
        settings = Settings(**options | {"tls_cert_file": cert, "tls_key_file": key})

        async def both():
            serving = asyncio.create_task(app.serve(self.api, settings))
            try:
                await asyncio.to_thread(scenario)
            finally:
                self.proceed.set()
                serving.cancel()
                await asyncio.wait([serving])

        asyncio.run(both())

    def status(self, path):
        return urllib3.request("GET", f"http://127.0.0.1:{self.status_port}{path}", retries=False)

    def post(self, body, ca=None):
        if ca is None:
            ca = base64.b64decode(self.api.find(WEBHOOK_PATHS[1])["webhooks"][0]["clientConfig"]["caBundle"])
        trust = ssl.create_default_context(cadata=ca.decode())
        trust.verify_flags |= ssl.VERIFY_X509_STRICT
        with urllib3.HTTPSConnectionPool(
            "127.0.0.1", self.port, ssl_context=trust, server_hostname=HOST
        ) as pool:
            return pool.request("POST", "/echo", body=body, retries=False)

    def review(self, do="", ca=None):
        return self.post(json.dumps({"request": {"uid": "7", "object": {"do": do}}}), ca).json()["response"]

    def metric(self, name):
        lines = self.status("/metrics").data.decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f'{name}{{webhook="echo"}}'))


@pytest.fixture
def controller(monkeypatch):
    return Controller(monkeypatch)


def test_it_answers_fails_closed_bounds_its_input_and_finishes_its_requests_on_sigterm(controller):
    def scenario():
        eventually(lambda: controller.status("/readyz").status == 200)
        assert controller.status("/healthz").status == 200
        names = ("duration_seconds_count", "refusals_total", "errors_total")
        before = [controller.metric(f"gpufrac_admission_{name}") for name in names]

        answer = controller.review()
        assert (answer["uid"], answer["allowed"], answer["warnings"]) == ("7", True, ["two lines"])
        assert json.loads(base64.b64decode(answer["patch"])) == PATCH
        for do, text in (("refuse", "like this"), ("lose-the-api", "try again"), ("crash", "KeyError")):
            answer = controller.review(do)
            assert not answer["allowed"]
            assert text in answer["status"]["message"]
        for body, status, text in (
            (b"\xff", 400, "not JSON"),
            (b"[]", 400, "AdmissionReview"),
            (b"[" * 250 + b"]" * 250, 400, "nested"),
            (b"[" + b"[]," * MOST_VALUES + b"1]", 400, "too large"),
            (b" " * (LARGEST_REVIEW + 1), 413, "size"),
        ):
            response = controller.post(body)
            assert (response.status, text in response.data.decode()) == (status, True)
        after = [controller.metric(f"gpufrac_admission_{name}") for name in names]
        assert [new - old for old, new in zip(before, after, strict=True)] == [9, 1, 7]

        with ThreadPoolExecutor(1) as pool:
            slow = pool.submit(controller.review, "wait")
            controller.entered.wait()
            signal.raise_signal(signal.SIGTERM)
            eventually(lambda: controller.status("/readyz").data == b"stopping\n")
            controller.proceed.set()
            assert slow.result()["allowed"]

    controller.run(scenario)


def test_with_everything_on_it_keeps_one_watch_for_each_kind(controller, monkeypatch):
    monkeypatch.setattr(app, "PARTS", PARTS)
    api, budget = controller.api, {"metadata": {"annotations": {BUDGET_ANNOTATION: "80Gi"}}}
    api.objects[NAMESPACES.path(name="team")] = {"metadata": budget["metadata"] | {"name": "team"}}
    api.objects["/apis"] = {"groups": []}
    late, follow = [], Accounts.follow_if_needed
    monkeypatch.setattr(Accounts, "follow_if_needed", lambda self: (follow(self), late.append(self.claims)))
    kinds = (
        "deviceclasses events leases mutatingwebhookconfigurations namespaces nodes poddisruptionbudgets "
        "pods resourceclaims resourceclaimtemplates resourcequotas resourceslices secrets "
        "validatingwebhookconfigurations"
    )

    def scenario():
        eventually(lambda: controller.status("/readyz").status == 200)
        eventually(lambda: late and late[0].synced.is_set())
        eventually(lambda: sorted(path.split("/")[-1] for path in api.open_watches) == kinds.split())

    controller.run(scenario)


def test_a_replica_that_is_asked_while_its_watches_are_lost_is_unready_until_they_are_back(
    controller, monkeypatch
):
    monkeypatch.setattr("controller.cluster.staleness._GRACE_SECONDS", 0)

    def scenario():
        eventually(lambda: controller.status("/readyz").status == 200)
        with monkeypatch.context() as patch:
            patch.setattr(Watcher, "age", lambda self: 100)
            assert controller.review()["allowed"]
            eventually(lambda: b"has not worked for 100 s" in controller.status("/readyz").data)
        eventually(lambda: controller.status("/readyz").status == 200)

    controller.run(scenario)


@pytest.mark.parametrize(
    ("other_lost_at", "asked_at", "unready_at"),
    [(0, None, None), (30, None, None), (0, 5, None), (0, 200, 245), (600, None, 60)],
)
def test_a_lost_watch_counts_only_once_the_api_server_is_seen_to_work(other_lost_at, asked_at, unready_at):
    clock = SimpleNamespace(now=0)
    lost = SimpleNamespace(path="/lost", age=lambda: clock.now)
    other = SimpleNamespace(path="/other", age=lambda: max(0, clock.now - other_lost_at))
    staleness = Staleness([lost, other], lambda: clock.now)
    while clock.now < 600 and not staleness.problem:
        clock.now += 1
        if clock.now == asked_at:
            staleness.note_review()
        staleness.tick()
    assert (staleness.problem and clock.now) == unready_at


def test_certificate_files_are_reloaded(controller, tmp_path):
    cert, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    first, second = (issue(HOST, datetime.now(UTC)) for _ in range(2))
    cert.write_bytes(first.certificate)
    key.write_bytes(first.key)

    def scenario():
        eventually(lambda: b"caBundle" in controller.status("/readyz").data)
        cert.write_bytes(second.certificate)
        assert controller.review(ca=first.ca)["allowed"]
        key.write_bytes(second.key)
        eventually(lambda: controller.review(ca=second.ca)["allowed"])

    controller.run(scenario, cert, key)


def test_a_key_that_does_not_match_leaves_the_last_good_pair():
    first, second = (issue(HOST, datetime.now(UTC)) for _ in range(2))
    tls, good = ServerTls(), Credentials(first.certificate + first.key)
    tls.load(good)
    with pytest.raises(GpufracError, match="matching"):
        tls.load(Credentials(second.certificate + first.key))
    assert tls.loaded == good


def test_a_certificate_file_needs_its_key():
    result = CliRunner().invoke(command, ["--tls-cert-file", __file__])
    assert result.exit_code == 2
    assert "--tls-key-file" in result.output
