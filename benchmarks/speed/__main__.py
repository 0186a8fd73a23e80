import itertools
import json
import logging
import shlex
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import click

from benchmarks.speed import admission, comparison, footprint, pods, prepare, scale, watching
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
@click.option("--toolkit-bin", metavar="DIR", help="NVIDIA's own toolkit, in place of the simulated one.")
@click.option(
    "--peer-command",
    metavar="COMMAND",
    help="Starts another DRA plugin on the sandbox's node, with KUBECONFIG set, to compare prepare with.",
)
@click.option("--peer-driver", metavar="NAME", help="The name under which that plugin registers.")
def main(
    parts: tuple[str, ...],
    output: Path,
    toolkit_bin: str | None,
    peer_command: str | None,
    peer_driver: str | None,
) -> None:
    """Measure PARTS in a sandbox with tracing on. Use a machine that is otherwise idle.

    With no PARTS it measures everything or, given a peer, only the comparison with that.
    """
    if bool(peer_command) != bool(peer_driver):
        raise click.UsageError("Give both --peer-command and --peer-driver, or neither.")
    chosen = parts or (() if peer_command else tuple(PARTS))
    # Every watch breaks when the sandbox goes down.
    logging.getLogger("dra_driver.watching").setLevel(logging.ERROR)
    figures: list[Figure] = []
    spans = collector.Collector()
    with tempfile.TemporaryDirectory(prefix="gpufrac-bench-") as state, Sandbox(Path(state)) as sandbox:
        tracing = dict.fromkeys(("plugin", "controller"), _TRACING)
        sandbox.up(Settings(gpus="h100=8", env=tracing, toolkit_bin=toolkit_bin))
        with spans.listening(sandbox.new_socket):
            stage = Stage(sandbox)
            runs = [part.measure(stage) for name, part in PARTS.items() if name in chosen]
            if peer_command and peer_driver:
                # First, since the last part leaves hundreds of nodes behind.
                runs.insert(0, comparison.measure(stage, peer_driver, shlex.split(peer_command)))
            for figure in itertools.chain(*runs):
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
