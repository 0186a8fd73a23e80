"""The files of monitoring/, the programs that check them, and the docs' metrics reference."""

import json
import re
from pathlib import Path

import pytest
import yaml

from dra_driver.errors import GpufracError
from sandbox import apt, programs
from sandbox.settings import default_cache

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "monitoring/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
DOCS = (ROOT / "docs/reference/metrics.md").read_text()


def program(name):
    try:
        return programs.prometheus(default_cache(), print)[name]
    except GpufracError as error:
        if apt.is_available():
            raise
        pytest.skip(str(error))


def documented_metrics():
    """Each name in the reference, with its labels."""
    rows = re.findall(r"^\| `(gpufrac_\w+)` \| \w+ \| (.*?) \|", DOCS, re.MULTILINE)
    return {name: set(re.findall(r"\w+", labels)) for name, labels in rows}
