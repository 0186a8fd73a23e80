"""The files of monitoring/, the programs that check them, and the docs' metrics reference."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from sandbox import apt
from sandbox.programs import fill_once
from sandbox.settings import default_cache

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "monitoring/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
DOCS = (ROOT / "docs/observability.md").read_text()


def program(name):
    """prometheus or promtool: from PATH, or else apt's, unpacked into the cache."""
    if found := shutil.which(name):
        return found
    if not apt.is_available():
        pytest.skip(f"There is no apt to fetch {name} with: put it on PATH.")
    default_cache().mkdir(parents=True, exist_ok=True)
    return fill_once(default_cache() / "prometheus", _unpack) / "usr/bin" / name


def _unpack(folder):
    apt.unpack(["prometheus"], folder)
    if not (folder / "usr/bin/promtool").exists():  # Newer releases package it apart.
        apt.unpack(["promtool"], folder)


def documented_metrics():
    """Each name in the reference, with the labels that are listed after it in braces."""
    rows = re.findall(r"^\| `(gpufrac_\w+)(?:\{(.*?)\})?` \|", DOCS, re.MULTILINE)
    return {name: set(re.findall(r"\w+", labels)) for name, labels in rows}
