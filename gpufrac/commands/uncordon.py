"""`gpufrac uncordon`."""

import click

from gpufrac.cordon.options import gpu_options


@click.command()
@gpu_options
def command(node: str, gpu: str, dry_run: bool, kubeconfig: str | None, context: str | None) -> None:
    """Let a cordoned GPU take new pods again.

    NODE is the node's name. GPU is an index, a device name such as gpu-4bb2613f, or a UUID.

    \b
    Example:
      gpufrac uncordon node-a 3
    """
    from dra_driver.kube import Kube
    from gpufrac.cordon.cordoning import find_gpu, uncordon

    kube = Kube.connect(kubeconfig, context)
    uncordon(kube, *find_gpu(kube, node, gpu), dry_run=dry_run)
