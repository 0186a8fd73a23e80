"""`gpufrac translate`."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click

from dra_driver.errors import GpufracError
from dra_driver.sharing import MOST_FALLBACK_SLOTS
from gpufrac.daemon import loading_for_good
from gpufrac.kubectl import cluster_options
from gpufrac.translation_options import translation_options


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@translation_options(
    gpu_memory_help="The memory that a GPU offers, with any labels of its nodes, such as "
    "80000Mi,pool=h100. Give the capacity in its ResourceSlice: 80000Mi for an 80 GB H100. Only portions "
    "and --fallback-slots need it. Repeatable.  [default: read from the current cluster]",
    policy_help="Translate the resource names of this node policy file. The controller needs the same "
    "policy, to create their DeviceClasses.",
    placement="none",
)
@click.option(
    "--fallback-slots",
    metavar="N",
    type=click.IntRange(1, MOST_FALLBACK_SLOTS),
    help="Translate for a cluster whose DRAConsumableCapacity feature gate is off, and whose plugins "
    "publish each GPU as N slots.",
)
@click.option(
    "--strict", is_flag=True, help="Treat any warning as an error: print no manifest, and exit 1. For CI."
)
@click.option(
    "-o",
    "--output",
    type=click.Choice(["yaml", "json"], case_sensitive=False),
    default="yaml",
    help="The output format: YAML documents, or one JSON List.",
)
@cluster_options
def command(
    files: tuple[str, ...],
    gpu_memory: tuple[str, ...],
    tolerate: tuple[str, ...],
    policy: Path | None,
    translate_hami: bool,
    hami_resource: tuple[str, ...],
    translate_whole_gpus: bool,
    fallback_slots: int | None,
    placement: str,
    strict: bool,
    output: str,
    kubeconfig: str | None,
    context: str | None,
    translate_mig: bool = False,
) -> None:
    """Rewrite manifests to ask for GPUs through ResourceClaims.

    It translates KAI's fraction annotations and, with the options below, GPU resource names. It prints every
    object, each after the ResourceClaimTemplates that it needs, and changes nothing in the cluster. Comments
    and anchors are not kept.

    FILE is YAML or JSON in UTF-8 or UTF-16, with any number of documents or Lists, or - for standard input.
    It may hold 16 MiB and 500,000 values, nested 100 deep, and its aliases may repeat 1,000,000 characters.

    Warnings go to standard error. For invalid input it prints no manifest, names each refused object, and
    exits 1.

    \b
    Example:
      helm template app ./chart | gpufrac translate - | kubectl apply -f -
    """
    from controller.advice.files import Advisor
    from controller.translation.claims.fleet import Fleet, parse_declared_size
    from controller.translation.files import manifests, translate
    from controller.translation.live.gpu_nodes import read_fleet
    from controller.translation.packing import Placement
    from controller.translation.requests.resources import ResourceNames
    from controller.translation.rewriting import parse_taints
    from controller.translation.translator import Settings
    from dra_driver.documents import read_text
    from dra_driver.kube import Kube
    from dra_driver.policy import Policy, load_policy

    rules = load_policy(policy) if policy else Policy()

    def as_told(fleet: Fleet) -> Fleet:
        fleet = replace(fleet, expects_slots=rules.has_open_slots)
        return (
            replace(fleet, consumable_capacity=False, fallback_slots=fallback_slots)
            if fallback_slots
            else fleet
        )

    def ask_cluster() -> Fleet:
        return as_told(read_fleet(Kube.connect(kubeconfig, context)))

    fleet = as_told(Fleet(declared=[parse_declared_size(text) for text in gpu_memory]))
    names = ResourceNames.of_options(
        rules.resources, translate_hami, translate_whole_gpus, hami_resource, translate_mig
    )
    settings = Settings(parse_taints(tolerate), names)
    found = []
    repeats: list[str] = []
    with loading_for_good():
        for file in files:
            name, source = ("<stdin>", sys.stdin.buffer) if file == "-" else (file, Path(file))
            text = read_text(source, name=name, limit=manifests.LARGEST_FILE)
            found += manifests.read_manifests(text, name, repeats.append)

    cluster, advise = None if gpu_memory else ask_cluster, Advisor(found, names).findings
    try:
        translated, warnings = translate.translate_documents(
            found, fleet, settings, cluster, Placement(placement), advise
        )
    except translate.RefusalsError as error:
        _warn([*repeats, *error.warnings])
        raise
    warnings = [*repeats, *warnings] if found else ["the input holds no objects"]
    _warn(warnings)
    if strict and warnings:
        raise GpufracError("with --strict a warning is a failure: fix what is listed above")
    # As bytes: a manifest is UTF-8 whatever the locale says.
    click.echo((manifests.as_json if output == "json" else manifests.as_yaml)(translated).encode(), nl=False)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
