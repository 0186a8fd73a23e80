"""`gpufrac cordon`."""

import click

from gpufrac.cordon.options import gpu_options, reason_option


@click.command()
@reason_option
@gpu_options
def command(
    node: str, gpu: str, reason: str, dry_run: bool, kubeconfig: str | None, context: str | None
) -> None:
    """Let no new share onto one GPU. Its pods keep running.

    GPU is an index, a device name or a UUID, as in `gpufrac cordon node-a 3`. The cordon lasts until
    `gpufrac uncordon`, across restarts and reboots.
    """
    from dra_driver.kube import Kube
    from gpufrac.cordon.cordoning import cordon, find_gpu

    kube = Kube.connect(kubeconfig, context)
    cordon(kube, *find_gpu(kube, node, gpu), reason, dry_run=dry_run)
