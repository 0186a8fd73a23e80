"""One namespace of pods on a fleet: brings them, takes them away, and reads where the scheduler put them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from benchmarks.fleet import Fleet, in_parallel, wait_until
from dra_driver.kube import CLAIMS, NAMESPACES, PODS, ApiError, Json, Kube, Resource
from dra_driver.shares import allocation_of, read_grants
from dra_driver.watching import Watcher

_ATTEMPTS = 5
_NO_ROOM = re.compile("cannot allocate all claims|Insufficient |Too many pods|didn't match Pod's node")
_REPLICA_SETS = Resource("apps/v1", "replicasets")
_ACCOUNTS = Resource("v1", "serviceaccounts")


@dataclass(frozen=True)
class Share:
    pod: str
    node: str
    gpu: str
    memory: int


@dataclass(frozen=True)
class _Pod:
    bound: bool
    # The scheduler looked at every node and found no room, which a refusal by the mode guard is not.
    unschedulable: bool
    has_claims: bool
    is_owned: bool


class Tenants:
    """The namespace exists inside a `with`. Afterwards its pods are gone and their claims released."""

    def __init__(self, kube: Kube, fleet: Fleet, namespace: str, *, tidy: bool = True) -> None:
        """Without `tidy` they stay, which saves minutes in a sandbox that is about to go down."""
        self.namespace = namespace
        self._tidy = tidy
        self._kube = kube
        self._fleet = fleet
        self._pods = Watcher(kube, PODS.path(namespace), _read_pod)
        self._claims = Watcher(kube, CLAIMS.path(namespace), _read_shares)

    def __enter__(self) -> Self:
        self._kube.create(NAMESPACES.path(), {"metadata": {"name": self.namespace}})
        with suppress(ApiError):  # The controller manager may be first.
            self._kube.create(_ACCOUNTS.path(self.namespace), {"metadata": {"name": "default"}})
        self._pods.start()
        self._claims.start()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._tidy:
                self.remove([key.partition("/")[2] for key in self._pods.snapshot()])
                self._kube.delete(NAMESPACES.path(name=self.namespace))
        finally:
            self._pods.stop()
            self._claims.stop()

    def add(self, pods: Sequence[Json]) -> set[str]:
        """Creates them at once, and returns the names of those for which the scheduler found no room."""
        in_parallel(self._create, pods)
        names = [pod["metadata"]["name"] for pod in pods]
        wait_until(
            lambda: all((pod := self._pod(name)) and (pod.bound or pod.unschedulable) for name in names),
            "the scheduler to decide",
        )
        return {name for name in names if not self.is_bound(name)}

    def add_all(self, pods: Sequence[Json]) -> None:
        """Raises GpufracError if one does not fit."""
        waiting = self.add(pods)
        wait_until(lambda: all(map(self.is_bound, waiting)), f"room for {', '.join(waiting)}", timeout=30)

    def remove(self, names: Collection[str]) -> None:
        """Returns when their claims have been released."""
        in_parallel(lambda name: self._kube.delete(PODS.path(self.namespace, name)), names)
        gone = set(names)
        wait_until(lambda: not any(share.pod in gone for share in self._shares()), "claims to be released")

    def have_adopted(self, replica_sets: Sequence[Json]) -> None:
        """Returns when every bound pod with a claim has an owner."""
        in_parallel(lambda each: self._kube.create(_REPLICA_SETS.path(self.namespace), each), replica_sets)
        wait_until(
            lambda: all(
                pod.is_owned for pod in self._pods.snapshot().values() if pod.bound and pod.has_claims
            ),
            "the ReplicaSets to adopt their pods",
        )

    def is_bound(self, name: str) -> bool:
        return bool((pod := self._pod(name)) and pod.bound)

    def settled_shares(self) -> list[Share]:
        """Once the claims, the pods and the slices agree."""

        def agree() -> bool:
            shares = self._shares()
            pods = self._pods.snapshot().items()
            bound = {key.partition("/")[2] for key, pod in pods if pod.bound and pod.has_claims}
            gpus = {(share.node, share.gpu) for share in shares}
            return {share.pod for share in shares} == bound and gpus == self._fleet.modes().keys()

        wait_until(agree, "the slices to show which GPUs are in use")
        return self._shares()

    def over_booked(self) -> set[str]:
        """The pods that a plugin would refuse to prepare, because their GPU is full without them."""
        booked, refused = Counter[tuple[str, str]](), set()
        for share in self._shares():
            if (
                booked[share.node, share.gpu] + share.memory
                > self._fleet.offers[share.node][share.gpu].capacity
            ):
                refused.add(share.pod)
            else:
                booked[share.node, share.gpu] += share.memory
        return refused

    def _create(self, pod: Json) -> None:
        """Tries again, as a workload's controller would: on a busy machine a webhook can time out."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._kube.create(PODS.path(self.namespace), pod)
                return
            except ApiError as error:
                if error.status == 409:
                    return  # An attempt whose answer was lost.
                if not attempts_left or 0 < error.status < 500:
                    raise

    def _pod(self, name: str) -> _Pod | None:
        return self._pods.get(f"{self.namespace}/{name}")

    def _shares(self) -> list[Share]:
        return [share for shares in self._claims.snapshot().values() for share in shares]


def _read_pod(pod: Json) -> _Pod:
    conditions = pod["status"].get("conditions", ())
    no_room = any(_NO_ROOM.search(each.get("message", "")) for each in conditions)
    spec, is_owned = pod["spec"], "ownerReferences" in pod["metadata"]
    return _Pod(bool(spec.get("nodeName")), no_room, bool(spec.get("resourceClaims")), is_owned)


def _read_shares(claim: Json) -> tuple[Share, ...] | None:
    if not (grants := read_grants(allocation_of(claim))):
        return None
    # A claim that holds room for somebody has no owner.
    owner = (claim["metadata"].get("ownerReferences") or [claim["metadata"]])[0]["name"]
    return tuple(Share(owner, each.node, each.gpu, each.memory or 0) for each in grants)
