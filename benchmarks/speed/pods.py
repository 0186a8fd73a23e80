"""What a claim adds to a pod's start, and the hook to a container's. Also how long a resize takes."""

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
from benchmarks.speed import bare_driver
from benchmarks.speed.figures import Figure, beyond, cpu_of_each, milliseconds, p50
from benchmarks.speed.stage import NAMESPACE, TEMPLATE, Stage, pod
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, PODS
from dra_driver.names import DRIVER
from dra_driver.watching import Watcher
from kubelet_plugin.records import Record

_HOOK_CALLS = 300
_SINGLE_ROUNDS = 15
_RESIZES = 20
_BURST, _BURST_ROUNDS = 50, 5


class _Pods:
    """Starts pods that have a claim from a template, or none, and times each from creation to running."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._running: dict[str, float] = {}
        self.watcher = Watcher(
            stage.kube, PODS.path(NAMESPACE), lambda each: each["status"]["phase"], self._note
        )

    def start(self, count: int, template: str | None) -> list[float]:
        created: dict[str, float] = {}

        def create(name: str) -> None:
            body = pod(name, claims=True, template=template) if template else pod(name)
            created[name] = time.monotonic()
            self._stage.kube.create(PODS.path(NAMESPACE), body)

        in_parallel(create, [self._stage.name("pod") for _ in range(count)])
        wait_until(lambda: created.keys() <= self._running.keys(), "the pods to run")
        return [self._running[name] - at for name, at in created.items()]

    def clear(self) -> None:
        self._stage.kube.delete(PODS.path(NAMESPACE))
        wait_until(lambda: not self.watcher.snapshot(), "the pods to go")
        wait_until(lambda: not self._stage.kube.get(CLAIMS.path(NAMESPACE))["items"], "their claims to go")

    def compare(self, count: int, rounds: int, *templates: str | None) -> list[tuple[float, Counter[str]]]:
        """For each template, in turn, the median seconds and all the CPU that was used."""
        seconds: dict[str | None, list[float]] = {each: [] for each in templates}
        cpu = {each: Counter[str]() for each in templates}
        for template in templates * rounds:
            before = self._stage.cpu_profile()
            seconds[template] += self.start(count, template)
            cpu[template] += self._stage.cpu_profile() - before
            self.clear()
        return [(p50(seconds[each]), cpu[each]) for each in templates]

    def _note(self, key: str, old: str | None, new: str | None) -> None:
        if new == "Running":
            self._running[key.partition("/")[2]] = time.monotonic()


def measure(stage: Stage) -> Iterator[Figure]:
    pods = _Pods(stage)
    pods.watcher.start()
    (plain, _), (ours, _) = pods.compare(1, _SINGLE_ROUNDS, None, TEMPLATE)
    yield _over_plain(1, ours, plain)
    with bare_driver.bare_driver(stage):
        yield from _burst(pods)
    pods.start(1, TEMPLATE)
    yield _hook(stage)
    yield _resize(stage, *pods.watcher.snapshot())
    pods.clear()
    pods.watcher.stop()


def _over_plain(count: int, ours: float, plain: float) -> Figure:
    title = f"Pod start p50 over a pod with no claim, {count} at once"
    return Figure(f"pod_start/{count}", title, ours / plain, "x", 1.15, f"{ours:.2f} s over {plain:.2f} s")


def _burst(pods: _Pods) -> Iterator[Figure]:
    """Where the cores are the limit, the CPU that a claim adds is why its pod starts later."""
    compared = pods.compare(_BURST, _BURST_ROUNDS, None, bare_driver.NAME, TEMPLATE)
    (plain, plain_cpu), (bare, bare_cpu), (ours, our_cpu) = compared
    count = _BURST * _BURST_ROUNDS
    yield _over_plain(_BURST, ours, plain)
    title, baseline = "The same for a driver that does no work", f"{bare:.2f} s over {plain:.2f} s"
    profile = f"added {cpu_of_each(beyond(bare_cpu, plain_cpu), count)}"
    yield Figure(f"pod_start_bare/{_BURST}", title, bare / plain, "x", None, baseline, profile)
    title, baseline = "gpufrac over that driver", f"{ours:.2f} s over {bare:.2f} s"
    profile = f"added {cpu_of_each(beyond(our_cpu, bare_cpu), count)}"
    yield Figure(f"pod_start_over_bare/{_BURST}", title, ours / bare, "x", 1.07, baseline, profile)
    added = (our_cpu.total() - plain_cpu.total()) / count
    baseline = (
        f"to {plain_cpu.total() / count:.0f} ms; {bare_cpu.total() / count:.0f} in all with that driver"
    )
    yield Figure("pod_start_cpu", "CPU that a claim adds to a start", added, "ms", None, baseline)


def _resize(stage: Stage, target: str) -> Figure:
    """The whole command, which returns once the driver has read the new limit back."""
    taken = [
        stage.command_seconds("resize", target, f"--request={size}Gi") for size in (8, 4) * (_RESIZES // 2)
    ]
    baseline = f"p50 {p50(taken):.2f} s; {stage.command_seconds('resize', '--help'):.2f} s for --help"
    return Figure("resize", f"gpufrac resize, worst of {_RESIZES}", max(taken), "s", 3, baseline)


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
