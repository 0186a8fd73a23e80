import sys
import warnings
from typing import Any

import click

from dra_driver.sharing import MOST_FALLBACK_SLOTS
from gpufrac.daemon import (
    PATH,
    dev_root_option,
    driver_root_option,
    kubeconfig_option,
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


@click.command()
@click.option(
    "--node-name",
    metavar="NAME",
    required=True,
    envvar="NODE_NAME",
    show_envvar=True,
    help="The name of this machine's Node object.",
)
@kubeconfig_option
@click.option(
    "--namespace",
    metavar="NAME",
    default=Settings.namespace,
    help="The namespace that gpufrac's controller runs in.",
)
@click.option(
    "--policy",
    metavar="FILE",
    type=PATH,
    help="The node policy file, which says how each GPU is shared. Reloaded when it changes.  [default: "
    "every GPU has the default settings]",
)
@click.option(
    "--time-sliced-burst/--no-time-sliced-burst",
    default=Settings.time_sliced_burst,
    help="Let time-sliced containers use memory above their request, up to their limit. They all get the "
    "MPS daemon's control socket, so any of them could stop MPS for the whole node.",
)
@click.option(
    "--allow-unenforced",
    is_flag=True,
    help="Offer time-slicing, with no memory limit at all, on GPUs whose driver cannot limit a container. "
    "They are published with memoryEnforcement: none.",
)
@click.option(
    "--mig",
    is_flag=True,
    help="Publish the node's existing MIG instances, for the DeviceClass mig-device. No other plugin may "
    "serve them.",
)
@click.option(
    "--restart-evicted/--no-restart-evicted",
    default=Settings.restart_evicted,
    help="Restart a container that has lost its GPU context, because its memory was reclaimed or MPS "
    "stopped. Its pod gets an event either way.",
)
@click.option(
    "--fallback-slots",
    metavar="N",
    type=click.IntRange(1, MOST_FALLBACK_SLOTS),
    default=Settings.fallback_slots,
    help="How many equal slots to publish each GPU as, if the DRAConsumableCapacity feature gate is off.",
)
@click.option(
    "--health-recovery-seconds",
    metavar="SECONDS",
    type=click.FloatRange(min=1),
    default=Settings.health_recovery_seconds,
    help="How long an unhealthy GPU must show no fault before it takes new pods again.",
)
@click.option(
    "--idle-after-seconds",
    metavar="SECONDS",
    type=click.FloatRange(min=1),
    default=Settings.idle_after_seconds,
    help="How long a share must use no compute before its claim's status reports it as idle.",
)
@click.option(
    "--application-xids",
    type=_parse_xids,
    metavar="XID,...",
    default=",".join(map(str, sorted(Settings.application_xids))),
    help="The Xid errors to count as an application's fault. They leave a GPU healthy, unless the driver "
    "then asks for a reset.",
)
@click.option(
    "--wait-for-fabric/--no-wait-for-fabric",
    default=Settings.wait_for_fabric,
    help="Do not offer a GPU on an NVSwitch until the fabric manager has registered it.",
)
@driver_root_option
@click.option(
    "--host-driver-root",
    metavar="DIR",
    type=PATH,
    help="The path of --driver-root on the host.  [default: the same path]",
)
@dev_root_option
@click.option(
    "--nvidia-ctk",
    metavar="FILE",
    type=PATH,
    help="The path of nvidia-ctk, as this process sees it.  [default: found in the driver root, on PATH, "
    "or in the GPU Operator's toolkit]",
)
@click.option(
    "--nvidia-cdi-hook",
    metavar="FILE",
    type=PATH,
    help="The path of nvidia-cdi-hook on the host.  [default: beside nvidia-ctk]",
)
@click.option(
    "--cgroup-backend",
    type=click.Choice(BACKENDS, case_sensitive=False),
    help="The cgroup controller in which the NVIDIA driver keeps limits. Naming one skips the checks of "
    "the node's cgroups.  [default: detected]",
)
@click.option(
    "--kubelet-dir",
    metavar="DIR",
    type=PATH,
    default=Settings.kubelet_dir,
    help="The kubelet's root directory (its --root-dir).",
)
@click.option(
    "--hook-dir",
    metavar="DIR",
    type=PATH,
    help="Where to install the hook that the container runtime runs. It must have the same path on the "
    "host, and not be mounted noexec.  [default: the plugin's directory under --kubelet-dir]",
)
@click.option(
    "--cdi-dir",
    metavar="DIR",
    type=PATH,
    default=Settings.cdi_dir,
    help="The directory from which the container runtime reads CDI specs.",
)
@state_dir_option
@click.option(
    "--mps-shm-dir",
    metavar="DIR",
    type=PATH,
    default=Settings.mps_shm_dir,
    help="The host directory that `gpufrac mps` has as /dev/shm. With a driver before r615, MPS clients "
    "get it as their /dev/shm too.",
)
@click.option(
    "--status-address",
    metavar="IP",
    default="",
    help="The address on which --status-port listens.  [default: all addresses]",
)
@click.option(
    "--status-port",
    metavar="PORT",
    type=click.IntRange(0, 65535),
    default=Settings.status_port,
    help="The HTTP port of /readyz, /healthz and /metrics.",
)
@log_level_option
def command(kubeconfig: str | None, log_level: str, **options: Any) -> None:
    """Run the kubelet plugin on a GPU node.

    It publishes the node's GPUs as ResourceSlices, prepares claims for the kubelet, and limits each
    container's GPU memory.

    It needs root, and the host's PID namespace and cgroups. The Helm chart runs this command for you.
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
