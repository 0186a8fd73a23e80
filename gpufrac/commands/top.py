"""`gpufrac top`."""

from functools import partial

import click

from dra_driver.durations import parse_duration
from gpufrac.kubectl import cluster_options, namespace_options, output_option, watch_option


@click.command()
@namespace_options
@watch_option
@output_option
@click.option(
    "--idle",
    metavar="TIME",
    type=parse_duration,
    help="Only shares that have used no compute for this long, such as 2h.",
)
@click.option(
    "--status-port", type=click.IntRange(1, 65535), default=9410, help="The plugins' --status-port."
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
) -> None:
    """Show each container's GPU use against its request and limit.

    SUGGESTED is 15% above the peak since the container or its node's plugin started. ? is unknown.
    """
    from dra_driver.kube import Kube
    from gpufrac.cluster.fetch import read_usage
    from gpufrac.output.display import show
    from gpufrac.output.top import draw_idle, draw_top, idle_for, top_json

    draw = draw_top if idle is None else partial(draw_idle, least=idle)
    kube = Kube.connect(kubeconfig, context)
    show(
        lambda: read_usage(kube, namespace or kube.namespace, everywhere=all_namespaces, port=status_port),
        lambda usage, console: draw(*usage, console.width, everywhere=all_namespaces),
        lambda usage: top_json(idle_for(usage[0], idle), usage[1]),
        output=output,
        watch=watch,
    )
