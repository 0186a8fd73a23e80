"""Prepare over gRPC, with claims on the real API server and the floor sampled between the calls."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.speed.figures import Figure, milliseconds, p50, p99
from benchmarks.speed.floor import floor
from benchmarks.speed.stage import NAMESPACE, Stage
from dra_driver.kube import CLAIMS
from dra_driver.names import Mode
from kubelet_plugin.rpc import dra_pb2
from sandbox.settings import DRIVER_ROOT

_CALLS = 200
_WARM_UP = 10
_TARGETS = {0: 1.25, 100: 1.35, 380: 1.35}
# Lets the API server finish with the last call, as it would have between two pods.
_PAUSE = 0.02


def measure(stage: Stage) -> Iterator[Figure]:
    with floor(stage.kube) as floor_once:
        yield from _time_slicing(stage, floor_once)
        yield _sm_sharing(stage, floor_once)


def _time_slicing(stage: Stage, floor_once: Callable[[str], None]) -> Iterator[Figure]:
    # The others fill the GPUs in turn, which leaves the last with room for the claim that is timed.
    gpus, tails = itertools.cycle(stage.gpus), []
    others: list[dra_pb2.Claim] = []
    for count, target in _TARGETS.items():
        added = stage.allocate(list(itertools.islice(gpus, count - len(others))))
        for claim in added:
            stage.prepare(claim)
        others += added
        prepares, floors = _sample(stage, floor_once, Mode.TIME_SLICING)
        baseline = f"{p50(prepares):.2f} ms over {p50(floors):.2f} ms"
        title = f"Prepare p50 over the floor, {count} other shares"
        yield Figure(f"prepare_over_floor/{count}", title, p50(prepares) / p50(floors), "x", target, baseline)
        tails.append((p99(prepares) / p50(prepares), p99(floors) / p50(floors)))
    baseline = f"the floor's own: {max(tails)[1]:.2f}x"
    yield Figure(
        "prepare_p99_over_p50", "Prepare p99 over its p50, worst row", max(tails)[0], "x", 3, baseline
    )
    stage.unprepare(*others)
    stage.delete_claims()


def _sm_sharing(stage: Stage, floor_once: Callable[[str], None]) -> Figure:
    prepares, floors = _sample(stage, floor_once, Mode.SM_SHARING)
    commands = _mps_commands(stage)
    stage.delete_claims()
    baseline = f"{p50(prepares):.2f} ms, less {commands:.2f} ms of commands, over {p50(floors):.2f} ms"
    title = "sm-sharing prepare beyond MPS, over the floor"
    return Figure("sm_sharing_over_floor", title, (p50(prepares) - commands) / p50(floors), "x", 2, baseline)


def _sample(stage: Stage, floor_once: Callable[[str], None], mode: Mode) -> tuple[list[float], list[float]]:
    claims: list[dra_pb2.Claim] = stage.allocate([stage.gpus[-1]] * (_CALLS + _WARM_UP), mode)
    time.sleep(3)
    prepares, floors = [], []
    for claim in claims:
        floors.append(milliseconds(partial(floor_once, CLAIMS.path(NAMESPACE, claim.name))))
        time.sleep(_PAUSE)
        prepares.append(milliseconds(partial(stage.prepare, claim)))
        time.sleep(_PAUSE)
        stage.unprepare(claim)
        time.sleep(_PAUSE)
    for claim in claims:
        stage.kube.delete(CLAIMS.path(NAMESPACE, claim.name))
    return prepares[_WARM_UP:], floors[_WARM_UP:]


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
