"""`--help` is the reference for the command line, so it has to be complete by itself."""

import shlex

import click
import pytest
from click.testing import CliRunner

from gpufrac.cli import main

# The chart runs these, and nobody types them.
DAEMONS = ("gpufrac controller", "gpufrac mps", "gpufrac plugin")


def walk(command, path):
    yield path, command
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from walk(command.get_command(context, name), f"{path} {name}")


COMMANDS = dict(walk(main, "gpufrac"))
GROUPS = [path for path, command in COMMANDS.items() if isinstance(command, click.Group)]


@pytest.mark.parametrize("path", COMMANDS)
def test_the_command_and_each_parameter_are_described(path):
    command = COMMANDS[path]
    summary, _, description = command.help.partition("\n\n")
    assert "\n" not in summary
    assert description
    for each in command.params:
        if isinstance(each, click.Option):
            assert each.hidden or each.help, each.name
        elif each.metavar != "" and not isinstance(each.type, click.Choice):
            assert each.human_readable_name.strip("[]-. ") in f"{description} {command.epilog}"


@pytest.mark.parametrize("path", GROUPS)
def test_no_summary_is_cut_short_in_a_list_of_commands(path):
    shown = CliRunner().invoke(main, [*path.split()[1:], "--help"], terminal_width=78).output
    assert "..." not in shown.partition("Commands:")[2]


@pytest.mark.parametrize("path", [path for path in COMMANDS if path not in (*GROUPS, *DAEMONS)])
def test_a_command_that_people_type_has_an_example_that_parses(path):
    example = COMMANDS[path].help.partition("Example:")[2].strip().splitlines()[0]
    assert path in example
    arguments = example.partition(path)[2]
    for end in "|>)":
        arguments = arguments.partition(end)[0]
    COMMANDS[path].make_context(path, shlex.split(arguments))
