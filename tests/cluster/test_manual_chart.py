"""The manual's pages that use Helm, followed command by command. They share one release, in this order."""

import json

import pytest
import yaml

from sandbox.settings import CONFIG
from tests.manual.pages import TASKS, File, follow, like_a_checkout, needs_the_chart, shell_in, steps

# It leaves every GPU in slots.
LAST = "tasks/move-from-the-device-plugin.md"


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    return start_sandbox(from_chart=True, gpus="h100=2,h100-mig=1")


@pytest.mark.parametrize("page", sorted(filter(needs_the_chart, TASKS), key=LAST.__eq__))
def test_a_task(sandbox, page, tmp_path):
    follow(steps(page), like_a_checkout(tmp_path), shell_in(sandbox, tmp_path))


def test_upgrade_uninstall_and_install(sandbox, tmp_path):
    given, *install = steps("setup/install.md")
    # The sandbox has its own image, and its own places for the simulated toolkit.
    values = yaml.safe_load(given.text) | json.loads(sandbox.path(CONFIG / "values.json").read_text())
    every = [File(given.name, json.dumps(values)), *steps("setup/upgrade.md"), *install]
    follow(every, like_a_checkout(tmp_path), shell_in(sandbox, tmp_path))
