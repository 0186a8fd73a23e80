"""kubectl's habits, against a small API server on this machine's loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from dra_driver.cluster.disruption_budgets import DISRUPTION_BUDGETS
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, CLASSES, EVENTS, NAMESPACES, NODES, PODS, SLICES
from gpufrac.cli import main
from tests.cli.insight_samples import gpu_slice, held, node


def listing(*items):
    return {"metadata": {}, "items": items}


@pytest.fixture
def api(tmp_path, monkeypatch):
    """Answers by path; a number is a failure's status."""
    answers = {
        SLICES.path(): listing(gpu_slice("a", 0)),
        NODES.path(): listing(node("a")),
        NAMESPACES.path(): listing(),
        CLASSES.path(): listing(),
        CLAIMS.path(): listing(held("a", 0, "1Gi")),
        PODS.path(): listing(),
        DISRUPTION_BUDGETS.path(): listing(),
        PODS.path("team"): listing({"metadata": {"name": "web"}}, {"metadata": {"name": "db"}}),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(self.path.partition("?")[0], 404)
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"message": "no"} if isinstance(answer, int) else answer).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": {}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
            "current-context": "x",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield answers
        server.shutdown()


def run(*args, **env):
    return CliRunner().invoke(
        main, args, env={"NO_COLOR": None, "FORCE_COLOR": None, **env}, prog_name="gpufrac"
    )


def test_colour_is_for_terminals_that_want_it(api):
    assert "\x1b" not in run("status").stdout
    assert "\x1b" in run("status", FORCE_COLOR="1", TERM="xterm").stdout
    assert "\x1b" not in run("status", FORCE_COLOR="1", TERM="xterm", NO_COLOR="1").stdout


@pytest.mark.parametrize("options", [["-n", "other"], ["-nother"], ["--context", "x", "--namespace=other"]])
def test_options_may_come_before_the_subcommand(api, options):
    assert run(*options, "status").stdout == run("status", *options).stdout != run("status").stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["explain", "web"], "no pod 'web' in namespace 'team'"),
        (["status", "b"], "no node 'b'"),
        (["status", "--context", "absent"], "no usable kubeconfig"),
        (["top"], "needs Kubernetes 1.34"),
    ],
)
def test_an_error_is_one_line_and_exit_status_1(api, args, words):
    result = run(*args)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert words in result.stderr


def test_explain_says_why_a_pod_that_is_gone_was_evicted(api):
    api[EVENTS.path("team")] = listing(
        {
            "reason": "Reclaimed",
            "message": "Evicted for a guarantee.",
            "lastTimestamp": "2026-03-01T10:00:00Z",
        },
        {"reason": "Killing", "message": "Stopping container", "lastTimestamp": "2026-03-01T10:00:01Z"},
    )
    said = run("explain", "web").stderr
    assert said.endswith("any more. Reclaimed at 2026-03-01T10:00:00Z: Evicted for a guarantee.\n")


def test_a_mistaken_command_line_is_exit_status_2(api):
    assert run("explain", "a/b/c").exit_code == run("status", "-o", "xml").exit_code == 2


def test_claims_that_are_missing_or_cannot_be_created(api):
    claims = [{"name": "a", "resourceClaimName": "gone"}, {"name": "b", "resourceClaimTemplateName": "t"}]
    event = {"reason": "FailedResourceClaimCreation", "message": "PodResourceClaim b: exceeded quota"}
    api |= {
        PODS.path("team", "web"): {
            "metadata": {"name": "web", "namespace": "team", "uid": "1"},
            "spec": {"containers": [{"name": "main"}], "resourceClaims": claims},
            "status": {"phase": "Pending"},
        },
        EVENTS.path("team"): listing(event),
        CLASSES.path(): 403,
        CLAIM_TEMPLATES.path("team", "t"): {"spec": {"spec": {}}},
    }
    answer = json.loads(run("explain", "web", "-o", "JSON").stdout)
    assert [each["reason"] for each in answer["findings"]] == ["ClaimMissing", "ClaimNotCreated"]
    assert answer["unseen"] == ["DeviceClasses (forbidden)"]


def test_a_watch_prints_changes_only_and_outlives_an_outage(api, monkeypatch):
    steps = [listing(), listing(), 500, 500, listing(held("a", 0, "1Gi"), held("a", 0, "1Gi"))]

    def next_step(seconds):
        if not steps:
            raise KeyboardInterrupt
        api[CLAIMS.path()] = steps.pop(0)

    monkeypatch.setattr("gpufrac.output.display.time.sleep", next_step)
    result = run("status", "-w")
    assert [line[0] for line in result.stdout.splitlines() if " on 1 GPU" in line] == ["1", "0", "2"]
    assert (result.exit_code, result.stderr) == (130, "Warning: no\n")


def test_completion(api):
    for shell in ("bash", "zsh", "fish"):
        assert f"_GPUFRAC_COMPLETE={shell}_complete" in run("completion", shell).stdout
    asked = run(_GPUFRAC_COMPLETE="bash_complete", COMP_WORDS="gpufrac explain w", COMP_CWORD="2")
    assert asked.stdout == "plain,web\n"
    assert 'completion kubectl --answer -- "$@"' in run("completion", "kubectl").stdout
    assert run("completion", "kubectl", "--answer", "--", "explain", "").stdout == "web\ndb\n:4\n"
    api[NODES.path()] = 403
    assert run("completion", "kubectl", "--answer", "--", "status", "").stdout == ":4\n"
