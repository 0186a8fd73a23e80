"""`gpufrac controller`."""

import sys
from pathlib import Path
from typing import Any

import click

from dra_driver.logs import configure_logs
from dra_driver.names import DEFAULT_NAMESPACE
from gpufrac.daemon import loading_for_good, log_level_option
from gpufrac.translation_options import translation_options

_PORT = click.IntRange(1, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option("--kubeconfig", metavar="FILE", help="Default: $KUBECONFIG, or the pod's service account.")
@click.option("--namespace", default=DEFAULT_NAMESPACE, help="Where its Service, Secret and Leases are.")
@click.option("--service", default="gpufrac-controller", help="Its Service. The Secret is SERVICE-tls.")
@click.option("--bind-address", metavar="IP", help="The address to listen on. Default: all.")
@click.option("--port", type=_PORT, default=9443, help="For admission, over TLS.")
@click.option("--status-port", type=_PORT, default=9411, help="For /readyz, /healthz and /metrics.")
@click.option("--tls-cert-file", type=_FILE, help="Serve this certificate, and leave the caBundle alone.")
@click.option("--tls-key-file", type=_FILE, help="The key of --tls-cert-file.")
@click.option(
    "--client-ca-file",
    type=_FILE,
    help="Answer only a client whose certificate comes from one of these CAs, as the API server's must.",
)
@click.option(
    "--client-name",
    metavar="NAME",
    multiple=True,
    help="A common name or DNS name of the API server's client certificate. Repeatable.",
)
@click.option(
    "--drain-seconds",
    type=click.FloatRange(0, 600),
    default=3,
    help="How long to go on answering after SIGTERM.",
)
@click.option(
    "--translate-namespaces",
    metavar="SELECTOR",
    default="",
    show_default="all",
    help="Translate annotations only in the namespaces with these labels.",
)
@click.option(
    "--template-grace-seconds",
    type=click.FloatRange(1, 30 * 86400),
    default=600,
    help="How long a template that it made must be unused before it is deleted.",
)
@translation_options(
    gpu_memory_help="A GPU size for portions, for a pool that may have no nodes, with its nodes' labels. "
    "Repeatable.",
    policy_help="The node policy, for its DeviceClasses and resource names. Followed as it changes.",
    placement="auto",
)
@click.option("--plain-claims", is_flag=True, help="Apply --placement to nodes only, with no firstAvailable.")
@click.option(
    "--steer-other-pods",
    is_flag=True,
    help="Have pods without a GPU prefer nodes on which they leave CPU for the free GPUs.",
)
@click.option(
    "--preemption",
    type=click.Choice(["on", "dry-run", "off"], case_sensitive=False),
    default="on",
    help="Whether to evict pods to make room for one that waits. dry-run only writes events.",
)
@click.option("--defragment", is_flag=True, help="Also move pods to other GPUs, if a waiting pod then fits.")
@click.option(
    "--preempt-scheduler",
    metavar="NAME",
    multiple=True,
    help="Let this scheduler's pods evict and be evicted, as the default scheduler's do. Repeatable.",
)
@click.option("--preempt-kueue", is_flag=True, help="Let pods that Kueue admitted evict and be evicted.")
@click.option("--pod-name", envvar="POD_NAME", default="", hidden=True)
@click.option("--pod-uid", envvar="POD_UID", default="", hidden=True)
@log_level_option
def command(kubeconfig: str | None, log_level: str, **options: Any) -> None:
    """Run the admission webhooks, one or more replicas a cluster."""
    with loading_for_good():
        import asyncio

        from controller.app import serve
        from controller.component import Settings
        from dra_driver.kube import Kube
        from dra_driver.tracing import exporting

    settings = Settings(**options)
    if (settings.tls_cert_file is None) != (settings.tls_key_file is None):
        raise click.UsageError("give both --tls-cert-file and --tls-key-file, or neither")
    if bool(settings.client_ca_file) != bool(settings.client_name):
        raise click.UsageError(
            "give both --client-ca-file and --client-name, or neither: a cluster's CA signs for its users too"
        )
    configure_logs(log_level)
    # While the leader plans, a review waits this long for the interpreter after each read or write.
    sys.setswitchinterval(0.0005)
    with exporting("gpufrac-controller", {"k8s.namespace.name": settings.namespace}):
        asyncio.run(serve(Kube.connect(kubeconfig), settings))
