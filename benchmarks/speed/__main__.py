import json
import logging
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import click

from benchmarks.speed import admission, footprint, pods, prepare, scale, watching
from benchmarks.speed.figures import Figure
from benchmarks.speed.stage import Stage
from sandbox import collector
from sandbox.client import Sandbox
from sandbox.settings import Settings

PARTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (prepare, pods, watching, admission, footprint, scale)
}
_TRACING = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.ENVIRONMENT["OTEL_EXPORTER_OTLP_ENDPOINT"]}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--output", type=Path, default="build/bench.json", show_default=True)
def main(parts: tuple[str, ...], output: Path) -> None:
    """Measure PARTS, or everything, in a sandbox with tracing on. Use a machine that is otherwise idle."""
    # Every watch breaks when the sandbox goes down.
    logging.getLogger("dra_driver.watching").setLevel(logging.ERROR)
    figures: list[Figure] = []
    spans = collector.Collector()
    with tempfile.TemporaryDirectory(prefix="gpufrac-bench-") as state, Sandbox(Path(state)) as sandbox:
        sandbox.up(Settings(gpus="h100=8", env=dict.fromkeys(("plugin", "controller"), _TRACING)))
        with spans.listening(sandbox.new_socket):
            stage = Stage(sandbox)
            for name in (name for name in PARTS if name in parts or not parts):
                for figure in PARTS[name].measure(stage):
                    spans.spans.clear()
                    figures.append(replace(figure, value=round(figure.value, 3)))
                    click.echo(figure)
                    _write(output, figures)
    click.echo(f"Wrote {output}")


def _write(output: Path, figures: list[Figure]) -> None:
    ratios = {
        each.key.partition("/")[2]: each.value
        for each in figures
        if each.key.startswith("prepare_over_floor/")
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(
        json.dumps({"prepare_over_floor": ratios, "figures": list(map(asdict, figures))}, indent=2)
    )


main()
