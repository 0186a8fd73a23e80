"""What `explain` makes of a pod's claims, status and events."""

from gpufrac.explain.view import draw_explanation
from tests.cli.insight_samples import explained, gpu_slice, held, reasons, snapshot, text
from tests.cluster.harness import claim_template

CLUSTER = snapshot([gpu_slice("a", 0)])
TEMPLATE = claim_template("c", "10Gi", memoryLimit="20Gi")
RUNNING = {"phase": "Running", "containerStatuses": [{"name": "main", "state": {"running": {}}}]}


def running(limit="20Gi", **more):
    claim = held("a", 0, "10Gi", memoryLimit=limit, memoryEnforcement="cgroup")
    return explained(CLUSTER, TEMPLATE, claim=claim, status=RUNNING, nodeName="a", **more)


def test_a_running_pod_shows_what_it_asked_and_got():
    assert text(draw_explanation(running(), 80)).splitlines()[:5] == [
        "team/mine  Running on a",
        "",
        "Container main",
        "  Asked  10Gi, up to 20Gi, class fraction-time-slicing",
        "  Got    10Gi on GPU 0 of a, time-slicing, limit 20Gi, enforced by cgroup",
    ]


def test_failures_that_are_over_are_not_blamed():
    events = [("FailedPrepareDynamicResources", "no"), ("ContainerRefused", "Container main: no")]
    assert reasons(running(events=events)) == []


def test_a_capped_burst_is_told_after_its_event_has_expired():
    assert reasons(running(limit="10Gi")) == ["BurstCapped"]


def test_an_event_cannot_drive_the_terminal():
    drawn = text(draw_explanation(running(events=[("MpsLost", "\x1b[2J[bold]gone")]), 80))
    assert "[2J[bold]gone" in drawn
    assert "\x1b" not in drawn


def test_what_keeps_a_pod_from_the_scheduler():
    assert reasons(explained(CLUSTER, annotations={"gpu-fraction": "0.5"})) == ["NotTranslated"]
    assert reasons(explained(CLUSTER, TEMPLATE, schedulingGates=[{"name": "queue"}])) == ["SchedulingGated"]
    unallocated = {"metadata": {"name": "c", "namespace": "team", "uid": "c"}}
    assert reasons(explained(CLUSTER, TEMPLATE, claim=unallocated, nodeName="a")) == ["SchedulerBypassed"]


def test_a_mistyped_key_is_named_with_the_one_that_was_meant():
    explanation = explained(CLUSTER, annotations={"gpu-fracton": "0.5"}, status=RUNNING, nodeName="a")
    assert reasons(explanation) == ["NotTranslated"]
    assert "Did you mean gpu-fraction?" in text(draw_explanation(explanation, 2000))


def test_other_drivers_claims_are_not_ours_to_explain():
    classes = {"nic": {"spec": {"selectors": [{"cel": {"expression": 'device.driver == "nic.example"'}}]}}}
    explanation = explained(CLUSTER, claim_template("c", device_class="nic"), classes=classes)
    assert text(draw_explanation(explanation, 80)).endswith("It asks for nothing from gpufrac.")


def test_options_that_ask_for_the_same_are_shown_once():
    template = claim_template("c", "1Gi")
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    exactly = request.pop("exactly")
    request["firstAvailable"] = [{"name": name, **exactly} for name in ("busy", "idle")]
    assert text(draw_explanation(explained(CLUSTER, template), 200)).count("1Gi, class") == 1
