"""The event in which the controller tells a pod why it waits, for those who cannot see the whole cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from dra_driver.cluster.pods import Pod
from dra_driver.event_reasons import EventReason
from dra_driver.kube import Json
from dra_driver.names import DRIVER, shorten
from dra_driver.pod_actions import new_event
from dra_driver.waiting.reasons import Finding

EVENT = EventReason.WAITING_FOR_GPU
_ANNOTATION = f"{DRIVER}/findings"
"""Written by the controller on a `WaitingForGpu` event: the reasons as JSON, since the message may be cut
short.
"""
_FINDINGS = TypeAdapter(tuple[Finding, ...])


@dataclass(frozen=True, slots=True)
class Notice:
    pod_uid: str
    findings: tuple[Finding, ...]
    written_at: str


def notice_name(pod: Pod) -> str:
    """A pod has one such event, which is rewritten, so that it never shows a reason that has passed."""
    return f"{shorten(pod.name, 200)}.gpu-{pod.uid}"


def write_notice(pod: Pod, findings: Sequence[Finding]) -> Json:
    subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    message = " ".join(f"{each.reason}: {each.message} {each.fix}" for each in findings)
    annotations = {_ANNOTATION: _FINDINGS.dump_json(tuple(findings)).decode()}
    event = new_event(subject, "Warning", EVENT, message, {"component": "gpufrac-controller"})
    return event | {"metadata": {"name": notice_name(pod), "annotations": annotations}}


def read_notice(event: Json) -> Notice | None:
    """None for any other event, and for one with a reason from a later release."""
    try:
        findings = _FINDINGS.validate_json(
            event.get("metadata", {}).get("annotations", {}).get(_ANNOTATION, "")
        )
    except ValidationError:
        return None
    uid = event["involvedObject"].get("uid", "")
    return Notice(uid, findings, event.get("lastTimestamp") or "") if findings else None
