"""How soon a pod runs after its victims, on the sandbox's own node with its real kubelet and runtime."""

import time
from collections.abc import Iterator

from benchmarks.fleet import wait_until
from benchmarks.room.workloads import priority_class
from benchmarks.speed.figures import Figure, p50
from benchmarks.speed.stage import NAMESPACE, Stage, pod
from dra_driver.kube import PODS, Json
from dra_driver.names import Mode
from dra_driver.watching import Watcher
from sandbox.settings import Settings

SETTINGS = Settings(gpus="h100=1", controller_replicas=2)
COUNT = 20


def measure(stage: Stage, seed: int, count: int) -> Iterator[Figure]:
    """Every other pod needs the GPU in the other mode.

    The clock starts at the last eviction, since a victim's object goes only a while after it has ended.
    """
    running: dict[str, float] = {}
    evicted: dict[str, float] = {}
    gone: set[str] = set()

    def note(key: str, old: Json | None, new: Json | None) -> None:
        name = key.partition("/")[2]
        if not new:
            gone.add(name)
        elif "deletionTimestamp" in new["metadata"]:
            evicted.setdefault(name, time.monotonic())
        elif new["status"]["phase"] == "Running":
            running.setdefault(name, time.monotonic())

    def run(size: str, mode: Mode, priority: int, pods: int = 1) -> list[str]:
        names = [stage.name("pod") for _ in range(pods)]
        annotations = {
            "nvidia.com/container.main.gpu-memory.request": size,
            "nvidia.com/container.main.gpu-compute.mode": str(mode),
        }
        for name in names:
            manifest = pod(
                name,
                annotations=annotations,
                priorityClassName=priority_class(stage.kube, priority, evicts=True),
            )
            stage.kube.create(PODS.path(NAMESPACE), manifest)
        wait_until(lambda: running.keys() >= set(names), f"{names} to run")
        return names

    watcher = Watcher(stage.kube, PODS.path(NAMESPACE), lambda each: each, note)
    watcher.start()
    after_victims, in_all = [], []
    for number in range(count):
        victims, created = run("36Gi", Mode.TIME_SLICING, 0, pods=2), time.monotonic()
        [urgent] = run("60Gi", Mode.SM_SHARING if (number + seed) % 2 else Mode.TIME_SLICING, 100)
        stage.kube.delete(PODS.path(NAMESPACE, urgent))
        wait_until(lambda: gone == running.keys(), "the pods to go")
        after_victims.append(running[urgent] - max(evicted[each] for each in victims))
        in_all.append(running[urgent] - created)
    watcher.stop()
    baseline = f"p50 {p50(after_victims):.2f} s of {count}; from its creation, p50 {p50(in_all):.2f} s"
    yield Figure("start", "Last eviction to pod running, worst", max(after_victims), "s", 5, baseline)
