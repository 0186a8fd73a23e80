from pathlib import Path

import click

from gpufrac.doctor.options import finish, host_root_option, node_options, refuse_misplaced_options
from gpufrac.kubectl import cluster_options, namespace_option, output_option


@click.command(short_help="Check that a cluster, or this machine, is set up for gpufrac.")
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
    """Check the cluster's version, gates, schedulers, classes, webhooks and GPUs, and say how to fix them.

    With --node, check this machine's driver, cgroups, container runtime and MPS instead.

    It changes nothing; -n says where its dry runs go. Exits 1 if a check fails.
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
