"""Reads what `doctor` needs to know about a cluster. Its only writes are dry runs.

Whatever the user may not read becomes an `Unreadable`, so that the other checks still run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import yaml

from dra_driver import assets
from dra_driver.claims import Claim, Result
from dra_driver.gate_probe import dry_run_request, keeps_subrequests, probe_gates
from dra_driver.kube import CLAIMS, CLASSES, NODES, PODS, SLICES, ApiError, Json, Kube, Resource
from dra_driver.names import CLASS_OF_MODE, Mode
from dra_driver.shares import Grant, allocation_of, read_grants
from gpufrac.doctor.findings import Unreadable
from gpufrac.doctor.quotas import QuotaFacts, read_quotas
from gpufrac.doctor.schedulers import GATE, Scheduler, find_schedulers
from gpufrac.doctor.stranding import BoundPod, read_bound_pods

T = TypeVar("T")

TAINTS_GATE = "DRADeviceTaints"
LISTS_GATE = "DRAPrioritizedList"

_DEPLOYMENTS = Resource("apps/v1", "deployments")
_MUTATING = Resource("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")
_VALIDATING = Resource("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations")


@dataclass(frozen=True)
class Node:
    name: str
    kubelet_version: str
    labels: Mapping[str, str]
    allocatable: Mapping[str, str]


@dataclass(frozen=True)
class Answer:
    """What the API server said to a dry run. `status` is 201 if it would have stored the object."""

    status: int
    message: str = ""


@dataclass(frozen=True)
class ClusterFacts:
    version: str
    gates: Mapping[str, bool] | Unreadable
    classes: Mapping[str, Json] | Unreadable
    shipped_classes: Mapping[str, Json]
    # Of every driver.
    slices: Sequence[Json] | Unreadable
    nodes: Sequence[Node] | Unreadable
    allocations: Mapping[str, Sequence[Grant | Result]] | Unreadable
    # The names of the webhooks in each configuration.
    mutating: Mapping[str, Sequence[str]] | Unreadable
    validating: Mapping[str, Sequence[str]] | Unreadable
    # To a claim that only gpufrac's webhook would refuse.
    bad_claim: Answer
    schedulers: Sequence[Scheduler] | Unreadable
    quotas: QuotaFacts | Unreadable = field(default_factory=QuotaFacts)
    pods: Sequence[BoundPod] | Unreadable = ()


def read_cluster(kube: Kube, namespace: str) -> ClusterFacts:
    """Raises ApiError only if the cluster cannot be reached at all."""
    return ClusterFacts(
        version=kube.get("/version")["gitVersion"],
        gates=_attempt(lambda: _gates(kube, namespace)),
        classes=_attempt(
            lambda: {each["metadata"]["name"]: each["spec"] for each in kube.items(CLASSES.path())}
        ),
        shipped_classes=shipped_classes(),
        slices=_attempt(lambda: list(kube.items(SLICES.path()))),
        nodes=_attempt(lambda: [_node(each) for each in kube.items(NODES.path())]),
        allocations=_attempt(lambda: grants_by_claim(kube)),
        mutating=_attempt(lambda: _webhooks(kube, _MUTATING)),
        validating=_attempt(lambda: _webhooks(kube, _VALIDATING)),
        bad_claim=_send_bad_claim(kube, namespace),
        schedulers=_attempt(lambda: _schedulers(kube)),
        quotas=_attempt(lambda: read_quotas(kube)),
        pods=_attempt(lambda: read_bound_pods(kube)),
    )


def shipped_classes() -> dict[str, Json]:
    folder = assets.folder("deviceclasses")
    return {
        name: yaml.safe_load((folder / f"{name}.yaml").read_text())["spec"] for name in CLASS_OF_MODE.values()
    }


def grants_by_claim(kube: Kube) -> dict[str, list[Grant]]:
    """What each allocated claim has of gpufrac's, admin access included, by namespace/name."""
    return {
        "{namespace}/{name}".format_map(claim["metadata"]): read_grants(allocation, admin_access=True)
        for claim in kube.items(CLAIMS.path())
        if (allocation := allocation_of(claim))
    }


def read_allocations(kube: Kube) -> dict[str, list[Result]]:
    """`grants_by_claim` as it was released. Nothing in gpufrac calls it."""
    claims = map(Claim.model_validate, kube.items(CLAIMS.path()))
    return {
        f"{claim.metadata.namespace}/{claim.metadata.name}": claim.status.allocation.our_results
        for claim in claims
        if claim.status.allocation
    }


def _attempt(read: Callable[[], T]) -> T | Unreadable:
    try:
        return read()
    except ApiError as error:
        return Unreadable(str(error))


def _gates(kube: Kube, namespace: str) -> dict[str, bool]:
    capacity, taints = probe_gates(kube, namespace)
    return {GATE: capacity, TAINTS_GATE: taints, LISTS_GATE: keeps_subrequests(kube, namespace)}


def _send_bad_claim(kube: Kube, namespace: str) -> Answer:
    more_than_a_claim_holds = {"deviceClassName": CLASS_OF_MODE[Mode.TIME_SLICING], "count": 100}
    try:
        dry_run_request(kube, namespace, {"exactly": more_than_a_claim_holds})
    except ApiError as error:
        return Answer(error.status, str(error))
    return Answer(201)


def _node(node: Json) -> Node:
    metadata, status = node["metadata"], node.get("status", {})
    version = status.get("nodeInfo", {}).get("kubeletVersion", "")
    return Node(metadata["name"], version, metadata.get("labels", {}), status.get("allocatable", {}))


def _webhooks(kube: Kube, resource: Resource) -> dict[str, list[str]]:
    return {
        each["metadata"]["name"]: [webhook["name"] for webhook in each.get("webhooks") or []]
        for each in kube.items(resource.path())
    }


def _schedulers(kube: Kube) -> list[Scheduler]:
    static_pods = kube.items(PODS.path("kube-system"), labelSelector="component=kube-scheduler")
    deployments = (each for each in kube.items(_DEPLOYMENTS.path()) if each["spec"].get("replicas") != 0)
    return [
        found
        for workloads in (static_pods, deployments)
        for each in workloads
        for found in find_schedulers(each)
    ]
