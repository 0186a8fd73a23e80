"""`gpufrac status`."""

from dataclasses import replace

import click

from dra_driver.errors import GpufracError
from gpufrac.kubectl import cluster_options, complete_names, output_option, watch_option


@click.command()
@click.argument("nodes", metavar="[NODE]...", nargs=-1, shell_complete=complete_names("nodes"))
@click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    shell_complete=complete_names("namespaces"),
    help="List only this namespace's pods. The bars still show every share.  [default: all namespaces]",
)
@click.option("-A", "--all-namespaces", is_flag=True, help="List every namespace's pods. Overrides -n.")
@watch_option
@output_option
@cluster_options
def command(
    nodes: tuple[str, ...],
    namespace: str | None,
    all_namespaces: bool,
    watch: bool,
    output: str,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Show each GPU, the pods on it and what still fits.

    Budgets, guarantees and reserved tiers follow the GPUs. Last come the pending pods, each with its reason.
    Name one or more NODEs to see only their GPUs.

    ALLOCATED is the sum of a GPU's requests. FITS is the largest fraction that it would take now.

    \b
    Example:
      gpufrac status node-a --watch
    """
    from dra_driver.cluster.snapshot import Snapshot
    from dra_driver.kube import Kube
    from gpufrac.cluster.fetch import read_snapshot
    from gpufrac.cluster.queue import WaitingPod, read_queue
    from gpufrac.output.display import show
    from gpufrac.output.queue import draw_queue, queue_json
    from gpufrac.output.status import draw_status, status_json

    kube = Kube.connect(kubeconfig, context)
    named = None if all_namespaces else namespace
    wanted = {name.removeprefix("node/") for name in nodes}

    def read() -> tuple[Snapshot, list[WaitingPod] | None]:
        snapshot = read_snapshot(kube, namespace or kube.namespace)
        chosen = tuple(node for node in snapshot.nodes if not wanted or node.name in wanted)
        if (absent := wanted - {node.name for node in chosen}) and snapshot.sees_slices and not watch:
            raise GpufracError(
                f"no node {min(absent)!r} publishes GPUs: `gpufrac status` lists those that do"
            )
        waiting = read_queue(kube, named, kube.namespace)
        unseen = (*snapshot.unseen, *(["the pods that wait (forbidden)"] if waiting is None else []))
        return replace(snapshot, nodes=chosen, unseen=unseen), waiting

    show(
        read,
        lambda seen, console: [
            *draw_status(seen[0], named, console.width, ascii_only=console.options.ascii_only),
            *draw_queue(seen[1] or (), console.width),
        ],
        lambda seen: status_json(seen[0], named) | {"waiting": queue_json(seen[1])},
        output=output,
        watch=watch,
    )
