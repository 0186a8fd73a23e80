import sys
import warnings
from typing import Any

import click

from dra_driver.sharing import MOST_FALLBACK_SLOTS
from gpufrac.daemon import (
    PATH,
    dev_root_option,
    driver_root_option,
    loading_for_good,
    log_level_option,
    state_dir_option,
    stop_on_signals,
)
from kubelet_plugin.host.cgroups import BACKENDS
from kubelet_plugin.settings import Settings


def _parse_xids(text: str) -> frozenset[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise ValueError(f"{text[:60]!r} is not a list of Xids: write numbers, such as 13,31,43")
    return frozenset(map(int, words))


@click.command(short_help="Run the kubelet plugin on a GPU node.")
@click.option("--node-name", required=True, envvar="NODE_NAME", show_envvar=True, help="This node's name.")
@click.option("--kubeconfig", help="A kubeconfig file.  [default: $KUBECONFIG, or the pod's service account]")
@click.option("--namespace", default=Settings.namespace, help="The controller's namespace.")
@click.option("--policy", type=PATH, help="A file that says how each GPU is shared. Changes are picked up.")
@click.option(
    "--time-sliced-burst/--no-time-sliced-burst",
    default=Settings.time_sliced_burst,
    help="Let time-sliced containers burst. They all get the MPS daemon's control socket, so any of them "
    "could stop it for the whole node.",
)
@click.option(
    "--allow-unenforced",
    is_flag=True,
    help="Offer time-slicing on GPUs that cannot limit a container's memory, as memoryEnforcement: none.",
)
@click.option(
    "--mig",
    is_flag=True,
    help="Publish the MIG instances that exist, as the class mig-device. Nothing else may serve them.",
)
@click.option(
    "--restart-evicted/--no-restart-evicted",
    default=Settings.restart_evicted,
    help="Restart a container that has lost its GPU context. It gets an event either way.",
)
@click.option(
    "--fallback-slots",
    type=click.IntRange(1, MOST_FALLBACK_SLOTS),
    default=Settings.fallback_slots,
    help="Slots for each GPU where the cluster has no consumable capacity.",
)
@click.option(
    "--health-recovery-seconds",
    type=click.FloatRange(min=1),
    default=Settings.health_recovery_seconds,
    help="How long a sick GPU must show no fault before it takes shares again.",
)
@click.option(
    "--idle-after-seconds",
    type=click.FloatRange(min=1),
    default=Settings.idle_after_seconds,
    help="How long a share must use no compute before its claim's status says that it is idle.",
)
@click.option(
    "--application-xids",
    type=_parse_xids,
    metavar="XID,...",
    default=",".join(map(str, sorted(Settings.application_xids))),
    help="The Xids that do not make a GPU unhealthy, unless the driver then asks for a reset.",
)
@click.option(
    "--wait-for-fabric/--no-wait-for-fabric",
    default=Settings.wait_for_fabric,
    help="Withhold a GPU on an NVSwitch until the fabric manager has registered it.",
)
@driver_root_option
@click.option("--host-driver-root", type=PATH, help="The same place on the host.  [default: --driver-root]")
@dev_root_option
@click.option("--nvidia-ctk", type=PATH, help="That program.  [default: in the driver root, or on PATH]")
@click.option("--nvidia-cdi-hook", type=PATH, help="That program on the host.  [default: beside nvidia-ctk]")
@click.option(
    "--cgroup-backend",
    type=click.Choice(BACKENDS, case_sensitive=False),
    help="The controller that the NVIDIA driver uses, taken on trust.  [default: detected and checked]",
)
@click.option("--kubelet-dir", type=PATH, default=Settings.kubelet_dir, help="The kubelet's root directory.")
@click.option(
    "--hook-dir",
    type=PATH,
    help="Where to put the hook that the container runtime runs: a directory at the same path on the host, "
    "and not mounted noexec.  [default: the plugin's directory under --kubelet-dir]",
)
@click.option("--cdi-dir", type=PATH, default=Settings.cdi_dir, help="Where the runtime reads CDI specs.")
@state_dir_option
@click.option(
    "--mps-shm-dir",
    type=PATH,
    default=Settings.mps_shm_dir,
    help="The host directory that `gpufrac mps` has as /dev/shm. Before r615, MPS clients get it as theirs.",
)
@click.option("--status-address", default="", help="The address for --status-port.  [default: all]")
@click.option(
    "--status-port",
    type=click.IntRange(0, 65535),
    default=Settings.status_port,
    help="The port for /readyz, /healthz and /metrics.",
)
@log_level_option
def command(kubeconfig: str | None, log_level: str, **options: Any) -> None:
    """Publish this node's GPUs, prepare claims for the kubelet, and limit each container's GPU memory.

    Needs root, and the host's processes and cgroups.
    """
    _leave_out_charset_detection()
    with loading_for_good():
        from dra_driver import logs, tracing
        from dra_driver.kube import Kube
        from kubelet_plugin.host import malloc
        from kubelet_plugin.plugin import Plugin

    malloc.share_one_arena()
    stop = stop_on_signals()
    logs.configure_logs(log_level)
    settings = Settings(**options)
    with tracing.exporting("gpufrac-plugin", {"k8s.node.name": settings.node_name}):
        Plugin(settings, Kube.connect(kubeconfig), stop).run()


def _leave_out_charset_detection() -> None:
    """The Kubernetes client imports requests, whose optional detector would cost every node 3 MiB."""
    sys.modules.setdefault("charset_normalizer", None)  # type: ignore[arg-type]
    warnings.filterwarnings("ignore", "Unable to find acceptable character detection")
