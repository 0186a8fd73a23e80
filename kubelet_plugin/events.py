"""Tells the API server what the node did, in the background: no pod ever waits for a report."""

import json
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial

from dra_driver.event_reasons import EventReason
from dra_driver.kube import CLAIMS, EVENTS, ApiError, Json, Kube, tolerating
from dra_driver.names import DRIVER
from dra_driver.pod_actions import new_event, timestamp
from dra_driver.sizes import format_size
from dra_driver.top_ups import ANSWER_KEY
from kubelet_plugin.records import PodRef, Record, Share

log = logging.getLogger(__name__)

# Background work that a call has woken waits this long, so as not to hold the interpreter while it ends.
YIELD_SECONDS = 0.01

_BACKLOG = 2000
# Past this, a waiting report keeps no copy of its claim, so an outage of the API server costs little memory.
_SHORT_BACKLOG = 100
_REPEAT_SECONDS = 300
_LASTING = ("index", "use", ANSWER_KEY)
_PAUSES = (0.1, 0.5, 2, 5, 10)


class Reporter:
    def __init__(
        self, kube: Kube, node: str, latest: Callable[[str], Record | None] = lambda uid: None
    ) -> None:
        """`latest` gives a claim's record, which may have been resized since a report of it was queued."""
        self._latest = latest
        self._kube = kube
        self._node = node
        self._backlog: queue.Queue[Callable[[], object]] = queue.Queue(_BACKLOG)
        self._recent: dict[tuple[str, str, str], float] = {}
        self._recent_lock = threading.Lock()
        # The UIDs of the last claims whose status cannot be written.
        self._frozen: deque[str] = deque(maxlen=_BACKLOG)

    def start(self) -> None:
        threading.Thread(target=self._work, name="reports", daemon=True).start()

    def warn_pod(self, pod: PodRef, reason: str, message: str) -> None:
        subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
        if self._is_repeat((pod.uid, reason, message)):
            return
        if pod.name:
            self._event(subject, "Warning", reason, message)
        else:  # Recovery may know only its UID.
            self.tell_node(reason, f"Pod {pod.uid} in {pod.namespace}: {message}")

    def tell_node(self, reason: str, message: str, *, warning: bool = True) -> None:
        # `kubectl describe node` finds events whose UID is the node's name, as the kubelet writes them.
        subject = {"kind": "Node", "name": self._node, "uid": self._node}
        self._event(subject, "Warning" if warning else "Normal", reason, message)

    def log_later(self, logger: logging.Logger, message: str, *arguments: object, **fields: object) -> None:
        """Keeps the writing of a line off a pod's path. It still names the claim and the span."""
        self._submit(partial(copy_context().run, logger.info, message, *arguments, extra=fields))

    def describe_shares(
        self, record: Record, fetched: bytes | None = None, more: Mapping[int, Json] | None = None
    ) -> None:
        """`fetched` is the claim as prepare read it, which saves the first try from reading it again.

        `more` adds to the data of shares, by their places in the record.
        """
        if record.uid in self._frozen:
            return
        known = [fetched] if fetched and self._backlog.qsize() < _SHORT_BACKLOG else []

        def report() -> None:
            if known:
                with suppress(ApiError):  # Most likely out of date, which is no reason for a pause.
                    self._write_status(record, json.loads(known.pop()), more or {})
                    return
            self.describe_shares_now(record, more or {})

        self._submit(report)

    def describe_shares_now(self, record: Record, more: Mapping[int, Json]) -> None:
        """It waits for the API server, and raises ApiError."""
        self._write_status(record, self._kube.find(CLAIMS.path(record.namespace, record.name)), more)

    def amend_shares(self, record: Record, key: str, values: Mapping[int, Json]) -> None:
        """Sets `key` in the status of the shares with these indexes, and removes it from the others.

        It waits for the API server, and raises ApiError.
        """
        claim = self._kube.find(CLAIMS.path(record.namespace, record.name))
        if not claim or not _is_allocated(claim, record):
            return
        present, amended = _our_statuses(claim), []
        for index, share in enumerate(record.shares):
            status = present.get((share.device, share.share_id)) or _device_status(share)
            data = {name: value for name, value in status.get("data", {}).items() if name != key}
            amended.append(status | {"data": data | ({key: values[index]} if index in values else {})})
        self._patch_status(record, claim, amended)

    def _event(self, subject: Json, kind: str, reason: str, message: str) -> None:
        level = logging.WARNING if kind == "Warning" else logging.INFO
        log.log(level, message, extra={"reason": reason, subject["kind"].lower(): subject["name"]})
        event = new_event(subject, kind, reason, message, {"component": "gpufrac", "host": self._node})
        self._submit(partial(self._create_event, subject.get("namespace") or "default", event))

    def _is_repeat(self, event: tuple[str, str, str]) -> bool:
        """A container in a restart loop is refused for the same reason again and again."""
        now = time.monotonic()
        with self._recent_lock:
            self._recent = {key: at for key, at in self._recent.items() if now - at < _REPEAT_SECONDS}
            repeated = event in self._recent
            self._recent.setdefault(event, now)
        return repeated

    def _create_event(self, namespace: str, event: Json) -> None:
        with tolerating(409):  # An earlier try got through.
            self._kube.create(EVENTS.path(namespace), event)

    def _unwritable(self, record: Record) -> None:
        """The API server keeps opaque parameters byte for byte, but drops their spaces to apply a patch. It
        then refuses its own result, as a change to the allocation.
        """
        self._frozen.append(record.uid)
        message = (
            f"The pod is not affected, but its limit and use cannot be shown in ResourceClaim {record.name}: "
            "Kubernetes refuses every patch of a claim whose opaque parameters, or whose class's, were "
            "created as JSON with spaces. Create it with kubectl, with server-side apply or as compact JSON"
        )
        for pod in record.pods:
            self.warn_pod(pod, EventReason.CLAIM_STATUS_REFUSED, message)

    def _write_status(self, record: Record, claim: Json | None, more: Mapping[int, Json]) -> None:
        if not claim or not _is_allocated(claim, record):
            return
        present, statuses = _our_statuses(claim), []
        record = self._latest(record.uid) or record
        for index, share in enumerate(record.shares):
            status = _device_status(share)
            if old := present.get((share.device, share.share_id)):
                # A new prepare starts afresh, but for what is written again only when it changes.
                kept = {key: each for key, each in old.get("data", {}).items() if more or key in _LASTING}
                kept.pop("resizedFrom", None)
                status = old | {"data": kept | status["data"]}
            statuses.append(status | {"data": status["data"] | more.get(index, {})})
        self._patch_status(record, claim, statuses)

    def _patch_status(self, record: Record, claim: Json, statuses: list[Json]) -> None:
        if record.uid in self._frozen:
            return
        present = claim["status"].get("devices", [])
        ours = {(each["device"], each.get("shareID")): each for each in statuses}
        if [d.get("data") for d in present if d["driver"] == DRIVER] == [d["data"] for d in ours.values()]:
            return
        patch = {
            # The list is replaced as a whole, so another driver's write must not slip in between.
            "metadata": {"resourceVersion": claim["metadata"]["resourceVersion"]},
            "status": {"devices": [*(d for d in present if d["driver"] != DRIVER), *ours.values()]},
        }
        try:
            self._kube.patch(CLAIMS.path(record.namespace, record.name, "status"), patch)
        except ApiError as error:
            if "is invalid: status.allocation" not in str(error):
                raise
            self._unwritable(record)

    def _submit(self, report: Callable[[], object]) -> None:
        try:
            self._backlog.put_nowait(report)
        except queue.Full:
            log.warning("dropping a report: %d are waiting for the API server", _BACKLOG)

    def _work(self) -> None:
        while True:
            was_idle = self._backlog.empty()
            report = self._backlog.get()
            if was_idle:
                time.sleep(YIELD_SECONDS)
            for pause in _PAUSES:
                try:
                    report()
                    break
                except ApiError as error:
                    if 400 <= error.status < 500 and error.status not in (409, 429):
                        log.log(
                            logging.DEBUG if error.status == 404 else logging.WARNING, "report: %s", error
                        )
                        break
                    time.sleep(pause)
                except Exception:
                    log.exception("a report failed")
                    break


def _is_allocated(claim: Json, record: Record) -> bool:
    return claim["metadata"]["uid"] == record.uid and "allocation" in claim["status"]


def _our_statuses(claim: Json) -> dict[tuple[str, str | None], Json]:
    devices = claim["status"].get("devices", [])
    return {(each["device"], each.get("shareID")): each for each in devices if each["driver"] == DRIVER}


def _device_status(share: Share) -> Json:
    data: Json = {"uuid": share.uuid, "computeMode": share.mode or "admin-access"}
    if share.is_fraction:
        data |= {
            "memoryRequest": format_size(share.memory),
            "memoryLimit": format_size(share.limit),
            "memoryEnforcement": share.enforcement,
        }
    if share.resize:
        data["resizedFrom"] = format_size(share.resize.first_memory)
    if share.mps and share.mps.compute_percent:
        data["computePercent"] = share.mps.compute_percent
    ready = {
        "type": "Ready",
        "status": "True",
        "reason": "Prepared",
        "message": "",
        "lastTransitionTime": timestamp(),
    }
    status = {
        "driver": DRIVER,
        "pool": share.pool,
        "device": share.device,
        "conditions": [ready],
        "data": data,
    }
    return status | {"shareID": share.share_id} if share.share_id else status
