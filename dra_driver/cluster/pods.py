"""A pod, cut down to what decides where it can run and whether it may be evicted.

There may be 100,000 of them, so what a workload's replicas have in common is read once and shared.
"""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from dra_driver.cluster.idle_timeouts import IdleTimeout, read_idle_timeout
from dra_driver.cluster.node_selectors import LabelSelector, View
from dra_driver.kube import Json
from dra_driver.sizes import parse_exact_quantity

LIVE_PODS = "status.phase!=Succeeded,status.phase!=Failed"
DEFAULT_SCHEDULER = "default-scheduler"

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
# A Job is not among them: its pod would lose its work, and may use up the Job's retries.
_KEEP_REPLICAS = ("ReplicaSet", "StatefulSet", "ReplicationController")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_MOST_SHARED = 4096


class AffinityTerm(View):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


@dataclass(frozen=True, eq=False)
class PodSpec:
    """Like pods get the same object."""

    # What `Fitter` reads of a pod: its node selector, node affinity and tolerations.
    for_fitter: Json
    # Of the node, in thousandths.
    requests: Mapping[str, int]
    # Those that are required.
    affinity: tuple[AffinityTerm, ...] = ()
    anti_affinity: tuple[AffinityTerm, ...] = ()
    host_ports: frozenset[tuple[str, int]] = frozenset()
    must_spread: bool = False
    scheduler: str = DEFAULT_SCHEDULER
    may_preempt: bool = True
    runs_to_completion: bool = False
    grace_seconds: int = 30


@dataclass(frozen=True, slots=True)
class ClaimUse:
    """One of a pod's `resourceClaims`."""

    name: str
    # None until it has been made from its template.
    claim: str | None
    # Whether the pod names a claim that outlives it, and that other pods may use.
    is_standalone: bool = False


@dataclass(frozen=True, slots=True)
class Pod:
    uid: str
    namespace: str
    name: str
    spec: PodSpec
    labels: Mapping[str, str]
    # Empty until it is bound.
    node: str = ""
    priority: int = 0
    # When it started, or until then when it was created.
    since: float = 0
    # When its grace period ends, if it has been deleted.
    ends_by: float | None = None
    claims: tuple[ClaimUse, ...] = ()
    # The names of its PersistentVolumeClaims.
    volumes: tuple[str, ...] = ()
    # The UID of an owner that would put a like pod in its place.
    replaced_by: str = ""
    # Whether any owner might, a Job too.
    has_controller: bool = False
    may_move: bool = True
    idle_timeout: IdleTimeout | None = None
    is_pending: bool = True
    is_ready: bool = False
    is_queued_by_kueue: bool = False
    is_in_gang: bool = False
    # Why the scheduler found no node for it, in the scheduler's words.
    unschedulable: str = ""
    # The node whose CPU and RAM the scheduler keeps for it, having preempted pods there.
    nominated_to: str = ""
    # The name of the Deployment whose ReplicaSet owns it.
    deployment: str = ""

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_unschedulable(self) -> bool:
        """Whether the scheduler has tried it and found no node."""
        return bool(self.unschedulable and not self.node and self.ends_by is None)

    @property
    def is_waiting(self) -> bool:
        return self.is_unschedulable and bool(self.claims)


def read_pod(pod: Json) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    scheduled = conditions.get("PodScheduled", {})
    return Pod(
        uid=metadata["uid"],
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        spec=read_spec(pod),
        labels=_shared(tuple(labels.items())),
        node=sys.intern(spec.get("nodeName", "")),
        priority=spec.get("priority", 0),
        since=_seconds(status.get("startTime") or metadata["creationTimestamp"]),
        ends_by=_seconds(metadata["deletionTimestamp"]) if "deletionTimestamp" in metadata else None,
        claims=tuple(_claim_uses(spec, status)),
        volumes=tuple(
            each.get("persistentVolumeClaim", {}).get("claimName") or f"{metadata['name']}-{each['name']}"
            for each in spec.get("volumes") or ()
            if "persistentVolumeClaim" in each or "ephemeral" in each
        ),
        replaced_by=sys.intern(replacing_owner(pod)),
        has_controller=any(each.get("controller") for each in metadata.get("ownerReferences") or ()),
        may_move=annotations.get(_SAFE_TO_EVICT, "").strip().lower() != "false",
        idle_timeout=read_idle_timeout(pod),
        is_pending=status.get("phase", "Pending") == "Pending",
        is_ready=conditions.get("Ready", {}).get("status") == "True",
        is_queued_by_kueue=any(key.startswith("kueue.x-k8s.io/") for key in (*labels, *annotations)),
        is_in_gang="schedulingGroup" in spec or "workloadRef" in spec,
        unschedulable=scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else "",
        nominated_to=status.get("nominatedNodeName", ""),
        deployment=sys.intern(_deployment_of(metadata, labels)),
    )


def _deployment_of(metadata: Json, labels: Mapping[str, str]) -> str:
    suffix = f"-{labels.get('pod-template-hash')}"
    sets = (
        each.get("name", "") for each in metadata.get("ownerReferences") or () if each["kind"] == "ReplicaSet"
    )
    return next((name.removesuffix(suffix) for name in sets if name.endswith(suffix)), "")


def read_spec(pod: Json) -> PodSpec:
    """Also of a pod that is still being admitted."""
    return _read_spec(json.dumps(_essentials(pod["spec"], pod.get("status") or {})))


def replacing_owner(pod: Json) -> str:
    owners = pod["metadata"].get("ownerReferences") or ()
    return next((o["uid"] for o in owners if o.get("controller") and o["kind"] in _KEEP_REPLICAS), "")


def read_amounts(quantities: Mapping[str, str] | None) -> Counter[str]:
    """Of a node's resources, in thousandths."""
    return Counter({name: _thousandths(text) for name, text in (quantities or {}).items()})


def _claim_uses(spec: Json, status: Json) -> Iterable[ClaimUse]:
    made = {each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses") or ()}
    for each in spec.get("resourceClaims") or ():
        named = each.get("resourceClaimName")
        yield ClaimUse(sys.intern(each["name"]), named or made.get(each["name"]), bool(named))
    if extended := status.get("extendedResourceClaimStatus"):
        yield ClaimUse("", extended["resourceClaimName"])


def _essentials(spec: Json, status: Json) -> Json:
    """The parts of a pod that `PodSpec` has, which leaves out all that differs between replicas."""
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    # While a container is being resized, the scheduler counts the larger of what it has and what it asks.
    actual = {each["name"]: each.get("resources", {}).get("requests") for each in statuses}
    containers = {
        kind: [
            {
                "requests": [each.get("resources", {}).get("requests"), actual.get(each["name"])],
                "ports": [port for port in each.get("ports", ()) if port.get("hostPort")],
                "isSidecar": each.get("restartPolicy") == "Always",
            }
            for each in spec.get(kind, ())
        ]
        for kind in ("initContainers", "containers")
    }
    kept = (
        "nodeSelector tolerations topologySpreadConstraints resources overhead schedulerName "
        "preemptionPolicy restartPolicy terminationGracePeriodSeconds"
    )
    # Placement gives each replica preferences of its own.
    affinity = {
        kind: {_REQUIRED: terms[_REQUIRED]}
        for kind, terms in spec.get("affinity", {}).items()
        if _REQUIRED in terms
    }
    return (
        containers | {"affinity": affinity} | {field: spec[field] for field in kept.split() if field in spec}
    )


@lru_cache(_MOST_SHARED)
def _read_spec(essentials: str) -> PodSpec:
    spec = json.loads(essentials)
    affinity = spec["affinity"]
    attracted, repelled = (
        tuple(map(AffinityTerm.model_validate, affinity.get(kind, {}).get(_REQUIRED, ())))
        for kind in ("podAffinity", "podAntiAffinity")
    )
    for_fitter = {field: spec[field] for field in ("nodeSelector", "tolerations") if field in spec}
    return PodSpec(
        for_fitter={"spec": for_fitter | {"affinity": {"nodeAffinity": affinity.get("nodeAffinity")}}},
        requests=_requests(spec),
        affinity=attracted,
        anti_affinity=repelled,
        host_ports=frozenset(
            (port.get("protocol", "TCP"), port["hostPort"])
            for each in (*spec["initContainers"], *spec["containers"])
            for port in each["ports"]
        ),
        must_spread=any(
            each["whenUnsatisfiable"] == "DoNotSchedule" for each in spec.get("topologySpreadConstraints", ())
        ),
        scheduler=spec.get("schedulerName", DEFAULT_SCHEDULER),
        may_preempt=spec.get("preemptionPolicy") != "Never",
        runs_to_completion=spec.get("restartPolicy", "Always") != "Always",
        grace_seconds=spec.get("terminationGracePeriodSeconds", 30),
    )


def _requests(spec: Json) -> dict[str, int]:
    """As Kubernetes adds them up: an init container runs beside the sidecars before it, and nothing else."""

    def asked(container: Json) -> Counter[str]:
        wanted, actual = map(read_amounts, container["requests"])
        return wanted | actual

    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for each in spec["initContainers"]:
        peak |= running + asked(each)
        if each["isSidecar"]:
            running += asked(each)
    peak |= sum(map(asked, spec["containers"]), running)
    whole_pod = read_amounts(spec.get("resources", {}).get("requests"))
    return dict(Counter({**peak, **whole_pod}) + read_amounts({**spec.get("overhead", {}), "pods": "1"}))


@lru_cache(_MOST_SHARED)
def _thousandths(quantity: str) -> int:
    try:
        return math.ceil(parse_exact_quantity(quantity) * 1000)
    except ValueError:  # The API server has checked it, so it is merely enormous.
        return 1 << 100


@lru_cache(_MOST_SHARED)
def _shared(labels: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    return dict(labels)


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
