"""The alert rules and the dashboard, as far as they can be checked without a cluster."""

import itertools
import re
import subprocess

import pytest
import yaml

from dra_driver.devices import NOT_FAULTS
from gpufrac.usage.queries import rule_file
from tests.observability.monitoring import (
    ALERTS,
    DASHBOARD,
    QUERIES,
    RULES,
    documented_metrics,
    program,
)

RULE_FILES = [ALERTS.with_name(f"{name}.yaml") for name in ("alerts", "usage", "compatibility")]
UNIT_TESTS = ALERTS.with_name("alerts_test.yaml")


@pytest.mark.parametrize(
    "arguments",
    [("check", "rules", "--lint-fatal", *RULE_FILES), ("test", "rules", *ALERTS.parent.glob("*_test.yaml"))],
    ids=["check", "test"],
)
def test_promtool_accepts_the_rules(arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_usage_rules_are_what_the_report_expects():
    assert ALERTS.with_name("usage.yaml").read_text() == rule_file(), "run python -m gpufrac.usage.queries"


def test_each_alert_is_documented_and_is_tested_both_firing_and_quiet():
    alerts = {rule["alert"] for rule in RULES}
    checks = [
        each for test in yaml.safe_load(UNIT_TESTS.read_text())["tests"] for each in test["alert_rule_test"]
    ]
    tested = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert tested == set(itertools.product(alerts, (True, False)))


def test_only_a_gpu_that_needs_repair_raises_the_alert_for_withheld_ones():
    [expression] = [rule["expr"] for rule in RULES if rule["alert"] == "GpufracGpuWithheld"]
    # An unhealthy GPU has an alert of its own.
    assert set(re.search(r'reason!~"(.*?)"', expression)[1].split("|")) == {*NOT_FAULTS, "unhealthy"}


def test_alerts_and_panels_use_only_metrics_of_the_reference():
    expressions = " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])
    used = {name.removesuffix("_bucket") for name in re.findall(r"gpufrac_\w+", expressions)}
    assert used
    assert used <= documented_metrics().keys()


def test_no_panels_overlap():
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(set(cells)) == len(cells) > 0
