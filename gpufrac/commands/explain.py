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
    """Say what POD asked for and got or, if it waits, why, and the fix.

    POD is a name, NAMESPACE/NAME as `status` prints it, or a workload, such as deploy/web, sts/db or
    job/train. Of a workload's pods, one in each state is explained.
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
