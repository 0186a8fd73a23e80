"""The `gpufrac` command. Subcommands load on use, so that the plugin never pays for the others' imports."""

import atexit
import gc
import importlib
import pkgutil
from typing import Any

import click

from dra_driver.errors import GpufracError
from gpufrac import commands

_SHARED_OPTIONS = ("--kubeconfig", "--context", "--namespace", "-n")
_SHARED_FLAGS = ("--all-namespaces", "-A")
_DAEMONS = ("controller", "mps", "plugin")


def _subcommand_first(args: list[str]) -> list[str]:
    """kubectl takes these options before the subcommand too."""
    at = 0
    while at < len(args) and args[at].startswith(_SHARED_OPTIONS + _SHARED_FLAGS):
        at += 2 if args[at] in _SHARED_OPTIONS else 1
    return [args[at], *args[:at], *args[at + 1 :]] if at < len(args) else args


class LazyGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _subcommand_first(args))

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpufracError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="gpufrac", prog_name="gpufrac")
def main() -> None:
    """Share NVIDIA GPUs on Kubernetes as memory fractions that the driver enforces.

    It also runs as `kubectl gpufrac`. As in kubectl, --kubeconfig, --context, -n and -A may come before or
    after the command.

    Unless a command says otherwise, the exit status is 0 for an answer, even a partial one, 1 for an error, 2
    for a wrong command line, and 130 when Ctrl-C ends a watch.

    Colour is off in a pipe and when NO_COLOR is set. A pipe gets unwrapped lines unless COLUMNS is set.

    To see it work without a GPU, run `gpufrac demo`.
    """
    # The collector would take a quarter of a command's time, and find next to no cycles.
    atexit.register(gc.freeze)
    if click.get_current_context().invoked_subcommand not in _DAEMONS:
        gc.set_threshold(200_000)


def as_kubectl_plugin() -> None:
    """`kubectl-gpufrac`, which kubectl runs for `kubectl gpufrac`."""
    main(prog_name="kubectl gpufrac")
