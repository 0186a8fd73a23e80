"""kubectl's habits, for every subcommand that talks to a cluster: the same flags with the same meanings."""

import io
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click
from click.decorators import FC

from dra_driver.errors import GpufracError

if TYPE_CHECKING:
    from rich.console import Console


# Selects the plugin's pods, as the chart labels them.
PLUGIN_LABELS = "app.kubernetes.io/name=gpufrac,app.kubernetes.io/component=plugin"
# The exit status after Ctrl-C.
INTERRUPTED = 130

# Wide enough that a pipe gets one record a line, as from kubectl.
_UNWRAPPED = 10_000
_COMPLETION_SECONDS = 2


def complete_names(plural: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes the names of "pods", "nodes" or "namespaces". Trouble with the cluster completes nothing."""

    def complete(ctx: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
        from dra_driver.kube import Kube, Resource

        try:
            kube = Kube.connect(ctx.params.get("kubeconfig"), ctx.params.get("context"))
            namespace = ctx.params.get("namespace") or kube.namespace if plural == "pods" else None
            found = kube.get(Resource("v1", plural).path(namespace), timeout=_COMPLETION_SECONDS)
        except GpufracError:
            return []
        return [name for each in found["items"] if (name := each["metadata"]["name"]).startswith(incomplete)]

    return complete


def cluster_options(command: FC) -> FC:
    """Passes `kubeconfig` and `context`, each `str | None`, as `Kube.connect` takes them."""
    kubeconfig = click.option(
        "--kubeconfig",
        metavar="FILE",
        help="The kubeconfig file to use.  [default: $KUBECONFIG, the pod's service account, or "
        "~/.kube/config]",
    )
    context = click.option(
        "--context", metavar="NAME", help="The kubeconfig context to use.  [default: the current one]"
    )
    return kubeconfig(context(command))


def namespace_option(command: FC) -> FC:
    """Passes `namespace: str | None`, for a command that works in one namespace."""
    return click.option(
        "-n",
        "--namespace",
        metavar="NAME",
        shell_complete=complete_names("namespaces"),
        help="The namespace to work in.  [default: the context's]",
    )(command)


def namespace_options(command: FC) -> FC:
    """Passes `namespace: str | None` and `all_namespaces: bool`. As in kubectl, -A wins."""
    everywhere = click.option(
        "-A", "--all-namespaces", is_flag=True, help="Cover every namespace. Overrides -n."
    )
    return namespace_option(everywhere(command))


def output_option(command: FC) -> FC:
    """Passes `output`, "text" or "json"."""
    formats = click.Choice(["text", "json"], case_sensitive=False)
    return click.option(
        "-o",
        "--output",
        type=formats,
        default="text",
        help="The output format. JSON has sizes in bytes, and null for what is unknown.",
    )(command)


def watch_option(command: FC) -> FC:
    """Passes `watch: bool`."""
    return click.option(
        "-w",
        "--watch",
        is_flag=True,
        help="Refresh every 2 seconds, or less often on a slow cluster, until Ctrl-C. A pipe gets only the "
        "views that changed.",
    )(command)


def make_console(*, stderr: bool = False) -> "Console":
    """Strings print as they are, never as markup: style them with `rich.text.Text` or `style=`.

    A pipe gets no colour, and no wrapping unless COLUMNS is set. NO_COLOR turns colour off in a terminal too.
    """
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # A name may hold what the locale cannot.
    unwrapped = not stream.isatty() and not os.environ.get("COLUMNS", "").isdigit()
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
        width=_UNWRAPPED if unwrapped else None,
    )


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))
