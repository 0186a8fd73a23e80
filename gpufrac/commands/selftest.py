from pathlib import Path

import click

from gpufrac.doctor.options import finish, node_options, refuse_misplaced_options
from gpufrac.kubectl import INTERRUPTED, cluster_options, make_console, namespace_option, output_option


@click.command()
@cluster_options
@namespace_option
@click.option(
    "--image",
    metavar="IMAGE",
    help="The image of the test pods, which needs a shell and gpu-alloc. Give gpufrac's own if you may not "
    "list pods in every namespace.  [default: the running plugin's]",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=180,
    metavar="SECONDS",
    help="How long to wait for each test pod.",
)
@click.option(
    "--gpu",
    metavar="GPU",
    help="The GPU to test: an index or a UUID, or in a cluster also NODE or NODE/INDEX.  [default: an idle "
    "one, if there is one]",
)
@node_options
@output_option
def command(
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    image: str | None,
    timeout: int,
    gpu: str | None,
    node: bool,
    driver_root: Path | None,
    cgroup_backend: str | None,
    state_dir: Path | None,
    output: str,
) -> None:
    """Test that memory limits, burst and MPS hold on real GPUs.

    For each compute mode it runs up to three short pods on one GPU. Choose a namespace whose budget, if it
    has one, has room for a whole GPU.

    With --node it tests this machine's driver directly, without Kubernetes. Only then do --driver-root,
    --cgroup-backend and --state-dir apply.

    It uses only free memory, changes no GPU setting, and removes what it made, after Ctrl-C too. Exits 1 if a
    check fails or no memory limit could be tested, and 130 after Ctrl-C.

    \b
    Example:
      gpufrac selftest -n my-team --gpu node-a/0
    """
    from rich.text import Text

    from gpufrac.selftest import interruption

    refuse_misplaced_options(node)
    stop, console = interruption.listen(), make_console(stderr=True)
    try:
        with console.status("Looking for a GPU") as status:

            def progress(what: str) -> None:
                status.update(Text(f"Trying {what}"))

            if node:
                from gpufrac.doctor.host import Host
                from gpufrac.doctor.node_facts import node_settings
                from gpufrac.selftest.node import run_node_selftest

                settings = node_settings(Host(Path("/")), driver_root, cgroup_backend, state_dir)
                report = run_node_selftest(settings, gpu, stop, progress)
            else:
                from dra_driver.kube import Kube
                from gpufrac.selftest.cluster import run_cluster_selftest

                kube = Kube.connect(kubeconfig, context)
                report = run_cluster_selftest(
                    kube, namespace or kube.namespace, image, gpu, timeout, stop, progress
                )
    except interruption.Interrupted:
        console.print("Interrupted. What the selftest made has been removed.")
        raise SystemExit(INTERRUPTED) from None
    finish(report, output)
