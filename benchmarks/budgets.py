"""What 1,000 pods cost while they wait for a budget: `python -m benchmarks.budgets [CASE...]`, as root.

Ten nodes without kubelets have room for hundreds of the pods, and the budget for eight.
"""

import logging
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.fleet import LABEL, Fleet, in_parallel, like_nodes, wait_until
from benchmarks.speed.stage import NAMESPACE, Stage, claim_spec, pod
from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.kube import CLAIMS, NAMESPACES, PODS
from dra_driver.names import CLASS_OF_MODE, Mode
from sandbox.client import Sandbox
from sandbox.settings import Settings

CASES = {
    "budget-first": "The pods are created after the budget",
    "pods-first": "The budget is set when the pods have their claims",
    "by-hand": "The same, with claims written by hand",
}
_PODS = 1000
_SECONDS = 30
_WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
_COMPONENTS = ("scheduler", "apiserver", "controller-manager", "controller-0")


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--periods", default=4, show_default=True, help=f"How many periods of {_SECONDS} s to measure.")
def main(cases: tuple[str, ...], periods: int) -> None:
    """Measure CASES, or all, each in a new sandbox. Use a machine that is otherwise idle."""
    logging.getLogger("dra_driver.watching").setLevel(logging.ERROR)
    for case in cases or CASES:
        click.echo(CASES[case])
        with tempfile.TemporaryDirectory(prefix="gpufrac-bench-") as state, Sandbox(Path(state)) as sandbox:
            sandbox.up(Settings(gpus="h100=1"))
            stage = Stage(sandbox)
            with Fleet(stage.kube, like_nodes(10)):
                _set_up(stage, case)
                for period in range(1, periods + 1):
                    click.echo(f"  to {period * _SECONDS:3} s: {_measure(stage)}")


def _set_up(stage: Stage, case: str) -> None:
    def set_budget() -> None:
        patch = {"metadata": {"annotations": {BUDGET_ANNOTATION: "8Gi"}}}
        stage.kube.patch(NAMESPACES.path(name=NAMESPACE), patch)
        time.sleep(2)

    def create(name: str) -> None:
        tolerations = [{"key": LABEL, "operator": "Exists"}]
        body = pod(name, claims=True, nodeSelector={LABEL: "true"}, tolerations=tolerations)
        if case == "by-hand":
            spec = claim_spec(CLASS_OF_MODE[Mode.TIME_SLICING])
            stage.kube.create(CLAIMS.path(NAMESPACE), {"metadata": {"name": name}, "spec": spec})
            body["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
        stage.kube.create(PODS.path(NAMESPACE), body)

    stage.sandbox.stop("scheduler")
    if case == "budget-first":
        set_budget()
    in_parallel(create, [stage.name("pod") for _ in range(_PODS)])
    if case != "budget-first":
        wait_until(lambda: _claims(stage) == _PODS, "the claims")
        set_budget()
    stage.sandbox.start("scheduler")


def _claims(stage: Stage) -> int:
    return sum(1 for _ in stage.kube.items(CLAIMS.path(NAMESPACE)))


def _totals(stage: Stage) -> Counter[str]:
    totals = Counter({name: round(stage.cpu_seconds(name) * 100) for name in _COMPONENTS})
    lines = stage.kube.read("/metrics").decode().splitlines()
    requests = "\n".join(line for line in lines if line.startswith("apiserver_request_total"))
    for family in text_string_to_metric_families(requests):
        for _, labels, value, *_ in family.samples:
            totals["writes"] += int(value) * (labels["verb"] in _WRITES)
            if (labels["resource"], labels["code"]) == ("resourceclaims", "403"):
                totals["allocations" if labels["subresource"] else "creations"] += int(value)
    return totals


def _measure(stage: Stage) -> str:
    before, began = _totals(stage), time.monotonic()
    time.sleep(_SECONDS)
    change, seconds = _totals(stage) - before, time.monotonic() - began
    rates = {name: change[name] / seconds for name in ("allocations", "creations", "writes", *_COMPONENTS)}
    bound = sum("nodeName" in each["spec"] for each in stage.kube.items(PODS.path(NAMESPACE)))
    return (
        f"each second {rates['allocations']:.1f} allocations and {rates['creations']:.1f} claims refused, "
        f"{rates['writes']:.0f} API writes; of a core, "
        f"{', '.join(f'{name} {rates[name]:.0f}%' for name in _COMPONENTS)}; "
        f"{_claims(stage)} claims, {bound} pods bound"
    )


main()
