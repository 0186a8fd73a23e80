from pathlib import Path

import click

from tools.node_check.building import ROOT, build


@click.command()
@click.option("--output", type=click.Path(path_type=Path), default=ROOT / "build/gpufrac-node-check")
def main(output: Path) -> None:
    """Build the node check as one file, from the dependencies in requirements-image.lock."""
    build(output)
    click.echo(f"Built {output}, {output.stat().st_size / 1e6:.1f} MB. Copy it to a GPU machine and run it.")


main()
