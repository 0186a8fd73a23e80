"""`gpufrac migrate`."""

from dataclasses import replace
from pathlib import Path

import click

from gpufrac.daemon import loading_for_good
from gpufrac.kubectl import cluster_options, complete_names, output_option
from gpufrac.translation_options import request_options


@click.group("migrate")
def command() -> None:
    """Prepare a move from KAI, HAMi or NVIDIA's device plugin.

    It changes nothing, and gpufrac need not be installed in the cluster.
    """


@command.command()
@click.argument("paths", metavar="[PATH...]", nargs=-1)
@request_options(
    gpu_memory_help="The memory that a GPU offers, with any labels of its nodes, such as "
    "80000Mi,pool=h100. Repeatable. In a cluster, the sizes on its nodes count too.",
    policy_help="The node policy file that gpufrac will have.  [default: the device plugin's "
    "configuration, if just one is found]",
)
@click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    shell_complete=complete_names("namespaces"),
    help="Check only this namespace of the cluster.  [default: all namespaces]",
)
@click.option("-A", "--all-namespaces", is_flag=True, help="Check every namespace. Overrides -n.")
@output_option
@cluster_options
def check(
    paths: tuple[str, ...],
    gpu_memory: tuple[str, ...],
    policy: Path | None,
    translate_hami: bool,
    hami_resource: tuple[str, ...],
    translate_whole_gpus: bool,
    translate_mig: bool,
    namespace: str | None,
    all_namespaces: bool,
    output: str,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Say what a move to gpufrac would change or block.

    It reports each GPU workload, quota and configuration as unchanged, changed or blocked, and changes
    nothing. Give it the options that the controller will have. It judges each request alone, and does not say
    whether all fit at once.

    PATH is a file, a folder, or - for standard input. In a folder it reads each .yaml, .yml and .json file
    outside hidden folders. A file may hold 16 MiB and 1,500,000 values. Without a PATH it reads the current
    cluster.

    Exits 1 if anything is blocked.

    \b
    Example:
      gpufrac migrate check --translate-hami --gpu-memory 80000Mi apps/
    """
    from controller.translation.claims.fleet import Fleet, parse_declared_size
    from controller.translation.claims.near_misses import nominal_sizes
    from controller.translation.requests.resources import ResourceNames
    from dra_driver.kube import Kube
    from dra_driver.policy import load_policy
    from gpufrac.migrate.cluster import survey_cluster
    from gpufrac.migrate.configs import sharing_configs
    from gpufrac.migrate.folders import survey_files
    from gpufrac.migrate.forecast import forecast
    from gpufrac.migrate.survey import Verdict
    from gpufrac.migrate.verdicts import Report, judge, likely_policy
    from gpufrac.migrate.view import draw_report, report_json
    from gpufrac.output.display import show

    if paths and (namespace or kubeconfig or context):
        raise click.UsageError("-n, --kubeconfig and --context are for a cluster: give those, or a PATH")
    declared = [parse_declared_size(text) for text in gpu_memory]
    names = ResourceNames.of_options({}, translate_hami, translate_whole_gpus, hami_resource, translate_mig)
    given = load_policy(policy) if policy else None
    with loading_for_good():
        if paths:
            survey = survey_files(paths)
        else:
            survey = survey_cluster(Kube.connect(kubeconfig, context), None if all_namespaces else namespace)

    configs = list(sharing_configs(survey.settings))
    rules, assumed = (given, []) if given else likely_policy(configs)
    fleet = replace(forecast(survey.published, survey.nodes, rules) or Fleet(), declared=declared)
    if not fleet.kinds:
        assumed.append("each request fits some GPU: to check sizes, give the GPUs' own with --gpu-memory")
    items = judge(survey, configs, rules, fleet, replace(names, served=rules.resources))
    is_blocked = any(item.verdict is Verdict.BLOCKED for item in items)
    if paths and is_blocked:
        assumed.append("the controller has only the options given here, since no cluster was read")
    report = Report(items, [*assumed, *nominal_sizes(declared)], survey.unseen)
    show(lambda: report, lambda each, console: draw_report(each, console.width), report_json, output=output)
    if is_blocked:
        raise click.exceptions.Exit(1)
