"""Judges evictions from what the API server shows. It shares no rule with the planner."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dra_driver.kube import CLAIMS, PODS, Json, Kube
from dra_driver.shares import Grant, allocation_of, read_grants
from dra_driver.watching import Watcher


@dataclass
class Life:
    """A pod, with the moments at which it was first seen in each state."""

    namespace: str
    name: str
    priority: int
    cpu: int
    node: str = ""
    grants: list[Grant] = field(default_factory=list)
    bound: float | None = None
    refused: float | None = None
    # Through the Eviction API, and so by gpufrac.
    evicted: float | None = None
    ending: float | None = None
    gone: float | None = None

    def __repr__(self) -> str:
        shares = ", ".join(f"{each.amount or 'a slot'} {each.mode} on {each.pool}" for each in self.grants)
        return (
            f"{self.namespace}/{self.name} (priority {self.priority}, {self.cpu} CPUs, {shares or 'no GPU'})"
        )


@dataclass(frozen=True)
class Capacity:
    """Of a node, and of each of its GPUs."""

    cpu: int
    memory: int
    slots: int = 0

    def of(self, grant: Grant) -> int:
        return grant.memory or self.memory // self.slots

    def holds(self, pods: Collection[Life]) -> bool:
        grants = [grant for pod in pods for grant in pod.grants]
        on_each = ([each for each in grants if each.pool == pool] for pool in {each.pool for each in grants})
        return sum(pod.cpu for pod in pods) <= self.cpu and all(
            len({each.mode for each in on_one}) == 1 and sum(map(self.of, on_one)) <= self.memory
            for on_one in on_each
        )


class Observer:
    def __init__(self, kube: Kube) -> None:
        # By the pod's name.
        self.lives: dict[str, Life] = {}
        self.allocated_at: dict[str, float] = {}
        self._grants: dict[str, list[Grant]] = {}
        self._watchers = [
            Watcher(kube, PODS.path(), dict, self._pod_changed),
            Watcher(kube, CLAIMS.path(), dict, self._claim_changed),
        ]

    def __enter__(self) -> "Observer":
        for watcher in self._watchers:
            watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        for watcher in self._watchers:
            watcher.stop()

    def _pod_changed(self, key: str, old: Json | None, new: Json | None) -> None:
        now, (namespace, _, name) = time.monotonic(), key.partition("/")
        if not new:
            self.lives[name].gone = now
            return
        spec, reasons = new["spec"], {each.get("reason") for each in new["status"].get("conditions", ())}
        cpu = int(spec["containers"][0]["resources"]["requests"]["cpu"])
        grants = self._grants.setdefault(name, [])
        life = self.lives.setdefault(name, Life(namespace, name, spec["priority"], cpu, grants=grants))
        life.node = spec.get("nodeName", "")
        life.bound = life.bound or (now if life.node else None)
        life.refused = life.refused or (now if "Unschedulable" in reasons else None)
        life.evicted = life.evicted or (now if "EvictionByEvictionAPI" in reasons else None)
        life.ending = life.ending or (now if "deletionTimestamp" in new["metadata"] else None)

    def _claim_changed(self, key: str, old: Json | None, new: Json | None) -> None:
        if new and (grants := list(read_grants(allocation_of(new)))):
            [pod] = new["metadata"]["ownerReferences"]
            self._grants.setdefault(pod["name"], [])[:] = grants
            self.allocated_at.setdefault(pod["name"], time.monotonic())


def needless(waiter: Life, victims: Sequence[Life], tenants: Sequence[Life], node: Capacity) -> list[Life]:
    """The victims that could have stayed, one at a time. `tenants` are the pods that did stay."""
    staying = [waiter, *(each for each in tenants if each.grants[0].node == waiter.node)]
    return [
        each
        for each in victims
        if not waiter.node or each.node != waiter.node or node.holds([*staying, each])
    ]


def broken_rules(
    waiter: Life, victims: Sequence[Life], held: Mapping[str, int], guarantees: Mapping[str, int]
) -> Iterator[str]:
    """`held` is what each namespace has once the victims have gone and `waiter` runs."""
    is_owed = held.get(waiter.namespace, 0) <= guarantees.get(waiter.namespace, -1)
    for each in victims:
        is_guaranteed = each.namespace != waiter.namespace and each.namespace in guarantees
        if is_guaranteed and held.get(each.namespace, 0) < guarantees[each.namespace]:
            yield f"{each.name} took its namespace below its guarantee"
        if each.priority >= waiter.priority and not (is_guaranteed and is_owed):
            yield f"{each.name} had no lower a priority than {waiter.name}"
