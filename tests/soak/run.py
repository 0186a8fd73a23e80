"""Churns pods of every kind while components are killed, under the observer's eye."""

import http.client
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from dra_driver.errors import GpufracError
from tests.cluster.node import driver, leftovers, published
from tests.soak import observer
from tests.soak.workloads import KINDS

# Two series run side by side, so that a fault on the node can meet one in the control plane.
NODE_FAULTS = {"plugin": 6, "mps-daemon": 4, "mps": 1, "kubelet": 3, "node": 1}
CLUSTER_FAULTS = {"controller-0": 2, "controller-1": 2, "controller": 2, "apiserver": 1}
_AWAY = (GpufracError, OSError, http.client.HTTPException)
# Longer than the scheduler's five minutes between looks at a pod that nothing has woken.
_STALL_SECONDS = 400


@dataclass
class Result:
    pods: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    container_starts: int = 0
    looks: int = 0
    violations: set = field(default_factory=set)


class Soak:
    """The seed fixes the order of pods and of faults. How they interleave is up to the machine."""

    def __init__(self, cluster, reports, seed, progress=lambda result: None):
        self.cluster, self.reports, self.seed, self.progress = cluster, reports, seed, progress
        self.result, self.kinds, self.running_since = Result(), {}, {}
        self.live, self.stopping = {}, False

    def run(self, pods, faults, at_once=24):
        """Returns after at least so many of each, or at the first violation."""
        self.cluster.apply(*(kind.template() for kind in KINDS if not kind.annotated))
        (self.reports / "starts").touch()
        with ThreadPoolExecutor(3) as pool:
            watching = pool.submit(self._observe)
            series = [
                pool.submit(self._inflict, NODE_FAULTS, faults - faults // 3, (1, 5)),
                pool.submit(self._inflict, CLUSTER_FAULTS, faults // 3, (2, 14)),
            ]
            try:
                self._churn(lambda: len(self.kinds) < pods or not all(f.done() for f in series), at_once)
            finally:
                self.stopping = True
            for each in (watching, *series):
                each.result()
        if not self.result.violations:
            self._require_nothing_left()
        return self.result

    def _churn(self, wants_more, at_once):
        """Most pods go only once they have been seen on a GPU, so one that never is stalls the run."""
        chance, last_step = random.Random(self.seed), time.monotonic()
        while (wants_more() or self.live) and not self.result.violations:
            before = set(self.live)
            with suppress(*_AWAY):
                self._retire()
                if wants_more() and len(self.live) < at_once:
                    self._create(random.Random(f"{self.seed}/{len(self.kinds)}"))
            if set(self.live) != before:
                last_step = time.monotonic()
                self.progress(self.result)
            elif time.monotonic() - last_step > _STALL_SECONDS:
                self.result.violations.add(f"pods that fit never ran:\n{self.cluster.describe()}")
            time.sleep(chance.uniform(0.05, 0.2))

    def _create(self, chance):
        kind, name = chance.choice(KINDS), f"pod-{len(self.kinds)}"
        try:
            stored = self.cluster.api.create(kind.pod(name, self.reports), self.cluster.namespace)
        except GpufracError:
            stored = self.cluster.get("Pod", name)  # It may have been stored before the API server died.
        fate = chance.choices(["finished", "forced", "cancelled"], [8, 1, 1])[0]
        self.kinds[stored["metadata"]["uid"]] = kind
        self.live[stored["metadata"]["uid"]] = (name, fate, time.monotonic(), chance.uniform(0, 6))

    def _retire(self):
        for uid, (name, fate, created, lifetime) in list(self.live.items()):
            since = created if fate == "cancelled" else self.running_since.get(uid)
            if since and time.monotonic() - since > lifetime:
                self.cluster.api.delete(
                    "Pod", name, self.cluster.namespace, grace=0 if fate == "forced" else None
                )
                self.result.pods[fate] += 1
                del self.live[uid]

    def _inflict(self, weights, count, pause):
        chance = random.Random(f"{self.seed}/{sorted(weights)}")
        # Each once, so that a short run has them all.
        targets = [*weights, *chance.choices(list(weights), list(weights.values()), k=count)][:count]
        for target in chance.sample(targets, count):
            time.sleep(chance.uniform(*pause))
            if self.stopping:
                return
            if target == "mps-daemon":
                daemons = self.cluster.wait_for(lambda: driver(self.cluster).state()["mps"], "an MPS daemon")
                self.cluster.run("kill", "-9", str(daemons[0]["pid"]))
            else:
                self.cluster.stop(target)
                time.sleep(chance.uniform(0, 2))
                self.cluster.start(target)
            self.result.faults[target] += 1

    def _observe(self):
        result = self.result
        while not self.stopping:
            with suppress(*_AWAY):
                state = driver(self.cluster).state()
                result.violations.update(observer.in_driver(state, self.kinds))
                result.looks += 1
                for process in state["processes"]:
                    if sum(process["memory"].values()) > 1 << 30:
                        self.running_since.setdefault(observer.pod_of(process), time.monotonic())
                if result.looks % 5 == 0:
                    result.violations.update(observer.in_claims(self.cluster.items("ResourceClaim")))
            starts = (self.reports / "starts").read_text().splitlines()
            result.violations.update(observer.in_probes(starts[result.container_starts :]))
            result.container_starts = len(starts)
            time.sleep(0.1)

    def _require_nothing_left(self):
        cluster = self.cluster

        def left():
            objects = [
                each["metadata"]["name"] for kind in ("Pod", "ResourceClaim") for each in cluster.items(kind)
            ]
            gpus = published(cluster)
            busy = [index for index in range(8) if index not in gpus or gpus[index].mode or gpus[index].fault]
            return [*objects, *leftovers(cluster), *driver(cluster).state()["processes"], *busy]

        try:
            cluster.wait_for(lambda: not left(), "nothing to be left", timeout=240)
        except AssertionError as failure:
            self.result.violations.add(f"left behind: {left()}\n{failure}")
