"""Reads a pod with its claims and events, as far as the user may see them."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dra_driver.cluster.needs import PodClaim, extended_resource_claim
from dra_driver.cluster.node_filters import read_volumes
from dra_driver.cluster.pods import LIVE_PODS, Pod
from dra_driver.cluster.pods import read_pod as summarise_pod
from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EVICTIONS
from dra_driver.kube import (
    CLAIM_TEMPLATES,
    CLAIMS,
    CLASSES,
    EVENTS,
    PODS,
    ApiError,
    Json,
    Kube,
    tolerating,
)
from dra_driver.waiting.making_room import RoomFacts
from gpufrac.cluster.fetch import FORBIDDEN, NOT_FOUND, forbidden, listed, read_snapshot
from gpufrac.cluster.leader import read_leader
from gpufrac.explain.containers import has_crashed, statuses_of
from gpufrac.explain.story import PodFacts

_LOG_SECONDS = 5
# Anything else could mean something in a field selector.
_NAME = re.compile(r"[a-z0-9.-]+")


def read_pod(kube: Kube, namespace: str, name: str) -> PodFacts:
    if (pod := kube.find(PODS.path(namespace, name))) is None:
        raise not_found(kube, "pod", namespace, name)
    about = f"involvedObject.uid={pod['metadata']['uid']}"
    events = listed(kube, EVENTS.path(namespace), dict, fieldSelector=about)
    found = listed(kube, CLASSES.path(), lambda each: (each["metadata"]["name"], each))
    classes = None if found is None else dict(found)
    claims = list(_pod_claims(kube, pod, classes or {}))
    # A pod that has a node no longer competes with the rest of the cluster.
    node = pod["spec"].get("nodeName")
    snapshot = read_snapshot(kube, namespace, node=node, with_pods=not node)
    hidden = {
        "DeviceClasses": classes is None,
        "Events": events is None,
        "the pod's claims": any(each.devices is None and not each.missing for each in claims),
    }
    forbidden_here = forbidden(kind for kind, is_hidden in hidden.items() if is_hidden)
    unseen = tuple(dict.fromkeys((*snapshot.unseen, *forbidden_here)))
    room = _room_facts(kube, snapshot.pods.get(pod["metadata"]["uid"]))
    is_replica = "pod-template-hash" in pod["metadata"].get("labels", {})
    lacks_a_claim = is_replica and any(each.template_name and not each.claim for each in claims)
    neighbours = (
        listed(kube, PODS.path(namespace), summarise_pod, fieldSelector=LIVE_PODS) if lacks_a_claim else ()
    )
    return PodFacts(
        pod,
        claims,
        classes,
        sorted(events or (), key=_last_seen),
        replace(snapshot, unseen=unseen),
        room,
        dict(_logs(kube, pod)),
        neighbours or (),
    )


def not_found(kube: Kube, kind: str, namespace: str, name: str) -> GpufracError:
    """An evicted pod is deleted, but its event stays for a while."""
    missing, events = f"there is no {kind} {name!r} in namespace {namespace!r}", None
    if kind == "pod" and _NAME.fullmatch(name):
        with suppress(ApiError):
            events = listed(kube, EVENTS.path(namespace), dict, fieldSelector=f"involvedObject.name={name}")
    if evictions := [each for each in events or () if each.get("reason") in EVICTIONS]:
        last = max(evictions, key=_last_seen)
        return GpufracError(
            f"{missing} any more. {last['reason']} at {_last_seen(last)}: {last.get('message')}"
        )
    return GpufracError(f"{missing}: check the name, or pass -n")


def _logs(kube: Kube, pod: Json) -> Iterator[tuple[str, str]]:
    path = PODS.path(pod["metadata"]["namespace"], pod["metadata"]["name"], "log")
    for container in filter(has_crashed, statuses_of(pod)):
        # While it waits to be restarted, its current log is that of the run that failed.
        previous = "true" if "running" in container.get("state", {}) else ""
        query = {
            "container": container["name"],
            "previous": previous,
            "tailLines": "100",
            "limitBytes": "200000",
        }
        with suppress(ApiError):  # The finding does without.
            yield container["name"], kube.read(path, timeout=_LOG_SECONDS, **query).decode(errors="replace")


def _room_facts(kube: Kube, pod: Pod | None) -> RoomFacts | None:
    if pod is None:
        return None
    leader = read_leader(kube)
    with tolerating(FORBIDDEN):
        return RoomFacts(leader.settings if leader else None, read_volumes(pod, kube.find), time.time())
    return None


def _last_seen(event: Json) -> str:
    return str(event.get("lastTimestamp") or event.get("eventTime") or "")


def _pod_claims(kube: Kube, pod: Json, classes: dict[str, Json]) -> Iterator[PodClaim]:
    namespace, status = pod["metadata"]["namespace"], pod["status"]
    made = {each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses", ())}
    for each in pod["spec"].get("resourceClaims", ()):
        claim_name = each.get("resourceClaimName") or made.get(each["name"])
        entry = _fetch(
            kube, namespace, PodClaim(each["name"], claim_name, each.get("resourceClaimTemplateName"))
        )
        if entry.missing and claim_name and entry.template_name:  # It went when the pod ended.
            entry = _fetch(kube, namespace, PodClaim(entry.name, None, entry.template_name))
        yield entry
    if extended := status.get("extendedResourceClaimStatus"):
        yield _fetch(kube, namespace, PodClaim("", extended["resourceClaimName"]))
    elif expected := extended_resource_claim(pod, classes):
        yield expected


def _fetch(kube: Kube, namespace: str, entry: PodClaim) -> PodClaim:
    try:
        if entry.claim_name:
            claim = kube.get(CLAIMS.path(namespace, entry.claim_name))
            return replace(entry, claim=claim, devices=claim["spec"].get("devices", {}))
        template = kube.get(CLAIM_TEMPLATES.path(namespace, entry.template_name))
        return replace(entry, devices=template["spec"]["spec"].get("devices", {}))
    except ApiError as error:
        if error.status not in (FORBIDDEN, NOT_FOUND):
            raise
        return replace(entry, missing=error.status == NOT_FOUND)
