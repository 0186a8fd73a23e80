"""Prepare over gRPC, with claims on the real API server and the floor sampled between the calls."""

import itertools
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.speed.figures import Figure, milliseconds, p50, p99
from benchmarks.speed.floor import Floor, floor
from benchmarks.speed.plugin_socket import PluginSocket
from benchmarks.speed.stage import NAMESPACE, Stage
from dra_driver.kube import CLAIMS
from dra_driver.names import Mode
from kubelet_plugin.rpc import dra_pb2
from sandbox.settings import DRIVER_ROOT

_CALLS = 200
WARM_UP = 10
_TARGETS = {0: 1.25, 100: 1.35, 380: 1.35}
# Lets the API server finish with the last call, as it would have between two pods.
PAUSE = 0.02


def measure(stage: Stage) -> Iterator[Figure]:
    with floor(stage) as least:
        yield from _time_slicing(stage, least)
        yield _sm_sharing(stage, least)


def time_prepare(plugin: PluginSocket, claim: dra_pb2.Claim) -> float:
    """Milliseconds for one prepare, which is then undone."""
    taken = milliseconds(partial(plugin.prepare, claim))
    time.sleep(PAUSE)
    plugin.unprepare(claim)
    time.sleep(PAUSE)
    return taken


def over_unsynced_floor(key: str, others: int, prepares: list[float], floors: list[float]) -> Figure:
    title = f"Prepare p50 over the floor with no fsync, {others} others"
    baseline = f"{p50(prepares):.2f} ms over {p50(floors):.2f} ms"
    return Figure(f"{key}/{others}", title, p50(prepares) / p50(floors), "x", None, baseline)


def _time_slicing(stage: Stage, least: Floor) -> Iterator[Figure]:
    # The others fill the GPUs in turn, which leaves the last with room for the claim that is timed.
    gpus, tails = itertools.cycle(stage.gpus), []
    others: list[dra_pb2.Claim] = []
    for count, target in _TARGETS.items():
        added = stage.allocate(list(itertools.islice(gpus, count - len(others))))
        for claim in added:
            stage.prepare(claim)
        others += added
        prepares, floors, unsynced = _sample(stage, least, Mode.TIME_SLICING)
        baseline = f"{p50(prepares):.2f} ms over {p50(floors):.2f} ms"
        title = f"Prepare p50 over the floor, {count} other shares"
        yield Figure(f"prepare_over_floor/{count}", title, p50(prepares) / p50(floors), "x", target, baseline)
        yield over_unsynced_floor("prepare_over_unsynced_floor", count, prepares, unsynced)
        tails.append((p99(prepares) / p50(prepares), p99(floors) / p50(floors)))
    baseline = f"the floor's own: {max(tails)[1]:.2f}x"
    yield Figure(
        "prepare_p99_over_p50", "Prepare p99 over its p50, worst row", max(tails)[0], "x", 3, baseline
    )
    stage.unprepare(*others)
    stage.delete_claims()


def _sm_sharing(stage: Stage, least: Floor) -> Figure:
    prepares, floors, _ = _sample(stage, least, Mode.SM_SHARING)
    commands = _mps_commands(stage)
    stage.delete_claims()
    baseline = f"{p50(prepares):.2f} ms, less {commands:.2f} ms of commands, over {p50(floors):.2f} ms"
    title = "sm-sharing prepare beyond MPS, over the floor"
    return Figure("sm_sharing_over_floor", title, (p50(prepares) - commands) / p50(floors), "x", 2, baseline)


def _sample(stage: Stage, least: Floor, mode: Mode) -> tuple[list[float], list[float], list[float]]:
    claims: list[dra_pb2.Claim] = stage.allocate([stage.gpus[-1]] * (_CALLS + WARM_UP), mode)
    time.sleep(3)
    prepares, floors, unsynced = [], [], []
    for claim in claims:
        path = CLAIMS.path(NAMESPACE, claim.name)
        floors.append(milliseconds(partial(least.synced, path)))
        time.sleep(PAUSE)
        unsynced.append(milliseconds(partial(least.unsynced, path)))
        time.sleep(PAUSE)
        prepares.append(time_prepare(stage.plugin, claim))
    for claim in claims:
        stage.kube.delete(CLAIMS.path(NAMESPACE, claim.name))
    return prepares[WARM_UP:], floors[WARM_UP:], unsynced[WARM_UP:]


def _mps_commands(stage: Stage) -> float:
    """Milliseconds for the two commands that prepare runs, from a shell on the node."""
    rounds = 100
    script = f"""
        export CUDA_MPS_PIPE_DIRECTORY=/run/gpufrac/mps/pipe PATH={DRIVER_ROOT}/usr/bin:$PATH
        export CUDA_MPS_PROTOCOL_VERSION=3
        nvidia-cuda-mps-control server create bench --uid=0; sleep 1
        started=$(date +%s%N)
        for n in $(seq {rounds}); do
            nvidia-cuda-mps-control server list
            nvidia-cuda-mps-control namespace create n$n --server=bench
        done > /dev/null
        echo $(($(date +%s%N) - started))
        nvidia-cuda-mps-control server delete bench > /dev/null
    """
    (holder,) = stage.allocate(stage.gpus[-1:], Mode.SM_SHARING)
    stage.prepare(holder)
    done = stage.sandbox.run(["flock", "/run/gpufrac/mps/lock", "sh", "-ec", script], check=True)
    stage.unprepare(holder)
    return int(done.stdout.split()[-1]) / rounds / 1e6
