"""`gpufrac top`."""

from fnmatch import fnmatchcase
from functools import partial

import click

from dra_driver.durations import parse_duration
from gpufrac.kubectl import cluster_options, complete_names, namespace_options, output_option, watch_option


@click.command()
@click.argument("pods", metavar="[POD]...", nargs=-1, shell_complete=complete_names("pods"))
@click.option(
    "-l",
    "--selector",
    metavar="SELECTOR",
    help="Show only the pods that match this label selector, such as app=web.",
)
@click.option(
    "--node", metavar="NAME", shell_complete=complete_names("nodes"), help="Show only the pods on this node."
)
@click.option(
    "--sort-by",
    type=click.Choice(
        ["name", "node", "request", "used", "peak", "unused", "sm", "idle"], case_sensitive=False
    ),
    default="name",
    help="The column to sort by. Numbers sort from the largest down. unused is the request minus the peak.",
)
@namespace_options
@watch_option
@output_option
@click.option(
    "--idle",
    metavar="TIME",
    type=parse_duration,
    help="Show only the shares that have used no compute for this long, such as 2h, and the memory that "
    "they hold.",
)
@click.option(
    "--status-port",
    metavar="PORT",
    type=click.IntRange(1, 65535),
    default=9410,
    help="The plugins' --status-port, from which it reads their metrics through the API server.",
)
@cluster_options
def command(
    namespace: str | None,
    all_namespaces: bool,
    watch: bool,
    output: str,
    status_port: int,
    kubeconfig: str | None,
    context: str | None,
    idle: float | None = None,
    pods: tuple[str, ...] = (),
    selector: str | None = None,
    node: str | None = None,
    sort_by: str = "name",
) -> None:
    """Show containers' GPU use against their requests and limits.

    POD is a name, or a pattern such as 'web-*'. Without one, it shows every pod in the namespace that has a
    share.

    SUGGESTED is a request 15% above the peak that was sampled since the container or its node's plugin
    started. A ? means unknown, and never zero.

    \b
    Example:
      gpufrac top -A --sort-by unused
    """
    from dra_driver.kube import PODS, Kube
    from gpufrac.cluster.fetch import read_usage
    from gpufrac.cluster.usage import Use
    from gpufrac.output.display import show
    from gpufrac.output.top import draw_idle, draw_top, idle_for, sort_uses, top_json

    draw = (
        partial(draw_top, filtered=bool(pods or selector or node))
        if idle is None
        else partial(draw_idle, least=idle)
    )
    kube = Kube.connect(kubeconfig, context)
    home, only_node = namespace or kube.namespace, (node or "").strip().lower().removeprefix("node/")
    patterns = [each.strip().lower().removeprefix("pod/") for each in pods] or ["*"]

    def read() -> tuple[list[Use], tuple[str, ...]]:
        uses, unseen = read_usage(
            kube,
            home,
            everywhere=all_namespaces,
            port=status_port,
            wanted=lambda s: only_node in ("", s.node),
        )
        if selector:
            found = kube.items(PODS.path(None if all_namespaces else home), labelSelector=selector)
            labelled = {(each["metadata"]["namespace"], each["metadata"]["name"]) for each in found}
            uses = [use for use in uses if (use.namespace, use.pod) in labelled]
        named = (
            use
            for use in uses
            if any(fnmatchcase(f"{use.namespace}/{use.pod}" if "/" in p else use.pod, p) for p in patterns)
        )
        return sort_uses(list(named), sort_by), unseen

    show(
        read,
        lambda usage, console: draw(*usage, console.width, everywhere=all_namespaces),
        lambda usage: top_json(idle_for(usage[0], idle), usage[1]),
        output=output,
        watch=watch,
    )
