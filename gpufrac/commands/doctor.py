from pathlib import Path

import click

from gpufrac.doctor.options import finish, host_root_option, node_options, refuse_misplaced_options
from gpufrac.kubectl import cluster_options, namespace_option, output_option


@click.command()
@cluster_options
@namespace_option
@node_options
@host_root_option
@output_option
def command(
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    node: bool,
    driver_root: Path | None,
    cgroup_backend: str | None,
    state_dir: Path | None,
    host_root: Path | None,
    output: str,
) -> None:
    """Check that a cluster or a node is set up for gpufrac.

    It checks the cluster's version, feature gates, schedulers, DeviceClasses, webhooks, quotas and GPUs, and
    gives a fix for each problem. It changes nothing: it makes only dry runs, in the namespace of -n.

    With --node it checks this machine's NVIDIA driver, cgroups, container runtime and MPS instead. Only then
    do --driver-root, --cgroup-backend, --state-dir and --host-root apply. In the plugin's pod, the first
    three default to the plugin's own.

    Exits 1 if a check fails, and 0 after warnings or skipped checks.

    \b
    Example:
      kubectl -n gpufrac exec daemonset/gpufrac-plugin -- gpufrac doctor --node
    """
    from dra_driver.kube import Kube
    from gpufrac.doctor.cluster_checks import check_cluster
    from gpufrac.doctor.cluster_facts import read_cluster
    from gpufrac.doctor.findings import Report
    from gpufrac.doctor.host import Host
    from gpufrac.doctor.node_checks import check_node
    from gpufrac.doctor.node_facts import node_settings, read_node

    refuse_misplaced_options(node)
    if node:
        host = Host.find(host_root)
        settings = node_settings(host, driver_root, cgroup_backend, state_dir)
        findings = tuple(check_node(read_node(settings, host)))
        finish(
            Report(
                "NodeDiagnosis", f"Machine {settings.node_name}", findings, {"machine": settings.node_name}
            ),
            output,
        )
    kube = Kube.connect(kubeconfig, context)
    facts = read_cluster(kube, namespace or kube.namespace)
    subject = {"kubernetes": facts.version}
    finish(
        Report("ClusterDiagnosis", f"Kubernetes {facts.version}", tuple(check_cluster(facts)), subject),
        output,
    )
