"""Reads what a namespace's pending pods wait for."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta

from controller.budget.line import Waiter
from controller.budget.pod_groups import group_name, group_path, group_reader
from controller.budget.rules import Draft, Turn, pod_claim_key
from dra_driver.charges import Tariff, Wanted
from dra_driver.kube import PODS, Json, Kube
from dra_driver.names import DRIVER

ANNOTATION = f"{DRIVER}/budget-retry"
"""Written by the controller on a pod or PodGroup that waits for a budget, so that Kubernetes tries it again.
"""
# As long as Cluster Autoscaler waits for a node.
_TRIED_ENOUGH = timedelta(minutes=15)
_JUST_NOW = timedelta(minutes=5)

_NO_NODE = re.compile(r"0/\d+ nodes are available|no nodes available")
# A node got as far as its GPUs or would have room without other pods, or it was a claim that was missing.
_ONLY_FULL = re.compile("cannot allocate all claims|no preemption victims|resourceclaim", re.IGNORECASE)


def template_claims(owner: Json, group: Json | None = None) -> Mapping[str, str]:
    """The template of each claim that a pod or a PodGroup is to own, by the claim's key.

    The status is no guide to which exist, since it goes on naming one that has been withdrawn.
    """
    shared = (group["spec"].get("resourceClaims") or ()) if group else ()
    statuses = (owner.get("status") or {}).get("resourceClaimStatuses") or ()
    needless = {each["name"] for each in statuses if not each.get("resourceClaimName")}
    return {
        pod_claim_key(owner["metadata"]["uid"], each["name"]): each["resourceClaimTemplateName"]
        for each in owner["spec"].get("resourceClaims") or ()
        if each.get("resourceClaimTemplateName") and each["name"] not in needless and each not in shared
    }


def turn_of(owner: Json) -> Turn:
    metadata = owner["metadata"]
    priority = owner["spec"].get("priority") or 0
    return Turn(priority=priority, created=metadata["creationTimestamp"], name=metadata["name"])


def last_woken(owner: Json) -> str:
    return str((owner["metadata"].get("annotations") or {}).get(ANNOTATION, ""))


def was_just_woken(owner: Json) -> bool:
    now = datetime.now(UTC)
    return (now - _JUST_NOW).isoformat() < last_woken(owner) < (now + _JUST_NOW).isoformat()


def why_unschedulable(pod: Json) -> str:
    """The scheduler's words, if its last attempt found no node."""
    conditions = (pod.get("status") or {}).get("conditions") or ()
    refusals = (each for each in conditions if each.get("reason") == "Unschedulable")
    return next((each.get("message", "") for each in refusals if each["type"] == "PodScheduled"), "")


def is_stuck(pod: Json) -> bool:
    """Whether something other than a full cluster keeps it waiting, as far as the pod shows."""
    if pod["spec"].get("schedulingGates") or pod["spec"].get("nodeName"):
        return True
    why = why_unschedulable(pod)
    short_of_room = ("Insufficient" in why or "Too many pods" in why) and "not helpful" not in why
    return bool(_NO_NODE.match(why)) and not (_ONLY_FULL.search(why) or short_of_room)


def pending_owners(kube: Kube, namespace: str) -> list[tuple[Json, str, Mapping[str, str]]]:
    """Pods with claims and their PodGroups, each with the path of its status and its `template_claims`."""
    found, read_group = {}, group_reader(kube, namespace)
    for pod in kube.items(PODS.path(namespace), fieldSelector="status.phase=Pending"):
        if not pod["spec"].get("resourceClaims"):
            continue
        if group := read_group(name := group_name(pod)):
            path = group_path(group["apiVersion"], namespace, name, "status")
            found[path] = group, path, template_claims(group)
        path = PODS.path(namespace, pod["metadata"]["name"], "status")
        found[path] = _essentials(pod), path, template_claims(pod, group)
    return [each for each in found.values() if not each[0]["metadata"].get("deletionTimestamp")]


def _essentials(pod: Json) -> Json:
    """There may be thousands."""
    kept = {
        "metadata": ("namespace", "name", "uid", "resourceVersion", "creationTimestamp", "deletionTimestamp"),
        "spec": ("priority", "nodeName", "schedulingGates", "schedulingGroup", "resourceClaims"),
        "status": ("conditions", "resourceClaimStatuses"),
    }
    small = {part: {k: pod[part][k] for k in keys if k in pod.get(part, ())} for part, keys in kept.items()}
    small["metadata"]["annotations"] = {ANNOTATION: last_woken(pod)}
    return small


def read_waiters(
    owners: list[tuple[Json, str, Mapping[str, str]]],
    read_template: Callable[[str], Wanted | None],
    draft: Draft,
    tariff: Tariff,
) -> Iterator[Waiter]:
    """A claim that several pods share goes with the foremost of them."""
    long_ago, taken = f"{datetime.now(UTC) - _TRIED_ENOUGH:%Y-%m-%dT%H:%M:%SZ}", set()
    for owner, _, templates in sorted(owners, key=lambda each: (is_stuck(each[0]), turn_of(each[0]).rank)):
        spec = owner["spec"]
        keys = [*templates, *(each.get("resourceClaimName") for each in spec.get("resourceClaims") or ())]
        existing = [draft.claim(key) for key in dict.fromkeys(keys) if key and key not in taken]
        taken.update(keys)
        ours = [claim for claim in existing if claim and tariff.charge(claim.demand)]
        claims = [claim for claim in ours if isinstance(claim.demand, Wanted)]
        absent = [read_template(name) for key, name in templates.items() if not draft.holds(key)]
        wanted = [*filter(None, absent), *(claim.demand for claim in claims)]
        lacks = sum(tariff.charge(each) for each in absent if each)
        holds = sum(tariff.charge(claim.demand) for claim in claims)
        if lacks or holds:
            yield Waiter(
                uid=owner["metadata"]["uid"],
                turn=turn_of(owner),
                lacks=lacks,
                holds=holds,
                allocated=sum(tariff.charge(claim.demand) for claim in ours) - holds,
                claims=claims,
                stuck=is_stuck(owner) or not all(map(tariff.can_place, wanted)),
                hindered=None in absent,
                tried_enough=bool(why_unschedulable(owner)) and all(c.created < long_ago for c in claims),
                woken=last_woken(owner),
            )
