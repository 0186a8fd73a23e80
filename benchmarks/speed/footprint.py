"""What the plugin costs a node: time to start, CPU and API writes when idle, and memory."""

import itertools
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.fleet import in_parallel, wait_until
from benchmarks.speed.figures import Figure, milliseconds, p50
from benchmarks.speed.stage import NAMESPACE, Stage
from dra_driver.devices import PublishedGpu
from dra_driver.kube import CLAIMS, SLICES
from dra_driver.watching import Watcher

_STARTS = 5
_IDLE_SECONDS = 60
_CHURNED = 10_000
_WRITE = re.compile(
    r'^apiserver_request_total\{.*resource="(?:resourceslices|resourceclaims|events)".*'
    r'verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)$',
    re.MULTILINE,
)


def measure(stage: Stage) -> Iterator[Figure]:
    starts = [_start(stage) for _ in range(_STARTS)]
    stage.connect()
    importing = [sys.executable, "-c", "import grpc, kubernetes, pydantic"]
    libraries = p50([milliseconds(partial(subprocess.run, importing, check=True)) for _ in starts]) / 1000
    baseline = f"{libraries:.2f} s to import gRPC, pydantic and the Kubernetes client"
    yield Figure("plugin_start", "Plugin start to slices visible, p50", p50(starts), "s", 1.5, baseline)
    empty = stage.resident_mib("plugin")

    claims = stage.allocate(list(itertools.islice(itertools.cycle(stage.gpus), 380)))
    for claim in claims:
        stage.prepare(claim)
    yield from _idle(stage)
    full = stage.resident_mib("plugin")
    yield Figure(
        "plugin_memory/380", "Plugin memory with 380 shares", full, "MiB", 80, f"{empty:.1f} MiB empty"
    )
    stage.unprepare(*claims)
    stage.delete_claims()

    def come_and_go(gpu: PublishedGpu) -> None:
        claim = stage.commit(stage.unallocated(gpu))
        stage.prepare(claim)
        stage.unprepare(claim)
        stage.kube.delete(CLAIMS.path(NAMESPACE, claim.name))

    # One claim stays on each GPU, or every other would change the GPU's mode and slice.
    stage.allocate(stage.gpus)
    readings = []
    for _ in range(2):
        in_parallel(come_and_go, stage.gpus * (_CHURNED // 2 // len(stage.gpus)))
        readings.append(stage.resident_mib("plugin"))
    stage.delete_claims()
    title = f"Plugin memory after {_CHURNED:,} claims"
    yield Figure("plugin_memory/churned", title, readings[1], "MiB", 80, f"{readings[0]:.1f} MiB half-way")


def _start(stage: Stage) -> float:
    stage.sandbox.stop("plugin")
    stage.kube.delete(SLICES.path())
    seen: list[float] = []
    watcher = Watcher(stage.kube, SLICES.path(), lambda _: True, lambda *_: seen.append(time.monotonic()))
    watcher.start()
    watcher.synced.wait()
    started = time.monotonic()
    stage.sandbox.start("plugin")
    wait_until(lambda: len(seen) == len(stage.gpus), "the slices")
    watcher.stop()
    return seen[-1] - started


def idle_cpu_percent(stage: Stage) -> float:
    before = stage.cpu_seconds("plugin")
    time.sleep(_IDLE_SECONDS)
    return (stage.cpu_seconds("plugin") - before) / _IDLE_SECONDS * 100


def api_writes(stage: Stage) -> float:
    return sum(map(float, _WRITE.findall(stage.kube.read("/metrics").decode())))


def _idle(stage: Stage) -> Iterator[Figure]:
    time.sleep(15)  # For the claims' statuses to be written.
    written, percent = api_writes(stage), idle_cpu_percent(stage)
    baseline = f"380 shares, {_IDLE_SECONDS} s"
    yield Figure("idle_cpu", "Plugin idle CPU, of one core", percent, "%", 0.5, baseline)
    yield Figure(
        "idle_writes", "API writes when idle", api_writes(stage) - written, "", 0, f"{written:.0f} before"
    )
