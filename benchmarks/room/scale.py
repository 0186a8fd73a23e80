"""The planner and the leader on 500 full nodes with 10,000 shares, and pods that wait for them."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.fleet import Fleet, in_parallel, like_nodes, wait_until
from benchmarks.room.workloads import HIGH, LOW, Want, add_team, priority_class
from benchmarks.speed.admission import pod_creations
from benchmarks.speed.figures import Figure, milliseconds, p50, p99
from benchmarks.speed.scale import wait_until_quiet
from benchmarks.speed.stage import NAMESPACE, Stage, allocation
from dra_driver.cluster.node_filters import Volumes
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.devices import PublishedGpu
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, EVENTS, PODS, Json, Kube
from dra_driver.names import FINALIZER, Mode
from dra_driver.room.outlook import Outlook
from dra_driver.room.planner import Planner
from dra_driver.room.settings import RoomSettings
from gpufrac.cluster.fetch import read_snapshot
from sandbox.settings import Settings

# A dry run plans as much as a real one, and leaves the cluster full.
SETTINGS = Settings(gpus="h100=1", args={"controller": ["--preemption=dry-run"]})
COUNT = 200

_NODES = 500
# In Gi, for each two GPUs: five shares, and so 20 a node.
_FILLINGS = ([(38, 38), (24, 24, 28)], [(60, 16), (8, 20, 48)], [(76,), (16, 16, 20, 24)])
_GUARANTEES = {"owner": 40_000, "borrower": 20_000, "plain": None}
_CALLS = 300


def measure(stage: Stage, seed: int, count: int) -> Iterator[Figure]:
    kube, rng = stage.kube, random.Random(seed)
    stage.sandbox.stop("node")
    for team, guarantee in _GUARANTEES.items():
        add_team(kube, team, guarantee)
    # Never left: removing thousands of objects would take longer than the sandbox's end.
    fleet = Fleet(kube, like_nodes(_NODES)).__enter__()
    gpus = [gpu for gpu in stage.published() if gpu.node in fleet.nodes]
    sizes = [each for _ in gpus[::2] for each in rng.choice(_FILLINGS)]
    modes = rng.choices([Mode.TIME_SLICING, Mode.SM_SHARING], [2, 1], k=len(gpus))
    tenants = [(gpu, mode, size) for gpu, mode, each in zip(gpus, modes, sizes, strict=True) for size in each]
    for component in ("scheduler", "controller-manager"):
        stage.sandbox.stop(component)
    in_parallel(lambda each: _settle(stage, random.Random(f"{seed}/{each[0]}"), *each[1]), enumerate(tenants))
    stage.sandbox.start("scheduler")
    wait_until_quiet(stage)
    calm = pod_creations(stage, _CALLS)[0]

    for _ in range(count):
        team, want = rng.choice(["owner", "plain"]), Want.random(rng, (16, 30, 45, 60, 76), most_gpus=8)
        priority = priority_class(kube, rng.choice(HIGH), evicts=True)
        pod = want.pod(kube, team, stage.name("waiter"), priority, rng.choice([1, 4, 16, 64]))
        _create(kube, team, pod)
    wait_until(
        lambda: next(kube.items(EVENTS.path(), fieldSelector="reason=PreemptionDryRun"), None), "plans"
    )
    # Each pod that this creates changes the cluster, so the leader keeps planning.
    before, began = stage.cpu_seconds("controller-0"), time.monotonic()
    busy = pod_creations(stage, _CALLS)[0]
    cpu = (stage.cpu_seconds("controller-0") - before) / (time.monotonic() - began)
    baseline = f"p50 {p50(busy):.0f} ms, worst {max(busy):.0f}; with nobody waiting p50 {p50(calm):.0f}, "
    baseline += f"p99 {p99(calm):.0f}; the controller used {cpu:.0%} of a core"
    yield Figure("admission", "Annotated pod while the leader plans, p99", p99(busy), "ms", None, baseline)
    title = f"Controller's peak memory, {len(tenants):,} shares"
    yield Figure("memory", title, stage.resident_mib("controller-0", peak=True), "MiB", 200, "")

    def judged() -> bool:
        time.sleep(5)
        waiting = kube.items(PODS.path(), fieldSelector="spec.nodeName=")
        return all("cannot allocate" in str(each["status"].get("conditions")) for each in waiting)

    wait_until(judged, "the scheduler to try the waiting pods", timeout=1800)
    snapshot = read_snapshot(kube, NAMESPACE, with_pods=True)
    for component in ("scheduler", "controller"):
        stage.sandbox.stop(component)
    for moves in (False, True):
        yield from plans(snapshot, moves=moves)


def plans(snapshot: Snapshot, *, moves: bool) -> Iterator[Figure]:
    """Each from the snapshot, as for the first pod of the leader's turn."""
    outcomes: Counter[str] = Counter()

    def plan(uid: str) -> None:
        outlook = Outlook(snapshot, RoomSettings(), time.time())
        hold = Planner(outlook, snapshot.pods[uid], Volumes()).cheapest(moves=moves)
        outcomes[hold.reason if hold else "no plan"] += 1

    times = [milliseconds(partial(plan, uid)) for uid, pod in snapshot.pods.items() if pod.is_waiting]
    title = "Plan with --defragment" if moves else "Plan"
    yield Figure("plan", f"{title}, p50 of {len(times)}", p50(times), "ms", 100, str(dict(outcomes)))
    yield Figure("plan_worst", f"{title}, worst", max(times), "ms", 1000, "")


def _settle(stage: Stage, rng: random.Random, gpu: PublishedGpu, mode: Mode, size: int) -> None:
    """A running pod of a ReplicaSet, and its claim, as the scheduler and a kubelet would leave them."""
    kube, name, team = stage.kube, stage.name("tenant"), rng.choice(["borrower", "plain"])
    priority, cpu = priority_class(kube, rng.choice(LOW), evicts=False), rng.choice([2, 8, 12])
    manifest = Want(mode, size).pod(kube, team, name, priority, cpu, nodeName=gpu.node)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name, "controller": True}
    manifest["metadata"]["ownerReferences"] = [owner]
    pod, [claim] = _create(kube, team, manifest, phase="Running")
    [request] = claim["spec"]["devices"]["requests"]
    user = {"resource": "pods", "name": name, "uid": pod["metadata"]["uid"]}
    status = {"allocation": allocation(gpu, mode, f"{size}Gi", request["name"]), "reservedFor": [user]}
    kube.replace(CLAIMS.path(team, claim["metadata"]["name"], "status"), claim | {"status": status})


def _create(kube: Kube, team: str, manifest: Json, phase: str = "Pending") -> tuple[Json, list[Json]]:
    """A pod and its claims, as the controller manager would make them, but many times faster."""
    pod, claims = kube.create(PODS.path(team), manifest), {}
    name = pod["metadata"]["name"]
    owner = {
        "apiVersion": "v1",
        "kind": "Pod",
        "name": name,
        "uid": pod["metadata"]["uid"],
        "controller": True,
    }
    for each in pod["spec"]["resourceClaims"]:
        template = kube.get(CLAIM_TEMPLATES.path(team, each["resourceClaimTemplateName"]))
        metadata = {"name": f"{name}-{each['name']}", "ownerReferences": [owner], "finalizers": [FINALIZER]}
        body = {"metadata": metadata, "spec": template["spec"]["spec"]}
        claims[each["name"]] = kube.create(CLAIMS.path(team), body)
    made = [{"name": key, "resourceClaimName": each["metadata"]["name"]} for key, each in claims.items()]
    kube.patch(PODS.path(team, name, "status"), {"status": {"phase": phase, "resourceClaimStatuses": made}})
    return pod, list(claims.values())
