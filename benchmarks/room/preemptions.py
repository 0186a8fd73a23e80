"""Random preemptions through the real scheduler, on nodes without kubelets.

Each lane has nodes and teams of its own. Round after round, it overfills them with tenants, and sends a pod
that may evict. Tenants that found no room go on waiting, as rivals for whatever comes free. Priorities rise
with each round, so that the pods that won one round are the victims of a later one.
"""

import itertools
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import click

from benchmarks.fleet import Fleet, FleetNode, wait_until
from benchmarks.room.kubelets import Kubelets
from benchmarks.room.observer import Capacity, Life, Observer, broken_rules, needless
from benchmarks.room.workloads import HIGH, LOW, Want, add_team, priority_class
from benchmarks.speed.figures import Figure, p50, p99
from benchmarks.speed.stage import Stage
from dra_driver.cluster.disruption_budgets import DISRUPTION_BUDGETS
from dra_driver.kube import CLAIMS, PODS, Json, Kube
from dra_driver.names import DEFAULT_NAMESPACE
from dra_driver.repeating import poll
from dra_driver.sharing import Sharing
from dra_driver.sizes import GIB
from sandbox.settings import Settings

SETTINGS = Settings(gpus="h100=1", controller_replicas=2)
COUNT = 500

_CPUS = 32
# Each lane's nodes, as their GPUs and the slots of each.
_LANES = ([(1, 0)], [(2, 0)], [(2, 0), (1, 0)], [(1, 0), (1, 0), (2, 0)], [(2, 4)], [(4, 0)])
_GUARANTEES = {"owner": 100, "borrower": 30, "plain": None}
_ENDING_SECONDS = 0.3
# How long a waiting pod is watched for a first eviction, and after one, for its binding.
_QUIET_SECONDS, _PATIENCE_SECONDS = 3, 60
# What can keep a pod from running whoever is evicted. Nobody may be evicted for such a pod.
_HOPELESS: Mapping[str, Json] = {
    "taint": {"tolerations": []},
    "volume": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]},
    "affinity": {
        "affinity": {
            "podAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": [
                    {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"no": "pod"}}}
                ]
            }
        }
    },
    "cpu": {},
}


@dataclass
class _Tally:
    counts: Counter[str] = field(default_factory=Counter)
    # From the last victim's end to the waiting pod's binding.
    seconds: list[float] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


def measure(stage: Stage, seed: int, count: int) -> Iterator[Figure]:
    kube, tally = stage.kube, _Tally()
    stage.sandbox.stop("node")
    nodes = {
        lane: [
            FleetNode(
                f"lane-{lane}-{at}",
                f"h100={gpus}",
                Sharing(replicas=slots) if slots else Sharing(),
                {"lane": str(lane)},
                {"cpu": str(_CPUS)},
            )
            for at, (gpus, slots) in enumerate(shapes)
        ]
        for lane, shapes in enumerate(_LANES)
    }
    with (
        Fleet(kube, [node for each in nodes.values() for node in each], tidy=False) as fleet,
        Kubelets(kube, fleet, _ENDING_SECONDS),
        Observer(kube) as observer,
        ThreadPoolExecutor(len(nodes)) as pool,
    ):
        memory = stage.gpus[0].memory
        lanes = [_Lane(kube, observer, tally, memory, lane, seed) for lane in nodes]
        list(pool.map(lambda lane: lane.run(lambda: len(tally.seconds) >= count), lanes))
        poll(lambda: not list(kube.items(CLAIMS.path(DEFAULT_NAMESPACE))), 10, 0.2)
    counts, seconds = tally.counts, tally.seconds
    rounds = ", ".join(
        f"{name} {n}" for name, n in sorted(counts.items()) if name not in ("wasted", "broken", "missed")
    )
    yield Figure("wasted", f"Wasted evictions in {len(seconds)} preemptions", counts["wasted"], "", 0, rounds)
    yield Figure("broken", "Evictions against the rules", counts["broken"], "", 0, "")
    yield Figure("missed", "Pods left waiting that plainly had a plan", counts["missed"], "", 0, "")
    left = len(list(kube.items(CLAIMS.path(DEFAULT_NAMESPACE))))
    yield Figure("holds", "Holds left at the end", left, "", 0, "")
    spread = f"p50 {p50(seconds):.2f} s, p99 {p99(seconds):.2f} s"
    yield Figure("handover", "Last victim gone to pod bound, worst", max(seconds), "s", 5, spread)


class _Lane:
    def __init__(
        self, kube: Kube, observer: Observer, tally: _Tally, memory: int, number: int, seed: int
    ) -> None:
        self._kube, self._lives, self._tally, self._number = kube, observer.lives, tally, number
        self._allocated_at = observer.allocated_at
        self._rng = random.Random(f"{seed}/{number}")
        self._names = (f"pod-{number}-{each}" for each in itertools.count())
        self._capacity = Capacity(_CPUS, memory, _LANES[number][0][1])
        self._teams = {team: f"{team}-{number}" for team in _GUARANTEES}
        for team, guarantee in _GUARANTEES.items():
            add_team(kube, self._teams[team], guarantee)
            spec = {"maxUnavailable": 0, "selector": {"matchLabels": {"protected": "true"}}}
            kube.create(
                DISRUPTION_BUDGETS.path(self._teams[team]), {"metadata": {"name": "it"}, "spec": spec}
            )
        self._pods: list[Life] = []
        self._protected: set[str] = set()
        self._level = 0

    def run(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self._overfill()
            self._preempt()
            self._level += 10
        self._remove(self._pods)

    def _overfill(self) -> None:
        """Until a pod finds no room. Then at most two are left waiting."""
        while True:
            team = self._rng.choice(["borrower", "borrower", "plain", "plain", "owner"])
            want, cpu = self._want((8, 16, 24, 36)), self._rng.choice([1, 1, 2, 4, 12])
            priority = priority_class(self._kube, self._level + self._rng.choice(LOW), evicts=False)
            if not self._add(team, want, priority, cpu, protected=self._rng.random() < 0.05).bound:
                break
        self._remove([each for each in self._pods if not each.bound][:-2])

    def _preempt(self) -> None:
        rng = self._rng
        hopeless = rng.choice(list(_HOPELESS)) if rng.random() < 0.1 else ""
        cpu = _CPUS + 1 if hopeless == "cpu" else rng.choice([1, 1, 4, 16])
        team, want = rng.choice(["owner", "plain"]), self._want((16, 30, 45, 60, 76))
        priority = priority_class(self._kube, self._level + rng.choice(HIGH), evicts=True)
        waiter = self._add(team, want, priority, cpu, **_HOPELESS.get(hopeless, {}))

        def is_owed_room() -> bool:
            return not (hopeless or waiter.bound) and self._plainly_has_a_plan(waiter, want)

        if poll(lambda: bool(waiter.bound or any(each.ending for each in self._pods)), _QUIET_SECONDS, 0.02):
            poll(lambda: bool(waiter.bound), _PATIENCE_SECONDS, 0.02)
        # Only now, since a rival that went first may have been bound meanwhile.
        poll(lambda: not is_owed_room(), _PATIENCE_SECONDS, 0.05)
        # Whatever is evicted for it after all shows before it has gone.
        poll(lambda: bool(waiter.bound) or not self._is_evicting_for(waiter), _PATIENCE_SECONDS, 0.2)
        victims = [each for each in self._pods if each.evicted]
        with self._tally.lock:
            self._judge(waiter, victims, hopeless)
            if is_owed_room():
                self._tally.counts["missed"] += 1
                click.echo(f"nobody was evicted for {waiter}, {want}: {self._pods}", err=True)
        has_lost = None if waiter.bound else waiter
        self._remove([each for each in self._pods if each.ending or each is has_lost or rng.random() < 0.1])

    def _plainly_has_a_plan(self, waiter: Life, want: Want) -> bool:
        """Whether enough GPUs of one node have only tenants that nothing protects from it."""
        others = [each for each in self._pods if each is not waiter and not each.ending]
        if any(each.priority >= waiter.priority and not each.bound for each in others):
            return False
        staying = [
            each
            for each in others
            if each.priority >= waiter.priority
            or each.name in self._protected
            or each.namespace not in (waiter.namespace, self._teams["plain"])
        ]
        for at, (gpus, _) in enumerate(_LANES[self._number]):
            here = [each for each in staying if each.node == f"lane-{self._number}-{at}"]
            taken = {grant.pool for each in here for grant in each.grants}
            if gpus - len(taken) >= want.gpus and sum(each.cpu for each in (waiter, *here)) <= _CPUS:
                return True
        return False

    def _is_evicting_for(self, waiter: Life) -> bool:
        plans = (each["metadata"]["annotations"] for each in self._kube.items(CLAIMS.path(DEFAULT_NAMESPACE)))
        texts = (text for each in plans for text in each.values())
        return any(f'"{waiter.name}"' in text and '"reason":"Waiting"' not in text for text in texts)

    def _judge(self, waiter: Life, victims: list[Life], hopeless: str) -> None:
        counts = self._tally.counts
        if not victims:
            counts["could never run" if hopeless else "fitted" if waiter.bound else "had no plan"] += 1
            return
        first = min(each.evicted or 0 for each in victims)
        had_room = (each for each in self._pods if self._allocated_at.get(each.name, first) < first)
        # The scheduler preempts for CPU by itself. A plan is judged by who was there when it was carried out.
        tenants = [each for each in had_room if not (each.evicted or (each.ending and each.ending < first))]
        counts["ended by the scheduler afterwards"] += sum(bool(each.ending) for each in tenants)
        held: Counter[str] = Counter()
        for each in (waiter, *tenants):
            held[each.namespace] += sum(map(self._capacity.of, each.grants))
        guarantees = {self._teams[team]: size * GIB for team, size in _GUARANTEES.items() if size}
        wasted = needless(waiter, victims, tenants, self._capacity)
        broken = [*broken_rules(waiter, victims, held, guarantees)]
        broken += [f"{each.name} had a disruption budget" for each in victims if each.name in self._protected]
        for problem in (*(f"{each.name} was evicted for nothing" for each in wasted), *broken):
            click.echo(f"{problem}, for {waiter}. Gone: {victims}. Staying: {tenants}", err=True)
        counts.update(evictions=len(victims), wasted=len(wasted), broken=len(broken))
        counts["took back"] += any(each.priority >= waiter.priority for each in victims)
        if waiter.bound:
            self._tally.seconds.append(waiter.bound - max(each.gone or waiter.bound for each in victims))

    def _want(self, sizes: tuple[int, ...]) -> Want:
        want = Want.random(self._rng, sizes, most_gpus=min(2, max(_LANES[self._number])[0]))
        if self._capacity.slots:
            return Want(want.mode, min(want.size, 16), want.gpus) if want.size else self._want(sizes)
        return want

    def _add(
        self, team: str, want: Want, priority: str, cpu: int, protected: bool = False, **spec: object
    ) -> Life:
        """Returns once the scheduler has tried it."""
        name, namespace = next(self._names), self._teams[team]
        spec |= {"nodeSelector": {"lane": str(self._number)}}
        pod = want.pod(self._kube, namespace, name, priority, cpu, **spec)
        if protected:
            pod["metadata"]["labels"]["protected"] = "true"
            self._protected.add(name)
        self._kube.create(PODS.path(namespace), pod)
        wait_until(lambda: (it := self._lives.get(name)) and (it.bound or it.refused), f"a verdict on {name}")
        self._pods.append(self._lives[name])
        return self._lives[name]

    def _remove(self, lives: list[Life]) -> None:
        for each in lives:
            self._kube.delete(PODS.path(each.namespace, each.name), {"gracePeriodSeconds": 0})
        wait_until(lambda: all(each.gone for each in lives), "pods to go")
        self._pods = [each for each in self._pods if not each.gone]
