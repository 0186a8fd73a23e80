"""What the plugin and the controller both do to pods: tell them something, and evict them."""

import time
from datetime import UTC, datetime

from dra_driver.kube import PODS, Json, Kube
from dra_driver.names import shorten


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
