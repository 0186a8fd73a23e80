"""The long fault run, for `make soak`."""

import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from sandbox.client import Sandbox
from sandbox.settings import Settings
from tests.soak.planted import PLANTS, planted
from tests.soak.run import Course, Soak

_IN_GO = ("etcd", "apiserver", "controller-manager", "scheduler", "kubelet", "containerd")
SETTINGS = Settings(
    nodes=3,
    gpus="h100=2",
    node_gpus={"node-b": "h100=2,h100-mig=1", "node-c": "h100=3"},
    controller_replicas=2,
    args={
        "plugin": ["--mig", "--health-recovery-seconds=2"],
        # Nothing reads the kubelet's events or its figures of containers, and they cost CPU.
        "kubelet": ["--event-qps=1", "--event-burst=1", "--housekeeping-interval=1m"],
    },
    # A soak is as fast as the CPU allows, and these spend it on collecting garbage and on idle threads.
    env={name: {"GOGC": "500", "GOMAXPROCS": "1"} for name in _IN_GO},
)


@click.command()
@click.option("--pods", default=1000, show_default=True, help="The fewest pods.")
@click.option("--faults", default=200, show_default=True, help="The fewest faults.")
@click.option("--seed", default=1, show_default=True)
@click.option("--keep-going", is_flag=True, help="Do not end at the first violation.")
@click.option(
    "--planted",
    "plants",
    is_flag=True,
    help="Show that builds with planted faults are caught: all, or NAMES.",
)
@click.argument("names", nargs=-1, type=click.Choice(list(PLANTS)))
def main(pods, faults, seed, keep_going, plants, names):
    """Churn pods on three nodes through faults of every kind, and check gpufrac's promises throughout."""
    with tempfile.TemporaryDirectory() as directory, Sandbox(Path(directory, "state")) as sandbox:
        sandbox.up(SETTINGS)
        if plants or names:
            passed = all([_is_caught(name, sandbox, Path(directory), seed) for name in names or PLANTS])  # noqa: C419
        else:
            course = Course(pods, faults, ends_at_a_violation=not keep_going)
            passed = _soak(sandbox, Path(directory), seed, course)
        if not passed:
            logs = shutil.copytree(
                sandbox.state.logs, tempfile.mkdtemp(prefix="gpufrac-soak-"), dirs_exist_ok=True
            )
            click.echo(f"The components' logs are in {logs}")
    sys.exit(not passed)


def _soak(sandbox, folder, seed, course):
    started = time.monotonic()
    result = Soak(
        sandbox, folder, seed, course, lambda text: click.echo(f"{time.strftime('%T')} {text}")
    ).run()
    click.echo(f"Seed {seed}, {time.monotonic() - started:.0f} s")
    click.echo(f"{result.pods.total()} pods, {result.pods_on_a_gpu} seen on a GPU: {_listed(result.pods)}")
    click.echo(f"{result.resizes.total()} resizes: {_listed(result.resizes)}")
    click.echo(f"{result.faults.total()} faults, {result.cordons} under a cordon: {_listed(result.faults)}")
    click.echo(f"Checked: {_listed(result.checks)}")
    click.echo("\n".join((f"{len(result.violations)} violations", *result.violations)))
    return not result.violations


def _is_caught(name, sandbox, folder, seed):
    """With no other fault, nothing is overdue for long."""
    with planted(name, sandbox, folder):
        soak = Soak(sandbox, folder, seed, Course(pods=400, faults=0, at_once=12, patience=30))
        result = soak.run()
    found = [each for each in result.violations if re.search(PLANTS[name].caught_as, each)]
    verdict = f"caught: {found[0]}" if found else f"NOT CAUGHT. The violations were {result.violations}"
    click.echo(f"{name}: after {result.pods.total()} pods, {verdict}")
    soak.clean_up()
    return bool(found)


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


main()
