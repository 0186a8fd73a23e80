"""`gpufrac translate`."""

import sys
from pathlib import Path

import click


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--gpu-memory",
    metavar="SIZE[,LABEL=VALUE...]",
    multiple=True,
    help="The memory that a GPU offers, for portions, with any labels of its nodes. Repeatable. "
    "Default: the current cluster's.",
)
@click.option(
    "--tolerate",
    metavar="KEY[:EFFECT]",
    multiple=True,
    default=["nvidia.com/gpu"],
    help="A taint of GPU nodes, or '' for none. Repeatable.",
)
@click.option("-o", "--output", type=click.Choice(["yaml", "json"], case_sensitive=False), default="yaml")
@click.option("--kubeconfig", metavar="FILE", help="Default: $KUBECONFIG, or ~/.kube/config.")
@click.option("--context", metavar="NAME", help="Default: the kubeconfig's current context.")
def command(
    files: tuple[str, ...],
    gpu_memory: tuple[str, ...],
    tolerate: tuple[str, ...],
    output: str,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Rewrite manifests with KAI's fraction annotations to use claims.

    Each FILE holds YAML or JSON, and - is standard input. Prints the ResourceClaimTemplates and every object,
    and changes nothing in the cluster.
    """
    from controller.translation import offline
    from controller.translation.fleet import read_fleet
    from controller.translation.placement import Fleet, parse_declared_size
    from controller.translation.rewriting import parse_taints
    from controller.translation.translator import Settings
    from dra_driver.documents import read_text
    from dra_driver.kube import Kube

    fleet = Fleet(declared=[parse_declared_size(text) for text in gpu_memory])
    settings = Settings(parse_taints(tolerate))
    found = []
    for file in files:
        name, source = ("<stdin>", sys.stdin.buffer) if file == "-" else (file, Path(file))
        found += offline.read_manifests(read_text(source, name=name, limit=offline.LARGEST_FILE), name)

    manifests, warnings = offline.translate_documents(
        found, fleet, settings, None if gpu_memory else lambda: read_fleet(Kube.connect(kubeconfig, context))
    )
    for warning in warnings if found else ["the input holds no objects"]:
        click.echo(f"Warning: {warning}", err=True)
    # As bytes: a manifest is UTF-8 whatever the locale says.
    click.echo((offline.as_json if output == "json" else offline.as_yaml)(manifests).encode(), nl=False)
