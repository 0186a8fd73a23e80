"""How much of a production cluster's GPUs gets allocated: `python -m benchmarks.trace DIR`.

The method is that of Weng et al., "Beware of Fragmentation", USENIX ATC 2023, with the real scheduler in
place of their simulator. Each pod is offered once, none leaves, and one that finds no room is dropped.
"""

import json
import os
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from benchmarks.connection import SandboxKube
from benchmarks.fleet import Fleet, FleetNode, fleet_pod, replica_set, wait_until
from benchmarks.settings import SETTINGS, control_plane
from benchmarks.tenants import Tenants
from benchmarks.trace_files import WHOLE, TraceNode, TracePod, draw, read_nodes, read_pods
from controller.translation import keys
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, Json, Kube
from dra_driver.names import DEFAULT_NAMESPACE
from dra_driver.sizes import MIB

# Means of the ten seeds in the authors' result file, for the default list on all nodes, with no taint.
PUBLISHED = {"FGD": 0.954, "BestFit": 0.931, "Random": 0.875}
_PUBLISHED_IN = 'Weng et al., "Beware of Fragmentation", USENIX ATC 2023'
_MODEL = "gpufrac.invalid/model"
_LARGE_POD_GPUS = 8
# How long the controller gets to begin a plan for a refused pod.
_PATIENCE_SECONDS = 1.5
# How far the default may fall below `none`, by whether the nodes are tainted.
_MOST_LOSS = {False: 0.01, True: 0.0}


@dataclass(frozen=True)
class Outcome:
    """Each float is a part of all GPUs."""

    gpus: int
    pods_offered: int
    allocated_at_full_load: float
    allocated: float
    untouched: float
    # What had been asked for when the first pod of eight GPUs was refused that an empty node could hold.
    load_at_large_refusal: float | None
    # Of those that were placed. One that is moved twice counts once.
    pods_moved: int


class Movable:
    """Gives each placed pod a ReplicaSet, and lets a refused one wait for `--defragment`."""

    def __init__(self, kube: Kube, tenants: Tenants) -> None:
        self._kube, self._tenants = kube, tenants
        self._ownerless: list[Json] = []

    def still_refused(self, manifests: Mapping[str, Json], refused: Collection[str]) -> set[str]:
        """`manifests` are those of a wave's pods that ask for a GPU."""
        self._ownerless += [each for name, each in manifests.items() if name not in refused]
        if waiting := manifests.keys() & refused:
            self._tenants.have_adopted(list(map(replica_set, self._ownerless)))
            wait_until(self._is_at_rest, "the controller's moves", timeout=900)
            self._ownerless = [manifests[name] for name in waiting if self._tenants.is_bound(name)]
        return {name for name in refused if not self._tenants.is_bound(name)}

    def _is_at_rest(self) -> bool:
        for _ in range(5):
            time.sleep(_PATIENCE_SECONDS / 5)
            if any(True for _ in self._kube.items(CLAIMS.path(DEFAULT_NAMESPACE))):
                return False
        return True


def fleet_nodes(nodes: Sequence[TraceNode], tainted: bool) -> list[FleetNode]:
    """The trace has no GPU's size, and a share is a part of any GPU, so all are H100s."""
    return [
        FleetNode(
            f"fleet-{number:04}",
            f"h100={node.gpus}",
            labels={_MODEL: node.model},
            allocatable={"cpu": f"{node.cpu_milli}m", "memory": f"{node.memory_mib}Mi"},
            tainted=tainted,
        )
        for number, node in enumerate(nodes)
    ]


def replay(
    fleet: Fleet,
    tenants: Tenants,
    nodes: Sequence[TraceNode],
    pods: Sequence[TracePod],
    wave: int,
    movable: Movable | None = None,
) -> Outcome:
    (size,) = {offer.capacity for offers in fleet.offers.values() for offer in offers.values()}
    gpus = sum(node.gpus for node in nodes)

    def allocated() -> float:
        return sum(share.memory for share in tenants.settled_shares()) / (gpus * size)

    asked, at_full_load, large_refusal = 0, None, None
    for start in range(0, len(pods), wave):
        coming = {f"pod-{start + offset}": pod for offset, pod in enumerate(pods[start : start + wave])}
        manifests = {name: _manifest(name, pod, size) for name, pod in coming.items()}
        refused = tenants.add(list(manifests.values()))
        if movable:
            with_gpus = {name: manifests[name] for name, pod in coming.items() if pod.gpus}
            refused = movable.still_refused(with_gpus, refused)
        tenants.remove(refused)
        for name, pod in coming.items():
            asked += pod.demand
            if name in refused and pod.gpus >= _LARGE_POD_GPUS and any(map(pod.fits_empty, nodes)):
                large_refusal = large_refusal or asked / (gpus * WHOLE)
        if at_full_load is None and asked >= gpus * WHOLE:
            at_full_load = allocated()
    end = allocated()
    if over_booked := tenants.over_booked():
        raise GpufracError(f"the guard let {min(over_booked)} onto a GPU that had no room for it")
    untouched = 1 - len({(each.node, each.gpu) for each in tenants.settled_shares()}) / gpus
    moved = {each.pod for each in tenants.settled_shares()} - {f"pod-{at}" for at in range(len(pods))}
    return Outcome(gpus, len(pods), at_full_load or end, end, untouched, large_refusal, len(moved))


def _manifest(name: str, pod: TracePod, gpu_size: int) -> Json:
    annotations = {}
    if pod.gpus and pod.gpu_milli < WHOLE:
        annotations = {keys.SIZE: str(gpu_size // MIB * pod.gpu_milli // WHOLE), keys.DEVICES: str(pod.gpus)}
    requests = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.memory_mib}Mi"}
    manifest = fleet_pod(name, annotations, labels={"workload": name}, requests=requests)
    if pod.gpu_milli == WHOLE:
        manifest["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": str(pod.gpus)}
    if pod.models:
        term = {"matchExpressions": [{"key": _MODEL, "operator": "In", "values": list(pod.models)}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        manifest["spec"]["affinity"] = {"nodeAffinity": required}
    return manifest


def _measure(
    setting: str, nodes: Sequence[TraceNode], pods: Sequence[TracePod], tainted: bool, wave: int
) -> Json:
    started = time.monotonic()
    with (
        control_plane([*SETTINGS[setting], "--translate-whole-gpus"]) as sandbox,
        Fleet(kube := SandboxKube(sandbox), fleet_nodes(nodes, tainted), tidy=False) as fleet,
        Tenants(kube, fleet, "trace", tidy=False) as tenants,
    ):
        movable = Movable(kube, tenants) if "--defragment" in SETTINGS[setting] else None
        offered = [pod for pod in pods if pod.gpus or not tainted]
        outcome = replay(fleet, tenants, nodes, offered, wave, movable)
        version = kube.get("/version")["gitVersion"]
    return asdict(outcome) | {"kubernetes": version, "seconds": round(time.monotonic() - started)}


def _mean(runs: Sequence[Json], figure: str = "allocated") -> float:
    return statistics.fmean(run[figure] for run in runs)


def _show(results: dict[str, list[Json]], console: Console) -> None:
    def each(runs: Sequence[Json], figure: str, form: Callable[[float], str]) -> str:
        return ", ".join("never" if run[figure] is None else form(run[figure]) for run in runs)

    table = Table("GPUs allocated", "At 100% load", "At 130%", "By seed", "Eight GPUs first refused at")
    for setting, runs in results.items():
        table.add_row(
            setting,
            f"{_mean(runs, 'allocated_at_full_load'):.1%}",
            f"{_mean(runs):.1%}",
            each(runs, "allocated", "{:.1%}".format),
            each(runs, "load_at_large_refusal", "{:.0%}".format),
        )
    console.print(table)
    for setting, runs in results.items():
        if moved := _mean(runs, "pods_moved"):
            console.print(
                f"{setting} moved {moved:.0f} of the {_mean(runs, 'pods_offered'):.0f} pods offered."
            )
    published = ", ".join(f"{policy} {ratio:.1%}" for policy, ratio in PUBLISHED.items())
    console.print(f"Published for the default list on all nodes, untainted: {published} ({_PUBLISHED_IN}).")


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--list", "pod_list", default="default", help="Reads openb_pod_list_LIST.csv.")
@click.option("--nodes", type=click.IntRange(0), default=120, help="How many to draw, or 0 for all.")
@click.option("--tainted", is_flag=True, help="Taint the nodes, which keeps pods without a GPU off them.")
@click.option("--seed", "seeds", type=int, multiple=True, default=[42, 43, 44], help="Repeatable.")
@click.option("--wave", type=click.IntRange(1), default=8, help="How many pods arrive at once.")
@click.option(
    "--setting", "settings", type=click.Choice(list(SETTINGS)), multiple=True, default=["default", "none"]
)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default="build/trace.json")
def main(
    folder: Path,
    pod_list: str,
    nodes: int,
    tainted: bool,
    seeds: Sequence[int],
    wave: int,
    settings: Sequence[str],
    output: Path,
) -> None:
    """Replay Alibaba's cluster-trace-gpu-v2023, whose CSV files are in FOLDER, through the real scheduler.

    Fails if the default allocates less than `--placement none`: by over a point, or at all with --tainted.
    """
    log = Console(stderr=True, log_path=False)
    results: dict[str, list[Json]] = {setting: [] for setting in settings}
    plan = {"list": pod_list, "tainted": tainted, "seeds": seeds, "wave": wave, "cores": os.cpu_count()}
    try:
        all_nodes, all_pods = read_nodes(folder), read_pods(folder, pod_list)
        if nodes > len(all_nodes):
            raise GpufracError(f"the trace has only {len(all_nodes)} nodes: use --nodes=0 for all of them")
        output.parent.mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            chance = random.Random(seed)
            sample = chance.sample(all_nodes, nodes or len(all_nodes))
            pods = draw(all_pods, sum(node.gpus for node in sample), chance)
            for setting, runs in results.items():
                runs.append(run := _measure(setting, sample, pods, tainted, wave))
                log.log(f"seed {seed}, {setting}: {run['allocated']:.1%} of {run['gpus']} GPUs")
                report = plan | {"nodes": len(sample), "published": PUBLISHED, "settings": results}
                output.write_text(json.dumps(report, indent=1) + "\n")
    except GpufracError as error:
        raise click.ClickException(str(error)) from error
    _show(results, Console())
    if {"default", "none"} <= results.keys():
        loss = _mean(results["none"]) - _mean(results["default"])
        if loss > _MOST_LOSS[tainted]:
            raise click.ClickException(f"the default is {100 * loss:.1f} points below --placement none")


if __name__ == "__main__":
    main()
