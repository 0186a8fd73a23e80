"""Churns pods of every kind through faults, under the observer's eye."""

import math
import random
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

from sandbox.settings import NAMESPACE
from tests.cluster.node import leftovers
from tests.soak import faults as catalogue
from tests.soak.churn import Churn
from tests.soak.connection import Connection, until_it_works
from tests.soak.observer import Observer
from tests.soak.workloads import (
    DRIVER,
    GUARANTEES,
    KINDS,
    PINNED,
    PRIORITIES,
    namespace,
    priority_class,
)

# Longer than the scheduler's five minutes between looks at a pod that nothing has woken.
_STALL_SECONDS = 400
# The shares of the faults that come under a cordon, and that are not a node's.
_CORDONED, _IN_THE_CLUSTER = 0.15, 0.16


@dataclass(frozen=True)
class Course:
    """A run ends after at least so many pods and faults."""

    pods: int
    faults: int
    at_once: int = 22
    # If given, each of these faults comes once, and no other.
    only: tuple = ()
    # For how long a hold, a top-up or a guarantee may be overdue. Faults in a row can cost a minute.
    patience: float = 90
    ends_at_a_violation: bool = True


@dataclass
class Result:
    pods: Counter = field(default_factory=Counter)
    pods_on_a_gpu: int = 0
    resizes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    cordons: int = 0
    checks: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)


class Soak:
    """The seed fixes the order of faults, and the choices for each pod. The rest is up to the machine."""

    def __init__(self, sandbox, reports, seed, course, note=lambda text: None):
        """`note` gets each fault, violation and hundredth pod."""
        self.sandbox, self.reports, self.seed, self.course, self.note = sandbox, reports, seed, course, note
        self.result, self.api, self.nodes = Result(), Connection(sandbox), sandbox.nodes
        self.observer = Observer(self.api, self.nodes, reports / "starts", course.patience, self._report)
        has_mig = any(gpu["mig_enabled"] for node in self.nodes for gpu in node.driver.state()["gpus"])
        self.kinds = [kind for kind in KINDS if has_mig or not kind.profile]
        self._is_broken = self._is_over = False

    def run(self):
        with closing(self.api):
            self._set_up()
            with ThreadPoolExecutor(16) as pool:

                def submit(job, *arguments):
                    return pool.submit(self._reporting_failure, job, *arguments)

                try:
                    self._churn(submit)
                finally:
                    self._is_over = True
            self.result.checks = self.observer.checks
        return self.result

    def clean_up(self):
        """For a sandbox that is to serve again."""
        api = self.sandbox.api
        for name in GUARANTEES:
            api.delete("Pod", namespace=name, grace=1)
            api.patch("Namespace", name, {"metadata": {"annotations": {f"{DRIVER}/memory-guarantee": None}}})
        self._require_nothing_left()
        self.api.close()

    def _set_up(self):
        (self.reports / "starts").write_text("")
        for priority in PRIORITIES:
            self.api.apply(priority_class(priority))
        for name in GUARANTEES:
            self.api.apply(namespace(name))
            self.api.apply(
                {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}, name
            )
            for kind in (*self.kinds, *PINNED):
                if not kind.annotated:
                    self.api.apply(kind.template(), name)

    def _churn(self, submit):
        course, result = self.course, self.result
        for job in self.observer.jobs(lambda: self._is_over):
            submit(job)
        churn = Churn(self.api, self.observer, self.kinds, self.seed, self._manifest_for, submit)
        series = [submit(self._inflict, node, churn) for node in (None, *self.nodes)]
        counts, last_step = (0, 0), time.monotonic()
        while not self._is_broken:
            is_ending = len(churn.plans) >= course.pods and all(each.done() for each in series)
            churn.step(0 if is_ending else course.at_once)
            if is_ending and not churn.live:
                self._require_nothing_left()
                break
            if counts != (present := (len(churn.plans), len(churn.live))):
                if present[0] != counts[0] and present[0] % 100 == 0:
                    self.note(f"{present[0]} pods, {result.faults.total()} faults")
                counts, last_step = present, time.monotonic()
            elif time.monotonic() - last_step > _STALL_SECONDS:
                self._report([f"pods that fit never ran: {', '.join(str(each.life) for each in churn.live)}"])
                break
            time.sleep(0.05)
        for plan in churn.plans:
            life = plan.life
            result.pods["evicted" if life.evicted else life.failure or plan.fate] += 1
            result.pods_on_a_gpu += bool(life.on_gpu)
            result.resizes.update(each.state or "Unanswered" for each in life.resizes)

    def _manifest_for(self, life):
        return life.kind.pod(life.name, self.reports, life.priority, self.nodes[-1].name)

    def _inflict(self, node, churn):
        """Each fault is due at a number of pods, so a slow machine has as many pods between two of them."""
        where, course = node.name if node else "cluster", self.course
        chance = random.Random(f"{self.seed}/{where}")
        scene = catalogue.Scene(self.sandbox, self.api, chance, self.sandbox.settings.controllers, node)
        choices = catalogue.ON_A_NODE if node else catalogue.IN_THE_CLUSTER
        share = (1 - _IN_THE_CLUSTER) / len(self.nodes) if node else _IN_THE_CLUSTER
        weights = [weight for _, weight in choices.values()]
        names = chance.choices(list(choices), weights, k=math.ceil(course.faults * share))
        names = [each for each in course.only if each in choices] if course.only else names
        for number, name in enumerate(names):
            due = (number + chance.random()) / len(names) * course.pods
            while len(churn.plans) < due and not self._is_over:
                time.sleep(0.2)
            if self._is_over:
                return
            # A deleted Node takes its cordons with it.
            is_cordoned = node and chance.random() < _CORDONED and name != "Node deleted"
            with catalogue.cordon(scene, self.observer.check_cordon) if is_cordoned else nullcontext():
                self.note(f"  {where}: {name}{', under a cordon' if is_cordoned else ''}")
                choices[name][0](scene)
            with self.observer.lock:
                self.result.faults[name] += 1
                self.result.cordons += bool(is_cordoned)

    def _report(self, violations):
        for violation in violations:
            if violation not in self.result.violations:
                self.result.violations.append(violation)
                self.note(f"VIOLATION: {violation}")
                self._is_broken |= self.course.ends_at_a_violation

    def _reporting_failure(self, job, *arguments):
        try:
            job(*arguments)
        except Exception:
            self._is_broken = True
            self._report([f"the run could not go on:\n{traceback.format_exc()}"])

    def _require_nothing_left(self):
        deadline = time.monotonic() + 240
        while (left := until_it_works(self._left)) and time.monotonic() < deadline:
            time.sleep(0.3)
        self._report(f"at the end, {each}" for each in left)

    def _left(self):
        objects = [
            f"{kind} {each['metadata']['name']} was left"
            for name in (*GUARANTEES, NAMESPACE)
            for kind in ("Pod", "ResourceClaim")
            for each in self.api.items(kind, name)
        ]
        exited = [f"{name} had exited" for name, pid in self.sandbox.pids().items() if not pid]
        return objects or [
            *exited,
            *(f"{node.name} {each}" for node in self.nodes for each in self._left_on(node)),
        ]

    def _left_on(self, node):
        state = node.driver.state()
        yield from (f"still had {each}" for each in (*leftovers(node), *state["processes"]))
        offered = {
            device["attributes"]["uuid"]["string"]
            for each in self.api.items("ResourceSlice", fields=f"spec.nodeName={node.name}")
            for device in each["spec"].get("devices", ())
            if not device.get("taints")
            and device["attributes"].get("computeMode", {}).get("string") in (None, "idle")
        }
        for gpu in state["gpus"]:
            for device in gpu["mig_devices"] or [gpu]:
                if device["uuid"] not in offered:
                    yield f"did not offer {device['uuid']} as idle and healthy"
