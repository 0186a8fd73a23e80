"""`gpufrac resize`."""

import click

from dra_driver.durations import parse_duration
from gpufrac.kubectl import cluster_options, complete_names, namespace_option


@click.command()
@click.argument("pod", shell_complete=complete_names("pods"))
@click.option(
    "-c",
    "--container",
    metavar="NAME",
    help="The container to resize.  [default: the only one that has a claim]",
)
@click.option(
    "--request",
    metavar="SIZE",
    help="The memory that it is guaranteed on each of its GPUs, such as 24Gi.  [default: unchanged]",
)
@click.option(
    "--limit",
    metavar="SIZE",
    help="The memory that it may burst to, such as 32Gi.  [default: the new request, unless it already "
    "bursts higher]",
)
@click.option(
    "--timeout",
    metavar="TIME",
    type=parse_duration,
    default="30s",
    help="How long to wait for the resize, such as 2m. After that the command exits 1, but the resize may "
    "still go ahead.",
)
@namespace_option
@cluster_options
def command(
    pod: str,
    container: str | None,
    request: str | None,
    limit: str | None,
    timeout: float,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Change a running container's GPU memory, with no restart.

    POD is a name or NAMESPACE/NAME. Give --request, --limit or both. It returns once the NVIDIA driver has
    the new limit, and exits 1 if the resize is refused. A share never goes below the size that it started
    with, or below what it uses now.

    A program that sized itself at its start, as vLLM does, does not grow by itself. A pod that replaces this
    one gets the size in its template, so change that too.

    \b
    Example:
      gpufrac resize trainer --request 24Gi
    """
    from dra_driver.kube import Kube
    from dra_driver.resize_annotations import make_ask
    from gpufrac.explain.targets import readings
    from gpufrac.resizing import resize

    if not (request or limit):
        raise click.UsageError("give --request, --limit or both, as in --request 24Gi")
    ask, kube = make_ask(request, limit), Kube.connect(kubeconfig, context)
    kind, namespace, name = next(iter(readings((pod,), namespace or kube.namespace)), ("", "", ""))
    if kind != "pod":
        raise click.BadParameter("name one pod, as NAME or NAMESPACE/NAME", param_hint="POD")
    click.echo(resize(kube, namespace, name, container, ask, timeout))
