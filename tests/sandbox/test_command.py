"""`gpufrac sandbox` where no sandbox is up."""

import sys

import pytest
from click.testing import CliRunner

from dra_driver.errors import GpufracError
from gpufrac.cli import main
from sandbox.state import State

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The sandbox needs Linux.")


def sandbox(action, state, *args):
    return CliRunner().invoke(main, ["sandbox", action, "--state", str(state), *args])


def test_a_directory_that_is_not_a_sandboxs_is_left_alone(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/mine.log").write_text("precious")
    result = sandbox("down", tmp_path)
    assert result.exit_code == 1
    assert "left alone" in result.output
    with pytest.raises(GpufracError, match="new or empty directory"):
        State(tmp_path).claim()
    assert (tmp_path / "logs/mine.log").read_text() == "precious"


def test_down_keeps_files_that_somebody_put_beside_a_sandboxs(tmp_path):
    State(tmp_path).record.touch()
    State(tmp_path).logs.mkdir()
    (tmp_path / "notes").touch()
    assert sandbox("down", tmp_path).exit_code == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "notes"]


def test_down_with_nothing_up_succeeds(tmp_path):
    result = sandbox("down", tmp_path / "missing")
    assert result.exit_code == 0
    assert "no sandbox" in result.output


@pytest.mark.parametrize("command", [("exec", "true"), ("stop", "plugin"), ("restart", "node"), ("status",)])
def test_other_commands_say_how_to_start_one(tmp_path, command):
    result = sandbox(command[0], tmp_path, *command[1:])
    assert result.exit_code == 1
    assert "gpufrac sandbox up" in result.output


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--node-gpus=l40s=2", "write NODE:MODEL=N"),
        ("--node-gpus=node-c:l40s=2", "has no node-c. Its nodes are: node-a, node-b"),
        ("--node-driver=node-b:470", "is not one of"),
    ],
)
def test_up_refuses_a_mistake_about_a_node(tmp_path, flag, complaint):
    result = sandbox("up", tmp_path, "--nodes=2", flag)
    assert result.exit_code != 0
    assert complaint in result.output
