"""`gpufrac drain`."""

import click

from dra_driver.durations import parse_duration
from gpufrac.cordon.options import gpu_options, reason_option


@click.command()
@reason_option
@click.option(
    "--timeout",
    metavar="TIME",
    type=parse_duration,
    help="Give up after this long, such as 5m: name what still holds the GPU, and exit 1.  [default: wait "
    "forever]",
)
@click.option(
    "--force",
    is_flag=True,
    help="Also evict pods that no controller would create again. Without it, one such pod stops the drain "
    "before anything is evicted.",
)
@gpu_options
def command(
    node: str,
    gpu: str,
    reason: str,
    timeout: float | None,
    force: bool,
    dry_run: bool,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Cordon one GPU, evict its pods and wait until it is empty.

    It uses the Eviction API, so PodDisruptionBudgets hold, and it retries a refused eviction every 5 seconds.
    It does not check that the pods fit elsewhere, and it never deletes a claim. Whether or not it succeeds,
    the GPU stays cordoned until `gpufrac uncordon`.

    NODE is the node's name. GPU is an index, a device name such as gpu-4bb2613f, or a UUID.

    \b
    Example:
      gpufrac drain node-a 3 --timeout 10m
    """
    from dra_driver.kube import Kube
    from gpufrac.cordon.cordoning import cordon, find_gpu
    from gpufrac.cordon.draining import Drain

    kube = Kube.connect(kubeconfig, context)
    found, earlier = find_gpu(kube, node, gpu)
    cordon(kube, found, earlier, reason, dry_run=dry_run)
    drain = Drain(kube, found, click.echo, force)
    if dry_run:
        drain.rehearse()
    else:
        drain.run(timeout)
