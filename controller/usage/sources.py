"""What usage needs of claims, pods and namespaces."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from dra_driver.cluster.snapshot import read_shares
from dra_driver.kube import Json
from dra_driver.shares import allocation_of, read_grants
from dra_driver.top_ups import read_top_up
from dra_driver.usage_series import share_label, short_id

_MOST_LABELS = 32
# Kubernetes and Helm set these, to values by which nobody groups costs. Each is a series for each share.
_NOISE = frozenset(
    {
        "apps.kubernetes.io/pod-index",
        "batch.kubernetes.io/controller-uid",
        "batch.kubernetes.io/job-completion-index",
        "controller-revision-hash",
        "controller-uid",
        "helm.sh/chart",
        "job-name",
        "kubernetes.io/metadata.name",
        "pod-template-generation",
        "pod-template-hash",
        "statefulset.kubernetes.io/pod-name",
    }
)


@dataclass(frozen=True, slots=True)
class Booking:
    """A share, for as long as one pod is the first that it is reserved for."""

    id: str
    share: str
    namespace: str
    claim: str
    pod: str
    uid: str
    node: str
    pool: str
    mode: str
    # None for a slot, whose size the slice tells.
    memory: int | None


@dataclass(frozen=True, slots=True)
class Tenant:
    labels: Mapping[str, str]
    # The first container that uses each claim, by the claim's name.
    containers: Mapping[str, str]


def read_bookings(claim: Json) -> tuple[Booking, ...] | None:
    if not (grants := read_grants(allocation_of(claim))):
        return None
    # The controller allocates a claim for which it has made room before the scheduler reserves it.
    owners = (each for each in claim["metadata"].get("ownerReferences") or () if each.get("kind") == "Pod")
    first: Json = next(iter(claim["status"].get("reservedFor") or owners), {})
    holder = first["name"] if first.get("resource") == "pods" or first.get("kind") == "Pod" else None
    bookings, top_up = [], read_top_up(claim)
    for grant, share in zip(grants, read_shares(claim), strict=True):
        label = share_label(claim["metadata"]["uid"], grant.device, grant.share_id)
        # A top-up is a booking of its own, but the node measures the use of the share that it adds to.
        sizes = (size for size in top_up.sizes if size.pool == grant.pool) if top_up else ()
        topped = (share_label(top_up.claim_uid, size.device, size.share_id) for size in sizes if top_up)
        booking = Booking(
            id=short_id(label, first.get("uid", "")),
            share=next(topped, label),
            namespace=share.namespace,
            claim=share.tops_up or share.claim,
            pod=holder or share.holder,
            uid=first.get("uid") or claim["metadata"]["uid"],
            node=share.node,
            pool=share.pool,
            mode=share.mode or "invalid",
            memory=None if grant.amount is None else share.memory,
        )
        if booking.memory != 0:
            bookings.append(booking)
    return tuple(bookings)


def read_tenant(pod: Json) -> Tenant | None:
    """None for a pod with no claim."""
    spec, status = pod["spec"], pod.get("status") or {}
    claims = {each["name"]: each.get("resourceClaimName") for each in spec.get("resourceClaims") or ()}
    claims |= {
        each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses") or ()
    }
    containers: dict[str, str] = {}
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        for used in container.get("resources", {}).get("claims") or ():
            containers.setdefault(claims.get(used["name"]) or "", container["name"])
    if extended := status.get("extendedResourceClaimStatus"):
        containers[extended["resourceClaimName"]] = extended["requestMappings"][0]["containerName"]
    return Tenant(read_labels(pod), containers) if claims or containers else None


def read_labels(item: Json) -> dict[str, str]:
    labels = (item["metadata"].get("labels") or {}).items()
    kept = sorted((key, value) for key, value in labels if value and key not in _NOISE)
    return {sys.intern(key): sys.intern(value) for key, value in kept[:_MOST_LABELS]}
