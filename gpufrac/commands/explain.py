"""`gpufrac explain`."""

import click

from gpufrac.kubectl import cluster_options, complete_names, namespace_option, output_option


@click.command()
@click.argument("pod", shell_complete=complete_names("pods"))
@namespace_option
@output_option
@cluster_options
def command(
    pod: str, namespace: str | None, output: str, kubeconfig: str | None, context: str | None
) -> None:
    """Say what POD asked for and got or, if it waits, why, and the fix."""
    from dra_driver.kube import Kube
    from gpufrac.explain.fetch import read_pod
    from gpufrac.explain.story import explain
    from gpufrac.explain.view import draw_explanation, explanation_json
    from gpufrac.output.display import show

    kind, _, name = pod.strip().rpartition("/")
    if not name or kind.lower() not in ("", "po", "pod", "pods"):
        raise click.BadParameter("write NAME or pod/NAME, and give the namespace with -n", param_hint="POD")
    kube = Kube.connect(kubeconfig, context)
    show(
        lambda: explain(read_pod(kube, namespace or kube.namespace, name)),
        lambda explanation, console: draw_explanation(explanation, console.width),
        explanation_json,
        output=output,
    )
