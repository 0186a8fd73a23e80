"""Allocates a pod's claims as the scheduler would. The scheduler then only has to bind the pod."""

import json
import uuid
from collections.abc import Iterator, Mapping

from dra_driver.approvals import CONFLICT_ENDING
from dra_driver.cluster.fitting import Placed, Placement, amount_on
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.kube import CLAIMS, ApiError, Json, Kube
from dra_driver.names import DRIVER, FINALIZER, MEMORY, SHARES
from dra_driver.pod_actions import timestamp
from dra_driver.shares import allocation_of
from dra_driver.sizes import format_size


def allocations_for(pod: Pod, placement: Placement, snapshot: Snapshot) -> dict[str, Json]:
    """By the claim's name."""
    free = {each.gpu.pool: iter(each.gpu.free_devices) for each in placement}
    on_node = {"key": "metadata.name", "operator": "In", "values": [placement[0].gpu.node]}
    allocations = {}
    for use in pod.claims:
        if use.claim and (placed := [each for each in placement if each.need.claim == use.name]):
            devices = json.loads(snapshot.claims[f"{pod.namespace}/{use.claim}"].devices)
            classes = {each.ask.name: snapshot.classes[each.ask.device_class] for each in placed}
            allocations[use.claim] = {
                "devices": {
                    "results": [_result(each, free[each.gpu.pool]) for each in placed],
                    "config": list(_config(classes, devices)),
                },
                "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
                # With binding conditions on, the scheduler would add one, which an allocation does not allow.
                "allocationTimestamp": timestamp(),
            }
    return allocations


def _result(placed: Placed, free_devices: Iterator[str]) -> Json:
    gpu, ask = placed.gpu, placed.ask
    result: Json = {
        "request": ask.name,
        "driver": DRIVER,
        "pool": gpu.pool,
        "tolerations": [*ask.tolerations],
    }
    if gpu.published and gpu.published.slots:
        return result | {"device": next(free_devices)}
    consumed = {MEMORY: format_size(amount_on(ask, gpu)), SHARES: "1"}
    return result | {
        "device": gpu.device_names[0],
        "shareID": str(uuid.uuid4()),
        "consumedCapacity": consumed,
    }


def _config(classes: Mapping[str, Json], devices: Json) -> Iterator[Json]:
    for request, device_class in classes.items():
        for entry in device_class["spec"].get("config") or ():
            yield entry | {"source": "FromClass", "requests": [request]}
    for entry in devices.get("config") or ():
        yield entry | {"source": "FromClaim"}


def allocate(kube: Kube, namespace: str, name: str, allocation: Json) -> Json:
    """The claim afterwards. Raises ApiError. The guard judges this write like any other."""
    claim = kube.get(CLAIMS.path(namespace, name))
    if allocation_of(claim):
        return claim
    # Without the finalizer, Kubernetes would never release the claim.
    if FINALIZER not in (finalizers := claim["metadata"].get("finalizers", [])):
        metadata = _version(claim) | {"finalizers": [*finalizers, FINALIZER]}
        claim = kube.patch(CLAIMS.path(namespace, name), {"metadata": metadata})
    patch = {"metadata": _version(claim), "status": {"allocation": allocation}}
    return kube.patch(CLAIMS.path(namespace, name, "status"), patch)


def rehearse(kube: Kube, namespace: str, name: str, allocation: Json) -> None:
    """Raises ApiError if anything but the GPUs' present tenants would keep `allocate` from working."""
    try:
        kube.patch(
            CLAIMS.path(namespace, name, "status"), {"status": {"allocation": allocation}}, dryRun="All"
        )
    except ApiError as error:
        if CONFLICT_ENDING not in str(error):
            raise


def release_unused(kube: Kube, namespace: str, name: str) -> None:
    """Kubernetes never releases a claim that no pod was bound with. Raises ApiError."""
    claim = kube.find(CLAIMS.path(namespace, name))
    if claim and allocation_of(claim) and not claim["status"].get("reservedFor"):
        patch = {"metadata": _version(claim), "status": {"allocation": None}}
        kube.patch(CLAIMS.path(namespace, name, "status"), patch)


def _version(claim: Json) -> Json:
    return {"resourceVersion": claim["metadata"]["resourceVersion"]}
