"""`gpufrac explain`."""

import click

from gpufrac.kubectl import cluster_options, complete_names, namespace_option, output_option

# Each takes a reading of the cluster.
_MOST_STATES = 5


@click.command()
@click.argument("pod", shell_complete=complete_names("pods"))
@click.argument("name", metavar="", required=False)
@namespace_option
@output_option
@cluster_options
def command(
    pod: str,
    namespace: str | None,
    output: str,
    kubeconfig: str | None,
    context: str | None,
    name: str | None = None,
) -> None:
    """Say what a pod asked for and got, or why it is pending.

    For a pod that is pending or failing, it gives the cause and the fix, and still exits 0. Scripts should
    match on `reason` in the JSON, since messages may change.

    POD is a name, NAMESPACE/NAME, or a workload: deploy/NAME, sts/NAME, job/NAME, ds/NAME or rs/NAME. For a
    workload it explains one pod in each state, up to five, with those in trouble first.

    \b
    Example:
      gpufrac explain deploy/web -n shop
    """
    from dra_driver.kube import Kube
    from gpufrac.explain.fetch import read_pod
    from gpufrac.explain.story import explain
    from gpufrac.explain.targets import FORMS, find_target, readings
    from gpufrac.explain.view import draw_target, target_json
    from gpufrac.output.display import show

    words = (pod, name) if name else (pod,)  # kubectl also takes `deploy NAME`.
    if not readings(words, "any"):
        raise click.BadParameter(f"write {FORMS}", param_hint="POD")
    kube = Kube.connect(kubeconfig, context)
    target = find_target(kube, readings(words, namespace or kube.namespace))
    show(
        lambda: [
            explain(read_pod(kube, target.namespace, names[0])) for names in target.groups[:_MOST_STATES]
        ],
        lambda explanations, console: draw_target(target, explanations, console.width),
        lambda explanations: target_json(target, explanations),
        output=output,
    )
