"""`gpufrac completion`."""

import click
from click.shell_completion import ShellComplete, get_completion_class

_VARIABLE = "_GPUFRAC_COMPLETE"
_FOR_KUBECTL = '#!/bin/sh\nexec kubectl-gpufrac completion kubectl --answer -- "$@"'
# How a completer tells kubectl whether to offer file names.
_FILES, _NO_FILES = ":0", ":4"


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish", "kubectl"], case_sensitive=False))
@click.option("--answer", is_flag=True, hidden=True)
@click.argument("words", nargs=-1, metavar="")
@click.pass_context
def command(ctx: click.Context, shell: str, answer: bool, words: tuple[str, ...]) -> None:
    """Print a shell completion script.

    The script completes commands, flags, and the names of pods, nodes and namespaces. Name your shell, or
    kubectl to complete `kubectl gpufrac`.

    \b
    Example:
      source <(gpufrac completion bash)    # or zsh
      gpufrac completion fish | source
      gpufrac completion kubectl |
        install /dev/stdin ~/.local/bin/kubectl_complete-gpufrac
    """
    root = ctx.find_root().command
    if answer:
        *before, incomplete = words or ("",)
        items = ShellComplete(root, {}, "gpufrac", _VARIABLE).get_completions(before, incomplete)
        plain = [item.value for item in items if item.type == "plain"]
        click.echo("\n".join([*plain, _NO_FILES if len(plain) == len(items) else _FILES]))
    elif words:
        raise click.UsageError("name one shell")
    elif completer := get_completion_class(shell):
        click.echo(completer(root, {}, "gpufrac", _VARIABLE).source())
    else:
        click.echo(_FOR_KUBECTL)
