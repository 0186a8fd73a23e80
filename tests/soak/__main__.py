"""The long fault run, for `make soak`."""

import sys
import tempfile
import time
from pathlib import Path

import click

from sandbox.client import Sandbox
from sandbox.settings import Settings
from tests.cluster.harness import Cluster
from tests.soak.run import Soak


@click.command()
@click.option("--pods", default=1000, show_default=True)
@click.option("--faults", default=200, show_default=True)
@click.option("--seed", default=1, show_default=True)
def main(pods, faults, seed):
    """Churn pods in a sandbox while its components are killed, and check gpufrac's promises throughout."""
    started, shown = time.monotonic(), set()

    def progress(result):
        done, seconds = result.pods.total(), time.monotonic() - started
        if done % 25 == 0 and done not in shown:
            shown.add(done)
            click.echo(f"{seconds:5.0f} s: {done} pods, {result.faults.total()} faults")

    with tempfile.TemporaryDirectory() as directory, Sandbox(Path(directory, "state")) as sandbox:
        sandbox.up(Settings(gpus="h100=8", controller_replicas=2))
        result = Soak(Cluster(sandbox), Path(directory), seed, progress).run(pods, faults)
        if result.violations:
            logs = Path(tempfile.mkdtemp(prefix="gpufrac-soak-"))
            for name in sandbox.pids():
                (logs / f"{name}.log").write_text(sandbox.log(name))
            click.echo(f"The components' logs are in {logs}")
    click.echo(f"Seed {seed}, {time.monotonic() - started:.0f} s")
    click.echo(f"{result.pods.total()} pods {dict(result.pods)}, {result.container_starts} container starts")
    click.echo(f"{result.faults.total()} faults {dict(result.faults)}")
    click.echo(f"{result.looks} looks at the driver, {len(result.violations)} violations")
    for violation in sorted(result.violations):
        click.echo(violation)
    sys.exit(bool(result.violations))


main()
