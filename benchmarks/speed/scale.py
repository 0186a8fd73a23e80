"""The controller, `gpufrac status` and the real scheduler on nodes that have slices but no kubelet."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Iterator

from benchmarks.fleet import LABEL, Fleet, fleet_pod, in_parallel, like_nodes, wait_until
from benchmarks.speed.admission import pod_creations
from benchmarks.speed.figures import Figure, beyond, cpu_of_each, milliseconds, p50
from benchmarks.speed.stage import NAMESPACE, Stage, pod
from controller.serving.registration import CONFIGURATION
from controller.serving.review import Kind
from dra_driver.devices import PublishedGpu
from dra_driver.kube import PODS, Json, Resource
from dra_driver.names import FINALIZER
from dra_driver.watching import Watcher
from sandbox.settings import CONTROLLER_PORT

_SCHEDULED_NODES = 50
# Each size's figures are written before the next is begun, so a small machine can stop early.
_NODES = (500, 2000, 5000)
_SHARES_A_NODE = 10
_CALLS = 100
_SCHEDULED = 300
_VALIDATING = Resource("admissionregistration.k8s.io/v1", Kind.VALIDATING.value)


def measure(stage: Stage) -> Iterator[Figure]:
    """Leaves the cluster full, so it comes last."""
    with Fleet(stage.kube, like_nodes(_SCHEDULED_NODES)):
        yield _scheduling(stage)
    # They are not measured from here on, and would take the cores from what is.
    for name in ("scheduler", "controller-manager"):
        stage.sandbox.stop(name)
    small, empty = p50(pod_creations(stage, _CALLS)[0]), stage.resident_mib("controller-0")
    nodes = like_nodes(max(_NODES))
    for before, size in itertools.pairwise((0, *_NODES)):
        # Never left: removing thousands of objects would take longer than the sandbox's end.
        fleet = Fleet(stage.kube, nodes[before:size], heartbeats=False).__enter__()
        _fill(stage, fleet)
        yield from _at_size(stage, size, small, empty)


def _fill(stage: Stage, fleet: Fleet) -> None:
    """Gives each node its shares, each with a pod that is bound there."""

    def add(gpu: PublishedGpu) -> None:
        claim = stage.unallocated(gpu, finalizers=[FINALIZER])
        entry = {"name": "gpu", "resourceClaimName": claim["metadata"]["name"]}
        body = fleet_pod(
            stage.name("pod"), {}, requests={"cpu": "1"}, nodeName=gpu.node, resourceClaims=[entry]
        )
        made = stage.kube.create(PODS.path(NAMESPACE), body)["metadata"]
        claim["status"]["reservedFor"] = [{"resource": "pods", "name": made["name"], "uid": made["uid"]}]
        stage.commit(claim)

    gpus = [gpu for gpu in stage.published() if gpu.node in fleet.nodes]
    in_parallel(add, itertools.islice(itertools.cycle(gpus), len(fleet.nodes) * _SHARES_A_NODE))


def _at_size(stage: Stage, size: int, small: float, empty: float) -> Iterator[Figure]:
    wait_until_quiet(stage)
    where = f"{size:,} nodes, {size * _SHARES_A_NODE:,} shares"
    admission = p50(pod_creations(stage, _CALLS)[0])
    baseline = f"{admission:.1f} ms over {small:.1f} ms on one node"
    yield Figure(f"scale_admission/{size}", f"Admission p50, {where}", admission / small, "x", 2, baseline)
    yield _scrape(stage, where, size)
    memory = stage.resident_mib("controller-0")
    yield Figure(
        f"scale_memory/{size}", f"Controller memory, {where}", memory, "MiB", 500, f"{empty:.0f} MiB on one"
    )

    baseline = f"{stage.command_seconds('--version'):.2f} s for --version"
    before = stage.cpu_profile()
    seconds = p50([stage.command_seconds("status") for _ in range(3)])
    profile = cpu_of_each(stage.cpu_profile() - before, 3)
    yield Figure(f"scale_status/{size}", f"gpufrac status, {where}", seconds, "s", 15, baseline, profile)


def _scrape(stage: Stage, where: str, size: int) -> Figure:
    page = f"http://{stage.sandbox.settings.controllers['controller-0']}:{CONTROLLER_PORT}/metrics"
    series = sum(not line.startswith("#") for line in stage.sandbox.http_get(page).text.splitlines())
    took = p50([milliseconds(lambda: stage.sandbox.http_get(page)) for _ in range(5)])
    return Figure(f"scale_scrape/{size}", f"A scrape, {where}", took, "ms", None, f"{series:,} series")


def wait_until_quiet(stage: Stage) -> None:
    def is_quiet() -> bool:
        before = stage.cpu_seconds("apiserver")
        time.sleep(2)
        return stage.cpu_seconds("apiserver") - before < 0.5

    wait_until(is_quiet, "the API server to catch up", timeout=600)


def _scheduling(stage: Stage) -> Figure:
    path = _VALIDATING.path(name=CONFIGURATION)
    rounds: dict[bool, list[tuple[float, Counter[str]]]] = {True: [], False: []}
    for guarded in (True, False) * 4:
        # The controller leaves another writer's edit alone for a minute, which is longer than a round.
        configuration = stage.kube.get(path)
        for webhook in configuration["webhooks"]:
            if webhook["name"].startswith("guard."):
                webhook["objectSelector"] = {} if guarded else {"matchLabels": {LABEL: "never"}}
        stage.kube.replace(path, configuration)
        time.sleep(1)
        rounds[guarded].append(_pods_a_second(stage))
        if not guarded and stage.kube.get(path)["webhooks"] != configuration["webhooks"]:
            rounds[guarded].pop()
    with_guard, without = (statistics.fmean(rate for rate, _ in rounds[key]) for key in (True, False))
    ours, plain = (
        sum((cpu for _, cpu in each[: len(rounds[False])]), Counter[str]()) for each in rounds.values()
    )
    profile = f"added {cpu_of_each(beyond(ours, plain), len(rounds[False]) * _SCHEDULED)}"
    baseline = f"{with_guard:.0f} pods/s against {without:.0f}, {_SCHEDULED_NODES} nodes"
    return Figure(
        "guard_cost",
        "Scheduling rate lost to the guard",
        100 * (1 - with_guard / without),
        "%",
        15,
        baseline,
        profile,
    )


def _pods_a_second(stage: Stage) -> tuple[float, Counter[str]]:
    """The pods and their claims exist before the scheduler starts, so that only it is timed."""
    bound: list[float] = []
    watcher = Watcher(
        stage.kube,
        PODS.path(NAMESPACE),
        lambda each: each["spec"].get("nodeName"),
        lambda key, old, new: bound.append(time.monotonic()) if new else None,
    )
    watcher.start()
    stage.sandbox.stop("scheduler")
    spec: Json = {"nodeSelector": {LABEL: "true"}, "tolerations": [{"key": LABEL, "operator": "Exists"}]}
    pods = [
        pod(stage.name("pod"), claims=True, terminationGracePeriodSeconds=0, **spec)
        for _ in range(_SCHEDULED)
    ]
    in_parallel(lambda body: stage.kube.create(PODS.path(NAMESPACE), body), pods)
    wait_until_quiet(stage)
    stage.sandbox.start("scheduler")
    before = stage.cpu_profile()
    wait_until(lambda: len(bound) == _SCHEDULED, "the pods to be bound")
    cpu = stage.cpu_profile() - before
    watcher.stop()
    stage.kube.delete(PODS.path(NAMESPACE))
    wait_until_quiet(stage)
    return (_SCHEDULED - 1) / (bound[-1] - bound[0]), cpu
