"""`gpufrac defrag`."""

import time
from dataclasses import replace

import click

from dra_driver.errors import GpufracError
from gpufrac.kubectl import cluster_options, output_option


@click.command()
@click.option(
    "--apply",
    "applying",
    is_flag=True,
    help="Have the controller move the pods, one GPU at a time, and stop at the first failure. Needs its "
    "--preemption on, and the right to create ResourceClaims in its namespace.",
)
@output_option
@cluster_options
def command(applying: bool, output: str, kubeconfig: str | None, context: str | None) -> None:
    """Plan moves of pods that would gather free GPU memory.

    It proposes the moves that would let pending pods run or, if there are none, moves that would leave whole
    GPUs free. Without --apply it changes nothing. It needs to list pods in every namespace.

    A move is an eviction: the pod's Deployment or StatefulSet starts a new pod, in room that is held for it
    on another GPU.

    \b
    Example:
      gpufrac defrag --apply
    """
    from dra_driver.cluster.node_filters import read_volumes
    from dra_driver.kube import Kube
    from dra_driver.room.defragmenting import defragment
    from dra_driver.room.outlook import Outlook
    from dra_driver.room.settings import Preemption, RoomSettings
    from gpufrac.cluster.fetch import read_snapshot
    from gpufrac.cluster.leader import read_leader
    from gpufrac.defrag.apply import carry_out
    from gpufrac.defrag.view import Proposal, draw_proposal, proposal_json
    from gpufrac.output.display import show

    kube = Kube.connect(kubeconfig, context)
    leader = read_leader(kube)
    if applying and not leader:
        raise GpufracError("cannot find the controller's leader, which moves the pods: run `gpufrac doctor`")
    if applying and leader and leader.settings.preemption is not Preemption.ON:
        raise GpufracError(
            f"the controller runs with --preemption {leader.settings.preemption}, so it moves no pod: "
            "set the chart's controller.preemption to on"
        )
    snapshot, now = read_snapshot(kube, kube.namespace, with_pods=True), time.time()
    if snapshot.unseen:
        raise GpufracError(
            f"defrag has to see the whole cluster, and cannot see {', '.join(snapshot.unseen)}"
        )
    outlook = Outlook(snapshot, leader.settings if leader else RoomSettings(), now)
    holds = defragment(outlook, lambda pod: read_volumes(pod, kube.find))
    proposal = Proposal(holds, snapshot, replace(snapshot, nodes=tuple(outlook.nodes.values())))
    show(
        lambda: proposal,
        lambda each, console: draw_proposal(each, console.width),
        proposal_json,
        output=output,
    )
    if not (applying and leader):
        if holds:
            click.echo("Nothing was changed. To move these pods, run it again with --apply.", err=True)
        return
    for hold in holds:
        click.echo(f"Moving pods to {proposal.goal(hold)}...", err=True)
        if problem := carry_out(kube, leader.namespace, hold, now):
            raise GpufracError(f"stopped, because {problem}. Run `gpufrac defrag` again for a new plan")
    if holds:
        click.echo("Done.", err=True)
