"""What the webhooks add to creating a pod and to allocating a claim, as an API client sees it."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.speed.figures import Figure, cpu_of_each, milliseconds, p50, p99
from benchmarks.speed.stage import NAMESPACE, Stage, pod
from dra_driver.kube import CLAIMS, LEASES, PODS
from dra_driver.names import DRIVER

_CALLS = 500
_PAUSE = 0.01


def measure(stage: Stage) -> Iterator[Figure]:
    before = stage.cpu_profile()
    annotated, plain = pod_creations(stage, _CALLS)
    profile = _controller_cpu(stage, before)
    baseline = (
        f"{p99(annotated):.1f} ms against {p99(plain):.1f} ms; p50 adds {p50(annotated) - p50(plain):.1f}"
    )
    yield Figure(
        "translation_added",
        "Annotated pod, added p99",
        p99(annotated) - p99(plain),
        "ms",
        10,
        baseline,
        profile,
    )

    before = stage.cpu_profile()
    first, plain = pod_creations(stage, _CALLS, all_differ=True)
    yield Figure(
        "first_translation_added",
        "A workload's first pod, added p50",
        p50(first) - p50(plain),
        "ms",
        15,
        f"{p50(first):.1f} ms against {p50(plain):.1f} ms",
        _controller_cpu(stage, before),
    )

    before = stage.cpu_profile()
    guarded, foreign, leases = _allocations(stage)
    added = p99(guarded) - p99(foreign) - p99(leases)
    baseline = (
        f"{p99(guarded):.1f} ms against {p99(foreign):.1f} unguarded and {p99(leases):.1f} for a Lease; "
        f"p50 adds {p50(guarded) - p50(foreign) - p50(leases):.1f}"
    )
    yield Figure(
        "guard_added",
        "Guard p99 beyond its Lease write",
        added,
        "ms",
        10,
        baseline,
        _controller_cpu(stage, before),
    )


def _controller_cpu(stage: Stage, before: Counter[str]) -> str:
    """The other components' time is mostly for the baseline's requests and for clearing up."""
    return cpu_of_each(Counter(controller=(stage.cpu_profile() - before)["controller-0"]), _CALLS)


def pod_creations(stage: Stage, calls: int, *, all_differ: bool = False) -> tuple[list[float], list[float]]:
    """Milliseconds for annotated and plain pods, in turn. A gate keeps them from the scheduler.

    With `all_differ` each has a size of its own, so it is translated afresh and needs a new template.
    """
    annotated: list[float] = []
    plain: list[float] = []
    for call in range(calls + 1):
        fraction = {"gpu-memory": str(1024 + call)} if all_differ else {"gpu-fraction": "0.25"}
        for samples, annotations in ((annotated, fraction), (plain, {})):
            name = stage.name("pod")
            body = pod(name, annotations=annotations, schedulingGates=[{"name": "gpufrac.invalid/bench"}])
            time.sleep(_PAUSE)
            samples.append(milliseconds(partial(stage.kube.create, PODS.path(NAMESPACE), body)))
            time.sleep(_PAUSE)
            stage.kube.delete(PODS.path(NAMESPACE, name))
            time.sleep(_PAUSE)
    return annotated[1:], plain[1:]  # The first makes the template.


def _allocations(stage: Stage) -> tuple[list[float], list[float], list[float]]:
    guarded: list[float] = []
    foreign: list[float] = []
    leases: list[float] = []
    stage.allocate(stage.gpus)
    lease = stage.kube.create(LEASES.path(NAMESPACE), {"metadata": {"name": stage.name("lease")}})
    path = LEASES.path(NAMESPACE, lease["metadata"]["name"])
    for _ in range(_CALLS):
        for samples, driver in ((guarded, DRIVER), (foreign, "other.example.com")):
            claim = stage.unallocated(stage.gpus[0], driver=driver)
            time.sleep(_PAUSE)
            samples.append(milliseconds(partial(stage.commit, claim)))
            stage.kube.delete(CLAIMS.path(NAMESPACE, claim["metadata"]["name"]))
        lease = stage.kube.get(path)
        lease["metadata"]["annotations"] = {"ledger": stage.name("x" * 2048)}
        time.sleep(_PAUSE)
        leases.append(milliseconds(partial(stage.kube.replace, path, lease)))
    stage.delete_claims()
    return guarded, foreign, leases
