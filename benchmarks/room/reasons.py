"""What it costs to tell 1,000 waiting pods why they wait, and how soon one is told."""

import random
import time
from collections.abc import Callable, Iterator

from benchmarks.fleet import Fleet, fleet_pod, in_parallel, like_nodes, wait_until
from benchmarks.speed.figures import Figure, p50
from benchmarks.speed.scale import wait_until_quiet
from benchmarks.speed.stage import NAMESPACE, Stage
from dra_driver.kube import EVENTS, NAMESPACES, PODS, Json
from dra_driver.waiting.notices import EVENT, read_notice
from dra_driver.watching import Watcher
from sandbox.settings import Settings

# Without the planner's own turns, the controller has nothing else to do for a pod that waits.
SETTINGS = Settings(gpus="h100=1", args={"controller": ["--preemption=off"]})
COUNT = 1000

_NODES, _SIZES, _NEWCOMERS = 25, 20, 10
_SECONDS = 60


def measure(stage: Stage, seed: int, count: int) -> Iterator[Figure]:
    kube, rng = stage.kube, random.Random(seed)
    stage.sandbox.stop("node")
    refused_at: dict[str, float] = {}
    told_at: dict[str, float] = {}
    Watcher(kube, PODS.path(NAMESPACE), lambda pod: _note_refusal(pod, refused_at)).start()
    Watcher(
        kube, EVENTS.path(), lambda event: _note_reason(event, told_at), fieldSelector=f"reason={EVENT}"
    ).start()

    def create(gib: int) -> str:
        pod = fleet_pod(stage.name("pod"), {"gpu-memory": str(gib * 1024)})
        return str(kube.create(PODS.path(NAMESPACE), pod)["metadata"]["uid"])

    with Fleet(kube, like_nodes(_NODES), tidy=False):
        in_parallel(create, [70] * _NODES * 8)
        wait_until(
            lambda: not any(kube.items(PODS.path(NAMESPACE), fieldSelector="spec.nodeName=")), "full GPUs"
        )
        wait_until_quiet(stage)
        calm, calm_changing = _cost(stage, _rest)[0], _cost(stage, lambda: _change(stage))[0]

        sizes, waiting = [10 + 3 * rng.randrange(_SIZES) for _ in range(count)], set()
        in_parallel(lambda gib: waiting.add(create(gib)), sizes)
        wait_until(lambda: waiting <= told_at.keys(), "every pod's reason", timeout=1800)
        delays = [told_at[uid] - refused_at[uid] for uid in waiting]
        title = f"Reason after the refusal, worst of {count:,} at once"
        yield Figure("burst", title, max(delays), "s", None, f"p50 {p50(delays):.1f} s")
        wait_until_quiet(stage)

        for key, work, baseline in (
            ("still", _rest, calm),
            ("changing", lambda: _change(stage), calm_changing),
        ):
            cpu, writes = _cost(stage, work)
            yield Figure(
                key,
                f"CPU for the reasons, cluster {key}",
                cpu - baseline,
                "%",
                5,
                f"{cpu:.1f}% of a core, less {baseline:.1f}% with nobody waiting",
            )
            yield Figure(f"{key}_writes", f"Events written in those {_SECONDS} s", writes, "", 0, "")

        delays = []
        for more in range(_NEWCOMERS):
            uid = create(71 + more % 7)
            wait_until(lambda: uid in told_at and uid in refused_at, "the new pod's reason", timeout=600)  # noqa: B023
            delays.append(told_at[uid] - refused_at[uid])
        title = f"One more pod's reason, worst of {_NEWCOMERS}"
        yield Figure("new", title, max(delays), "s", 5, f"p50 {p50(delays):.1f} s")


def _note_refusal(pod: Json, refused_at: dict[str, float]) -> None:
    if any(each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", ())):
        refused_at.setdefault(pod["metadata"]["uid"], time.monotonic())


def _note_reason(event: Json, told_at: dict[str, float]) -> None:
    if notice := read_notice(event):
        told_at.setdefault(notice.pod_uid, time.monotonic())


def _rest() -> None:
    time.sleep(0.2)


def _change(stage: Stage) -> None:
    """Changes no reason, which the controller can learn only by working them all out again."""
    stage.kube.patch(NAMESPACES.path(name=NAMESPACE), {"metadata": {"labels": {"n": stage.name("n")}}})
    _rest()


def _cost(stage: Stage, meanwhile: Callable[[], None]) -> tuple[float, float]:
    """The controller's percent of a core, and the events that it wrote."""

    def written() -> float:
        (address,) = stage.sandbox.settings.controllers.values()
        lines = stage.sandbox.http_get(f"http://{address}:9411/metrics").text.splitlines()
        return next(
            float(each.split()[1]) for each in lines if each.startswith("gpufrac_waiting_events_total")
        )

    writes, cpu, began = written(), stage.cpu_seconds("controller-0"), time.monotonic()
    while time.monotonic() - began < _SECONDS:
        meanwhile()
    return (stage.cpu_seconds("controller-0") - cpu) / (time.monotonic() - began) * 100, written() - writes
