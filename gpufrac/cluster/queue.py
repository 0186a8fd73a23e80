"""The pods that wait for a GPU, with the reasons that their events give. A tenant can read all of it."""

from dataclasses import dataclass

from dra_driver.kube import EVENTS, PODS, Json, Kube
from dra_driver.waiting.notices import EVENT, read_notice
from dra_driver.waiting.reasons import Finding, Reason
from gpufrac.cluster.fetch import listed
from gpufrac.explain.team_limits import awaits_its_turn, refused_allocation

_UNPLACED = "status.phase=Pending,spec.nodeName="


@dataclass(frozen=True)
class WaitingPod:
    namespace: str
    name: str
    findings: tuple[Finding, ...]


def read_queue(kube: Kube, namespace: str | None, fallback: str) -> list[WaitingPod] | None:
    """Of `namespace`, or of all, or else of `fallback`. None if even that is forbidden."""
    for where in [namespace] if namespace else [None, fallback]:
        if (pods := listed(kube, PODS.path(where), dict, fieldSelector=_UNPLACED)) is not None:
            return _with_reasons(kube, where, pods) if pods else []
    return None


def _with_reasons(kube: Kube, namespace: str | None, pods: list[Json]) -> list[WaitingPod] | None:
    notices = listed(kube, EVENTS.path(namespace), read_notice, fieldSelector=f"reason={EVENT}")
    failures = listed(kube, EVENTS.path(namespace), dict, fieldSelector="reason=FailedResourceClaimCreation")
    if notices is None or failures is None:
        return None
    told = {each.pod_uid: each.findings for each in notices if each}
    failures.sort(key=lambda each: each.get("lastTimestamp") or "")
    refused = {each["involvedObject"].get("uid"): each.get("message", "") for each in failures}
    waiting = []
    for pod in pods:
        metadata = pod["metadata"]
        findings = _before_the_search(pod, refused.get(metadata["uid"])) or told.get(metadata["uid"])
        if findings and "deletionTimestamp" not in metadata:
            waiting.append(WaitingPod(metadata["namespace"], metadata["name"], findings))
    return waiting


def _before_the_search(pod: Json, refusal: str | None) -> tuple[Finding, ...]:
    from_templates = sum(
        "resourceClaimTemplateName" in each for each in pod["spec"].get("resourceClaims", ())
    )
    if refusal and len(pod["status"].get("resourceClaimStatuses", ())) < from_templates:
        message = f"Its claim cannot be created: {refusal}"
        return (awaits_its_turn(refusal) or Finding(Reason.CLAIM_NOT_CREATED, message, "Remove that cause."),)
    return tuple(refused_allocation(pod))
