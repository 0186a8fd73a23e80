"""Renders the chart with a real Helm, and no cluster."""

import json
import subprocess

import pytest
import yaml

from sandbox import chart, programs
from sandbox.settings import default_cache


@pytest.fixture(scope="session")
def helm():
    default_cache().mkdir(parents=True, exist_ok=True)
    program = programs.conda_prefix(default_cache(), [programs.HELM], lambda: None) / "bin/helm"

    def run(*arguments, stdin=""):
        done = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(done.stdout + done.stderr)
        return done.stdout

    return run


@pytest.fixture(scope="session")
def render(helm):
    """Gives the objects by "Kind/name"."""

    def run(values=None, *, namespace="elsewhere", source=None, flags=()):
        options = ["--kube-version=1.34.3", f"--namespace={namespace}", "--values=-", *flags]
        given = json.dumps({"image": {"repository": "example.com/gpufrac"}} | (values or {}))
        text = helm("template", "release", source or chart.folder(), *options, stdin=given)
        objects = [each for each in yaml.safe_load_all(text) if each]
        named = {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}
        assert len(named) == len(objects)
        return named

    return run
