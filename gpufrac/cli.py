"""The `gpufrac` command. Subcommands load on use, so that the plugin never pays for the others' imports."""

import importlib
import pkgutil
from typing import Any

import click

from dra_driver.errors import GpufracError
from gpufrac import commands


class LazyGroup(click.Group):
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

    To see it work without a GPU, run `gpufrac demo`.
    """
