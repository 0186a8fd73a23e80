import logging
import tempfile
from pathlib import Path

import click

from benchmarks.room import preemptions, reasons, scale, starts
from benchmarks.speed.stage import Stage
from sandbox.client import Sandbox

PARTS = {module.__name__.rpartition(".")[2]: module for module in (starts, preemptions, scale, reasons)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--seed", default=1, show_default=True)
@click.option("--count", type=click.IntRange(1), help="How many preemptions, plans or pods.")
def main(parts: tuple[str, ...], seed: int, count: int | None) -> None:
    """Measure PARTS, or all, each in a new sandbox. Use a machine that is otherwise idle."""
    # Every watch breaks when a sandbox goes down.
    logging.getLogger("dra_driver.watching").setLevel(logging.ERROR)
    missed = []
    for part in (PARTS[name] for name in parts or PARTS):
        with tempfile.TemporaryDirectory(prefix="gpufrac-bench-") as state, Sandbox(Path(state)) as sandbox:
            sandbox.up(part.SETTINGS)
            for figure in part.measure(Stage(sandbox), seed, count or part.COUNT):
                click.echo(figure)
                missed += [figure.title] * (figure.verdict == "MISSED")
    if missed:
        raise click.ClickException(f"missed: {'; '.join(missed)}")


main()
