"""What a claim adds to a pod's start, and the hook to a container's."""

import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.fleet import in_parallel, wait_until
from benchmarks.speed.figures import Figure, cpu_of_each, milliseconds, p50
from benchmarks.speed.footprint import idle_cpu_percent
from benchmarks.speed.stage import NAMESPACE, Stage, pod
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, PODS
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher
from kubelet_plugin.records import Record

_HOOK_CALLS = 300
# Pods at once, and rounds of each kind.
_BATCHES = {1: 15, 50: 3}


def measure(stage: Stage) -> Iterator[Figure]:
    running: dict[str, float] = {}

    def note(key: str, old: str | None, new: str | None) -> None:
        if new == "Running":
            running[key.partition("/")[2]] = time.monotonic()

    watcher = Watcher(stage.kube, PODS.path(NAMESPACE), lambda each: each["status"]["phase"], note)
    watcher.start()

    def start(count: int, claims: bool) -> list[float]:
        created: dict[str, float] = {}

        def create(name: str) -> None:
            created[name] = time.monotonic()
            stage.kube.create(PODS.path(NAMESPACE), pod(name, claims=claims))

        in_parallel(create, [stage.name("pod") for _ in range(count)])
        wait_until(lambda: created.keys() <= running.keys(), "the pods to run")
        return [running[name] - at for name, at in created.items()]

    def clear() -> None:
        stage.kube.delete(PODS.path(NAMESPACE))
        wait_until(lambda: not watcher.snapshot(), "the pods to go")
        wait_until(lambda: not stage.kube.get(CLAIMS.path(NAMESPACE))["items"], "their claims to go")

    for count, rounds in _BATCHES.items():
        seconds: dict[bool, list[float]] = {False: [], True: []}
        cpu = {False: Counter[str](), True: Counter[str]()}
        for claims in [False, True] * rounds:
            before = stage.cpu_profile()
            seconds[claims] += start(count, claims)
            cpu[claims] += stage.cpu_profile() - before
            clear()
        ours, plain = p50(seconds[True]), p50(seconds[False])
        title = f"Pod start p50 over a pod with no claim, {count} at once"
        yield Figure(f"pod_start/{count}", title, ours / plain, "x", 1.15, f"{ours:.2f} s over {plain:.2f} s")
    yield _added_cpu(cpu[False], cpu[True], count * rounds)
    start(count, claims=True)
    time.sleep(10)
    percent, title = idle_cpu_percent(stage), f"Plugin CPU, of one core, watching {count} containers"
    yield Figure("watching_cpu", title, percent, "%", None, "each limit is read every 5 s")
    clear()
    start(1, claims=True)
    yield _hook(stage)
    clear()
    watcher.stop()


def _added_cpu(plain: Counter[str], claiming: Counter[str], pods: int) -> Figure:
    """Where the cores are the limit, this is why a pod with a claim starts later."""
    added = claiming - plain
    title, baseline = "CPU that a claim adds to a start", f"to {plain.total() / pods:.0f} ms"
    return Figure(
        "pod_start_cpu", title, added.total() / pods, "ms", None, baseline, cpu_of_each(added, pods)
    )


def _hook(stage: Stage) -> Figure:
    """Calls the hook again for a container that runs, which does all that its first call did."""
    (path,) = stage.sandbox.path("/run/gpufrac/claims").glob("*.json")
    record = Record.model_validate_json(path.read_bytes())
    container = record.holders[0]
    pid = int(stage.sandbox.run(["cat", container.cgroup / "cgroup.procs"], check=True).stdout.split()[0])
    hook = [
        str(stage.sandbox.path(f"/var/lib/kubelet/plugins/{DRIVER}/gpufrac-hook")),
        *(str(stage.sandbox.path("/run/gpufrac/hook.sock")), "30", record.uid, "0"),
    ]
    with tempfile.TemporaryDirectory() as directory:
        state, empty = Path(directory, "state"), f"{directory}/empty"
        state.write_text(json.dumps({"id": container.id, "pid": pid}))
        compiler = ["cc", "-static", "-Os", "-s", "-xc", "-o", empty, "-"]
        subprocess.run(compiler, input=b"int main(void) { return 0; }", check=True)
        hooks: list[float] = []
        empties: list[float] = []
        before = stage.cpu_profile()
        for _ in range(_HOOK_CALLS):
            for samples, command in ((hooks, hook), (empties, [empty])):
                time.sleep(0.005)
                samples.append(milliseconds(partial(_run, command, state)))
    baseline = f"{p50(hooks):.2f} ms against {p50(empties):.2f} ms"
    profile = cpu_of_each(stage.cpu_profile() - before, _HOOK_CALLS)
    title, added = "Hook p50 beyond an empty static program", p50(hooks) - p50(empties)
    return Figure("hook_added", title, added, "ms", 3, baseline, profile)


def _run(command: list[str], stdin: Path) -> None:
    pid = os.posix_spawn(
        command[0], command, {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, stdin, os.O_RDONLY, 0)]
    )
    if os.waitpid(pid, 0)[1]:
        raise GpufracError(f"{command[0]} failed")
