"""The tutorial and the task pages that need no Helm, followed command by command."""

import os
import subprocess

import pytest

from sandbox.client import Sandbox
from tests.manual.pages import TASKS, Command, follow, like_a_checkout, needs_the_chart, shell_in, steps


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    return start_sandbox(crun=True, gpus="h100=2", prometheus=True)


def test_the_tutorial(tmp_path_factory):
    folder, state = like_a_checkout(tmp_path_factory.mktemp("reader")), tmp_path_factory.mktemp("state")
    every = list(steps("tutorial.md"))
    enters = every.index(Command("sudo .venv/bin/gpufrac sandbox exec -- bash", ""))
    leaves = every.index(Command("exit", ""))

    def outside(line):
        # The tests are root already, and sudo would drop the variable.
        command, environment = line.replace("sudo ", ""), os.environ | {"GPUFRAC_SANDBOX_STATE": str(state)}
        return subprocess.run(
            ["bash", "-c", command], cwd=folder, env=environment, input="", capture_output=True, text=True
        )

    with Sandbox(state) as sandbox:
        follow(every[: enters + 1], folder, outside)
        follow(every[enters + 1 : leaves], folder, shell_in(sandbox, folder))
        follow(every[leaves + 1 :], folder, outside)


@pytest.mark.parametrize("page", [page for page in TASKS if not needs_the_chart(page)])
def test_a_task(sandbox, page, tmp_path):
    follow(steps(page), like_a_checkout(tmp_path), shell_in(sandbox, tmp_path))
    # The next page expects empty GPUs, and a Deployment's pods end after it has gone.
    empty = Command("gpufrac status", "0 shares on")
    follow([empty], tmp_path, shell_in(sandbox, tmp_path))
