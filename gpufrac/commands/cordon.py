"""`gpufrac cordon`."""

import click

from gpufrac.cordon.options import gpu_options, reason_option


@click.command()
@reason_option
@gpu_options
def command(
    node: str, gpu: str, reason: str, dry_run: bool, kubeconfig: str | None, context: str | None
) -> None:
    """Keep new pods off one GPU.

    The pods on it keep running. The cordon lasts until `gpufrac uncordon`, across restarts and reboots.

    NODE is the node's name. GPU is an index, a device name such as gpu-4bb2613f, or a UUID.

    Exits 1 if the node's plugin has not acted on the cordon within 15 seconds.

    \b
    Example:
      gpufrac cordon node-a 3 --reason "ticket 4711"
    """
    from dra_driver.kube import Kube
    from gpufrac.cordon.cordoning import cordon, find_gpu

    kube = Kube.connect(kubeconfig, context)
    cordon(kube, *find_gpu(kube, node, gpu), reason, dry_run=dry_run)
