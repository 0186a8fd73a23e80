"""Books and releases top-ups. Each write returns once the watch shows it."""

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from dra_driver.claim_specs import all_options
from dra_driver.kube import CLAIMS, ApiError, Json, Kube, tolerating
from dra_driver.names import DRIVER, FINALIZER, MEMORY, shorten
from dra_driver.pod_actions import timestamp
from dra_driver.repeating import poll
from dra_driver.sizes import format_size
from dra_driver.top_ups import DEVICE_CLASS, REQUEST, TopUp, read_top_up
from dra_driver.watching import Watcher

_LAG_SECONDS = 5.0
_POLL_SECONDS = 0.002

# A namespace and a name.
PodKey = tuple[str, str]


@dataclass(frozen=True)
class TopUpClaim:
    pod: PodKey
    name: str
    uid: str
    # None if a leader died before allocating it, or half-way through releasing it.
    top_up: TopUp | None
    version: str = field(compare=False)
    finalizers: tuple[str, ...] = field(compare=False)


class TopUpStore:
    """For one thread. A write raises ApiError."""

    def __init__(self, kube: Kube, on_change: Callable[[PodKey], None]) -> None:
        def changed(key: str, old: TopUpClaim | None, new: TopUpClaim | None) -> None:
            for each in filter(None, (old, new)):
                on_change(each.pod)

        self.watcher = Watcher(kube, CLAIMS.path(), _read, changed)
        self._kube = kube

    def claims(self) -> list[TopUpClaim]:
        """The oldest generation first."""
        return sorted(self.watcher.snapshot().values(), key=lambda c: c.top_up.generation if c.top_up else 0)

    def book(self, pod: Json, top_up: TopUp) -> None:
        """The guard judges this like any allocation. If it refuses, nothing is left."""
        namespace = pod["metadata"]["namespace"]
        claim = self._kube.create(CLAIMS.path(namespace), _manifest(pod, top_up))
        metadata = claim["metadata"]
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": _status(pod, top_up)}
        try:
            self._await(self._kube.patch(CLAIMS.path(namespace, metadata["name"], "status"), patch))
        except ApiError as error:
            # After a timeout it may be allocated all the same, and the next step goes by what is there.
            if 400 <= error.status < 500 and (refused := _read(claim)):
                self.release(refused)
            raise

    def release(self, claim: TopUpClaim) -> None:
        path, same = CLAIMS.path(claim.pod[0], claim.name), {"uid": claim.uid}
        # The 1.34 scheduler tries its waiting pods again when a claim is deallocated, but not when it goes.
        with tolerating(403, 404):
            if claim.top_up:
                emptied = {"allocation": None, "reservedFor": None}
                self._kube.patch(f"{path}/status", {"metadata": same, "status": emptied})
        others = [each for each in claim.finalizers if each != FINALIZER]
        # One that the watch shows unallocated may have been allocated since.
        unchanged = same if claim.top_up else same | {"resourceVersion": claim.version}
        with tolerating(404):
            self._await(self._kube.patch(path, {"metadata": unchanged | {"finalizers": others}}))
        self._kube.delete(path, {"preconditions": same})
        if not others:
            self._wait_for(lambda: all(each.uid != claim.uid for each in self.watcher.snapshot().values()))

    def _await(self, claim: Json) -> None:
        self._wait_for(lambda: int(self.watcher.version) >= int(claim["metadata"]["resourceVersion"]))

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        if not poll(condition, _LAG_SECONDS, _POLL_SECONDS):
            raise ApiError(0, f"the watch on claims is over {_LAG_SECONDS:g} s behind")


def _read(claim: Json) -> TopUpClaim | None:
    metadata, top_up = claim["metadata"], read_top_up(claim)
    # Its owner can be edited, but its reservation cannot.
    pods = claim["status"].get("reservedFor") if top_up else metadata.get("ownerReferences")
    classes = [each.get("deviceClassName") for each in all_options(claim.get("spec") or {})]
    if classes != [DEVICE_CLASS] or not (pods or top_up):
        return None
    finalizers = tuple(metadata.get("finalizers") or ())
    if "deletionTimestamp" in metadata and not top_up and FINALIZER not in finalizers:
        return None
    pod = metadata["namespace"], pods[0]["name"] if pods else ""
    return TopUpClaim(pod, metadata["name"], metadata["uid"], top_up, metadata["resourceVersion"], finalizers)


def _manifest(pod: Json, top_up: TopUp) -> Json:
    name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
    # Two leaders that overlap come to the same name, so only one of them books.
    digest = hashlib.sha256(f"{uid}/{top_up.container}".encode()).hexdigest()[:6]
    return {
        "metadata": {
            "name": f"{shorten(name, 200)}-top-up-{digest}-{top_up.generation}",
            "labels": {"app.kubernetes.io/name": "gpufrac", "app.kubernetes.io/component": "top-up"},
            "ownerReferences": [
                {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
            ],
            # With this and its reservation, deleting it frees nothing while the pod runs.
            "finalizers": [FINALIZER],
        },
        "spec": {"devices": {"requests": [{"name": REQUEST, "exactly": {"deviceClassName": DEVICE_CLASS}}]}},
    }


def _status(pod: Json, top_up: TopUp) -> Json:
    results = [
        {
            "request": REQUEST,
            "driver": DRIVER,
            "pool": size.pool,
            "device": size.device,
            "shareID": str(uuid.uuid4()),
            "consumedCapacity": {MEMORY: format_size(size.extra)},
        }
        for size in top_up.sizes
        if size.extra
    ]
    on_node = {"key": "metadata.name", "operator": "In", "values": [pod["spec"]["nodeName"]]}
    return {
        "allocation": {
            "devices": {"results": results, "config": top_up.config()},
            "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
            "allocationTimestamp": timestamp(),
        },
        "reservedFor": [{"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}],
    }
