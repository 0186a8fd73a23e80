"""`gpufrac controller`."""

import sys
from pathlib import Path
from typing import Any

import click

from dra_driver.logs import configure_logs
from dra_driver.names import DEFAULT_NAMESPACE
from gpufrac.daemon import kubeconfig_option, loading_for_good, log_level_option
from gpufrac.translation_options import translation_options

_PORT = click.IntRange(1, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@kubeconfig_option
@click.option(
    "--namespace",
    metavar="NAME",
    default=DEFAULT_NAMESPACE,
    help="The namespace of the controller's Service, Secret and Leases.",
)
@click.option(
    "--service",
    metavar="NAME",
    default="gpufrac-controller",
    help="The Service whose port 443 leads to --port. The controller keeps its certificate in the Secret "
    "NAME-tls.",
)
@click.option("--bind-address", metavar="IP", help="The address to listen on.  [default: all addresses]")
@click.option(
    "--port", metavar="PORT", type=_PORT, default=9443, help="The HTTPS port of the admission webhooks."
)
@click.option(
    "--status-port",
    metavar="PORT",
    type=_PORT,
    default=9411,
    help="The HTTP port of /readyz, /healthz and /metrics.",
)
@click.option(
    "--tls-cert-file",
    type=_FILE,
    help="Serve this PEM certificate, such as one from cert-manager, and leave the webhooks' caBundle to "
    "your injector. Reloaded when it changes. Needs --tls-key-file.  [default: the controller issues its "
    "own]",
)
@click.option("--tls-key-file", type=_FILE, help="The unencrypted PEM key of --tls-cert-file.")
@click.option(
    "--client-ca-file",
    type=_FILE,
    help="Require a client certificate from one of the CAs in this PEM file. The API server must be set up "
    "to present one. Needs --client-name.  [default: no client certificate is required]",
)
@click.option(
    "--client-name",
    metavar="NAME",
    multiple=True,
    help="A common name or DNS name to accept in the API server's client certificate. Needs "
    "--client-ca-file. Repeatable.",
)
@click.option(
    "--drain-seconds",
    metavar="SECONDS",
    type=click.FloatRange(0, 600),
    default=3,
    help="How long to keep answering after SIGTERM, while /readyz already fails.",
)
@click.option(
    "--translate-namespaces",
    metavar="SELECTOR",
    default="",
    show_default=False,
    help="Translate annotations and resource names only in the namespaces that match this label selector, "
    "such as team=vision or 'kubernetes.io/metadata.name in (a,b)'.  [default: all namespaces]",
)
@click.option(
    "--template-grace-seconds",
    metavar="SECONDS",
    type=click.FloatRange(1, 30 * 86400),
    default=600,
    help="How long a generated ResourceClaimTemplate must be unused before it is deleted.",
)
@translation_options(
    gpu_memory_help="Declare the GPU size of a node pool that can scale to zero, with its nodes' labels, "
    "such as 80000Mi,pool=h100. Give the memory capacity in its ResourceSlices. Repeatable.  [default: "
    "only the published sizes]",
    policy_help="The node policy file. The controller creates its DeviceClasses and translates its "
    "resource names. Reloaded when it changes.",
    placement="auto",
)
@click.option(
    "--plain-claims",
    is_flag=True,
    help="Apply --placement to the choice of node only, and add no firstAvailable to claims. For tools "
    "that cannot read it.",
)
@click.option(
    "--steer-other-pods",
    is_flag=True,
    help="Make pods without a GPU prefer nodes without GPUs, and then the nodes with the most CPU left for "
    "each free GPU.",
)
@click.option(
    "--preemption",
    type=click.Choice(["on", "dry-run", "off"], case_sensitive=False),
    default="on",
    help="Whether to evict pods to make room for a pending pod: for its priority, a guarantee, an idle "
    "timeout or defragmenting. dry-run only writes PreemptionDryRun events.",
)
@click.option(
    "--defragment",
    is_flag=True,
    help="Also move pods to other GPUs, by evicting them, when that lets a pending pod fit.",
)
@click.option(
    "--preempt-scheduler",
    metavar="NAME",
    multiple=True,
    help="Let the pods with this schedulerName preempt and be preempted. Repeatable.  [default: only the "
    "default scheduler's pods]",
)
@click.option("--preempt-kueue", is_flag=True, help="Let pods that Kueue admitted preempt and be preempted.")
@click.option("--pod-name", envvar="POD_NAME", default="", hidden=True)
@click.option("--pod-uid", envvar="POD_UID", default="", hidden=True)
@log_level_option
def command(kubeconfig: str | None, log_level: str, **options: Any) -> None:
    """Run the controller, which serves the admission webhooks.

    It translates annotations and resource names to claims, validates claims and enforces budgets. Run two
    replicas: both answer admission requests, and the elected leader also preempts pods. The Helm chart runs
    this command for you.
    """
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
