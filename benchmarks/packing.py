"""How tightly the real scheduler packs translated pods: `python -m benchmarks.packing`.

Each setting gets a fresh sandbox and the same pods. They arrive until half the fleet's memory is booked, then
leave at random while others arrive, and at last, under packing, arrive until one finds no room.
"""

import itertools
import json
import math
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from benchmarks.connection import SandboxKube
from benchmarks.demand import MIX, Demand, arrivals, baselines
from benchmarks.fleet import Fleet, fleet_pod, in_parallel, like_nodes, replica_set, wait_until
from benchmarks.settings import SETTINGS, control_plane
from benchmarks.tenants import Tenants
from controller.translation import keys
from dra_driver.errors import GpufracError
from dra_driver.kube import Json, Kube, Resource
from dra_driver.sizes import format_size
from sandbox.client import Sandbox

# At half load, the GPUs in use over the least that their memory needs.
TARGET = 1.07
TARGET_AFTER_DEFRAG = 1.03
_PACKERS = ("default", "pack")
_SERVICES = Resource("v1", "services")


@dataclass(frozen=True)
class Plan:
    seed: int
    # How many pods arrive at once.
    wave: int
    # The pods that leave at half load, over those that were there at first.
    turnover: float
    # What follows the half load, under packing.
    defrag: bool = False
    fill: bool = True


@dataclass(frozen=True)
class Sample:
    pods: int
    gpus_needed: int
    gpus_in_use: int
    gpus_free: int
    nodes_free: int
    memory_booked: float

    @property
    def over_least(self) -> float:
        return self.gpus_in_use / self.gpus_needed


class Run:
    """Whatever the scheduler does, one seed gives the same arrivals and departures."""

    def __init__(self, kube: Kube, fleet: Fleet, tenants: Tenants, plan: Plan) -> None:
        self._fleet, self._tenants, self._plan = fleet, tenants, plan
        self._arrivals = arrivals(plan.seed)
        self._departures = random.Random(f"departures {plan.seed}")
        self._present: list[Demand] = []
        offers = [offer for node in fleet.offers.values() for offer in node.values()]
        self._gpus = len(offers)
        (self._capacity,) = {offer.capacity for offer in offers}
        in_parallel(
            lambda name: kube.create(_SERVICES.path(tenants.namespace), _service(name)),
            [f"{kind.name}-{number}" for kind in MIX for number in range(kind.services)],
        )

    def half_load(self, progress: Callable[[Sample], None]) -> list[Sample]:
        """The first sample is from before anything has left, and one follows each wave of departures."""
        self._top_up()
        samples = [self._sample()]
        wave = min(self._plan.wave, len(self._present))
        for _ in range(math.ceil(len(self._present) * self._plan.turnover / wave)):
            leaving = self._departures.sample(self._present, min(wave, len(self._present)))
            self._present = [each for each in self._present if each not in leaving]
            self._tenants.remove([each.name for each in leaving])
            self._sample()
            self._top_up()
            samples.append(self._sample())
            progress(samples[-1])
        return samples

    def defragmented(self, defrag: Callable[[], None]) -> Json:
        """Only a pod with an owner can move, so ReplicaSets adopt them all first. None leaves after that."""
        replicas = Counter(map(_workload, self._present))
        like = {_workload(each): each for each in self._present}
        self._tenants.have_adopted([replica_set(_pod(like[name]), replicas[name]) for name in replicas])
        before = {share.pod for share in self._tenants.settled_shares()}
        defrag()
        wait_until(lambda: self._sample().pods == len(before), "the moved pods to be replaced")
        end, stayed = self._sample(), before & {share.pod for share in self._tenants.settled_shares()}
        return asdict(end) | {"over_least": end.over_least, "pods_moved": len(before) - len(stayed)}

    def full_load(self) -> Json:
        """Stops at the first pod that finds no room, so that small pods cannot flatter the count."""
        while True:
            # Near the end one at a time: a later pod must not take the room of an earlier one.
            at_once = self._plan.wave if self._sample().gpus_free >= self._plan.wave else 1
            wave = list(itertools.islice(self._arrivals, at_once))
            if at_once > 1:
                self._tenants.add_all([_pod(each) for each in wave])
            elif self._tenants.add([_pod(wave[0])]):
                break
            self._present += wave
        offered = [*self._present, *wave, *itertools.islice(self._arrivals, len(self._present) + 100)]
        nodes = len(self._fleet.nodes)
        others = baselines([each.memory for each in offered], nodes, self._gpus // nodes, self._capacity)
        return {"pods": {"gpufrac": len(self._present), **others}, "end": asdict(self._sample())}

    def _top_up(self) -> None:
        lacking = self._gpus * self._capacity // 2 - sum(each.memory for each in self._present)
        coming = []
        while lacking > 0:
            coming.append(next(self._arrivals))
            lacking -= coming[-1].memory
        for start in range(0, len(coming), self._plan.wave):
            self._tenants.add_all([_pod(each) for each in coming[start : start + self._plan.wave]])
        self._present += coming

    def _sample(self) -> Sample:
        """From the claims' allocations, not from what was asked for."""
        shares = self._tenants.settled_shares()
        if refused := self._tenants.over_booked():
            raise GpufracError(f"the guard let {min(refused)} onto a GPU that had no room for it")
        memory, in_use = sum(each.memory for each in shares), len({(each.node, each.gpu) for each in shares})
        return Sample(
            pods=len({each.pod for each in shares}),
            gpus_needed=math.ceil(memory / self._capacity),
            gpus_in_use=in_use,
            gpus_free=self._gpus - in_use,
            nodes_free=len(self._fleet.nodes.keys() - {each.node for each in shares}),
            memory_booked=memory / (self._gpus * self._capacity),
        )


def summarise(samples: Sequence[Sample]) -> Json:
    """Means over the later half, by when departures have had time to leave holes."""
    late = samples[len(samples) // 2 :]
    return {
        **{name: statistics.fmean(asdict(each)[name] for each in late) for name in asdict(late[0])},
        "over_least": statistics.fmean(each.over_least for each in late),
        "worst_over_least": max(each.over_least for each in samples),
        "samples": [asdict(each) for each in samples],
    }


def _pod(demand: Demand) -> Json:
    annotations = {
        keys.container_key("main", keys.REQUEST): format_size(demand.memory),
        keys.container_key("main", keys.MODE): demand.kind.mode.value,
    }
    return fleet_pod(
        demand.name,
        annotations,
        labels={"workload": _workload(demand)} | ({"service": demand.service} if demand.service else {}),
        requests={"cpu": demand.kind.cpu, "memory": format_size(demand.memory)},
    )


def _workload(demand: Demand) -> str:
    return demand.service or f"{demand.kind.name}-{format_size(demand.memory).lower()}"


def _service(name: str) -> Json:
    return {"metadata": {"name": name}, "spec": {"selector": {"service": name}, "clusterIP": "None"}}


def _defrag(sandbox: Sandbox) -> None:
    if (done := sandbox.run(["gpufrac", "defrag", "--apply"], check=False, timeout=1800)).returncode:
        raise GpufracError(f"gpufrac defrag failed: {done.stderr.strip()[-500:]}")


def _measure(setting: str, nodes: int, plan: Plan, log: Console) -> Json:
    def progress(now: Sample) -> None:
        log.log(f"{setting}: {now.gpus_in_use} GPUs for {now.gpus_needed}, {now.nodes_free} nodes free")

    started = time.monotonic()
    with (
        control_plane(SETTINGS[setting]) as sandbox,
        Fleet(kube := SandboxKube(sandbox), like_nodes(nodes), tidy=False) as fleet,
        Tenants(kube, fleet, "packing", tidy=False) as tenants,
    ):
        run = Run(kube, fleet, tenants, plan)
        result = {
            "kubernetes": kube.get("/version")["gitVersion"],
            "half_load": summarise(run.half_load(progress)),
        }
        if setting in _PACKERS and plan.defrag:
            log.log(f"{setting}: defragmenting")
            result["defragmented"] = run.defragmented(partial(_defrag, sandbox))
        if setting in _PACKERS and plan.fill:
            log.log(f"{setting}: filling the fleet")
            result["full_load"] = run.full_load()
    return result | {"seconds": round(time.monotonic() - started)}


def _show(results: Json, console: Console) -> None:
    half = Table("At half load", "Pods", "GPUs needed", "In use", "Over least", "Worst", "Free", "Nodes free")
    for setting, result in results.items():
        mean = result["half_load"]
        counts = [f"{mean[name]:.0f}" for name in ("pods", "gpus_needed", "gpus_in_use")]
        ratios = [f"{mean[name] - 1:+.1%}" for name in ("over_least", "worst_over_least")]
        half.add_row(setting, *counts, *ratios, f"{mean['gpus_free']:.0f}", f"{mean['nodes_free']:.1f}")
    console.print(half)
    for setting, result in results.items():
        if end := result.get("defragmented"):
            console.print(
                f"{setting}: defrag moved {end['pods_moved']} pods, leaving {end['gpus_in_use']} GPUs in use "
                f"for {end['gpus_needed']} ({end['over_least'] - 1:+.1%})"
            )
        if pods := result.get("full_load", {}).get("pods"):
            full = Table(f"At full load, {setting}", "Pods", "gpufrac holds")
            for scheme, count in pods.items():
                full.add_row(scheme.replace("_", " "), str(count), f"{pods['gpufrac'] / count:.2f}x")
            console.print(full)


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 1000), default=40, help="Each has eight H100s.")
@click.option("--seed", type=int, default=1)
@click.option("--wave", type=click.IntRange(1), default=25, help="How many pods arrive or leave at once.")
@click.option(
    "--turnover", type=click.FloatRange(0), default=0.5, help="Departures for each pod at half load."
)
@click.option(
    "--setting", "settings", type=click.Choice(list(SETTINGS)), multiple=True, default=["default", "none"]
)
@click.option("--defrag", is_flag=True, help="Run `gpufrac defrag --apply` after the half load.")
@click.option("--fill/--no-fill", default=True, help="Fill the fleet at the end.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default="build/packing.json")
def main(
    nodes: int,
    seed: int,
    wave: int,
    turnover: float,
    settings: Sequence[str],
    defrag: bool,
    fill: bool,
    output: Path,
) -> None:
    """Measure packing through the real scheduler. Fails if the default misses a target."""
    plan = Plan(seed, wave, turnover, defrag, fill)
    results: Json = {}
    report = {"nodes": nodes, **asdict(plan), "cores": os.cpu_count(), "target": TARGET, "settings": results}
    output.parent.mkdir(parents=True, exist_ok=True)
    for setting in settings:
        try:
            results[setting] = _measure(setting, nodes, plan, Console(stderr=True, log_path=False))
        except GpufracError as error:
            raise click.ClickException(f"{setting}: {error}") from error
        output.write_text(json.dumps(report, indent=1) + "\n")
    _show(results, Console())
    for stage, target in (("half_load", TARGET), ("defragmented", TARGET_AFTER_DEFRAG)):
        if (reached := results.get("default", {}).get(stage, {}).get("over_least", 0)) > target:
            raise click.ClickException(
                f"missed a target: {reached:.3f} times the least GPUs, against {target}"
            )


if __name__ == "__main__":
    main()
