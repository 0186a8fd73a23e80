"""What the plugin and the controller both do to pods: tell them something, and evict them."""

import logging
import time
from datetime import UTC, datetime

from dra_driver.kube import EVENTS, PODS, ApiError, Json, Kube, tolerating
from dra_driver.names import shorten

log = logging.getLogger(__name__)


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def new_event(subject: Json, kind: str, reason: str, message: str, source: Json, key: str = "") -> Json:
    """`subject` refers to a pod or a node, and `kind` is Normal or Warning. `key` ends the event's name."""
    now = timestamp()
    return {
        "metadata": {"name": f"{shorten(subject['name'], 230)}.{key or format(time.time_ns(), 'x')}"},
        "involvedObject": {"apiVersion": "v1", **subject},
        "type": kind,
        "reason": reason,
        "message": message[:1024],
        "source": source,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def tell_pod(
    kube: Kube, pod: tuple[str, str, str], kind: str, reason: str, message: str, key: str = ""
) -> None:
    """From the controller. `pod` is a namespace, a name and a UID, and has only one event with a `key`."""
    namespace, name, uid = pod
    log.info("%s/%s: %s", namespace, name, message, extra={"reason": reason})
    subject = {"kind": "Pod", "namespace": namespace, "name": name, "uid": uid}
    event = new_event(subject, kind, reason, message, {"component": "gpufrac-controller"}, key)
    try:
        with tolerating(409):
            kube.create(EVENTS.path(namespace), event)
    except ApiError as error:
        log.warning("cannot write that as an event: %s", error)


def evict(kube: Kube, namespace: str, name: str, uid: str, *, dry_run: bool = False) -> None:
    """Raises ApiError, with status 429 if a disruption budget forbids it."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        # A StatefulSet's next pod has the same name.
        "deleteOptions": {"preconditions": {"uid": uid}},
    }
    kube.create(PODS.path(namespace, name, "eviction"), eviction, dryRun="All" if dry_run else "")
