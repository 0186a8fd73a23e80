"""Prepare and unprepare. Both can be repeated, by this process or its successor, and cut short anywhere.

`Preparer.prepare` has a claim's whole way, and its steps follow it in order: fetch the claim, plan its
shares, book them, change the GPU's settings, set up MPS, write the CDI spec, and report.

The record is written first and removed last, so whatever else of a claim is on the node can be found from it.
The CDI spec is written last and removed first, so no container sees a claim that is half there.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from dra_driver.kube import CLAIMS, ApiError, Json, Kube
from dra_driver.tracing import TRANSLATION_ANNOTATION, add_link, claim_span, tracer
from kubelet_plugin import metrics
from kubelet_plugin.claims.locks import ClaimLocks
from kubelet_plugin.claims.plan import Plan, plan_claim
from kubelet_plugin.claims.sizes import as_last_resized
from kubelet_plugin.claims.store import ClaimStore, check_uid
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.devices.offers import Offer
from kubelet_plugin.events import Reporter
from kubelet_plugin.host import cgroups
from kubelet_plugin.limits.enforcer import Enforcer
from kubelet_plugin.mps.service import MpsService
from kubelet_plugin.prepare.cdi import CdiStore
from kubelet_plugin.prepare.gpu_settings import GpuSettings
from kubelet_plugin.publish.reconciler import SliceReconciler
from kubelet_plugin.records import Container, Record

log = logging.getLogger(__name__)

_MPS_WAIT_SECONDS = 15
_RECHECK_SECONDS = 2


@dataclass(frozen=True)
class Call:
    """One claim in a call from the kubelet."""

    uid: str
    namespace: str
    name: str
    # Seconds left in which an answer is of use; zero or less once the kubelet has given up.
    patience: Callable[[], float]
    traceparent: str | None = None

    @property
    def span_attributes(self) -> dict[str, str]:
        return {"k8s.namespace.name": self.namespace, "k8s.resourceclaim.name": self.name}


@dataclass(frozen=True)
class Preparer:
    kube: Kube
    hardware: Hardware
    inventory: SliceReconciler
    bookings: ClaimStore
    cdi: CdiStore
    mps: MpsService
    gpu_settings: GpuSettings
    enforcer: Enforcer
    reporter: Reporter
    locks: ClaimLocks

    def prepare(self, call: Call) -> Record:
        """Raises GpufracError, and then leaves nothing of a claim that was not prepared before."""
        check_uid(call.uid)
        with (
            metrics.PREPARE.measured(),
            claim_span("prepare", call.uid, call.span_attributes, [call.traceparent]) as span,
            self.locks.holding(call.uid, call.patience()),
        ):
            with tracer.start_span("fetch"):
                claim, fetched = self._fetch(call)
            add_link(span, claim["metadata"].get("annotations", {}).get(TRANSLATION_ANNOTATION))

            with tracer.start_span("checks"):
                offers = self.inventory.current_offers(call.patience())
                plan = plan_claim(claim, self.hardware.machine, offers)

            if record := self._earlier_record(plan.record):
                self._set_up(call, record)  # A record proves nothing: files are lost, and daemons restart.
            else:
                record = as_last_resized(plan.record, self.inventory.top_ups(call.patience()), offers)
                self._book(call, record, offers)
                try:
                    self._set_up(call, record)
                    if call.patience() <= 0:
                        raise GpufracError("the kubelet stopped waiting")
                except BaseException:
                    self._release(call.uid)
                    raise
                self._report(plan, fetched)

            if span.is_recording():
                span.set_attributes(_describe(record))
            return record

    def _fetch(self, call: Call) -> tuple[Json, bytes]:
        path = CLAIMS.path(call.namespace, call.name)
        while True:
            try:
                fetched = self.kube.read(path)
                break
            except ApiError as error:
                is_final = 400 <= error.status < 500 and error.status != 429
                if is_final or call.patience() < _RECHECK_SECONDS:
                    raise GpufracError(f"cannot read claim {call.namespace}/{call.name}: {error}") from error
                # One more try before the kubelet gives up, even if the server asks for a longer pause.
                time.sleep(max(0, min(error.retry_after or 0.5, call.patience() - _RECHECK_SECONDS / 2)))
        claim = from_json(fetched, cache_strings=False)  # A cache would fill up with claims long gone.
        if claim["metadata"]["uid"] != call.uid:
            raise GpufracError(
                f"claim {call.namespace}/{call.name} was deleted and made again: delete the pod"
            )
        return claim, fetched

    def _earlier_record(self, planned: Record) -> Record | None:
        """The claim's record, if it has one of this allocation. One of another allocation is released."""
        if (record := self.bookings.get(planned.uid)) is None:
            return None
        if record.same_allocation(planned):
            self.bookings.restore_file(record.uid)
            return record
        if _is_held(record):
            raise GpufracError("the claim was allocated again while a container still runs on its old share")
        self._release(record.uid)
        return None

    def _book(self, call: Call, record: Record, offers: Mapping[str, Offer]) -> None:
        with tracer.start_span("record"):
            conflict = self.bookings.book(record, offers)
        if conflict is None:
            return
        # A failure would cost the pod over a minute, so a claim that is on its way out is waited for.
        with tracer.start_span("wait", attributes={"gpufrac.conflict": conflict.reason}):
            while conflict := self.bookings.book(record, offers, min(_RECHECK_SECONDS, call.patience())):
                leaving = [each for each in self.bookings.records_on(conflict.gpu) if self._is_leaving(each)]
                if call.patience() <= 0 and leaving:
                    log.warning("claim %s is in the way of %s", leaving[0].title, record.title)
                    # The error becomes the pod's event, so it names nothing of another namespace.
                    is_own = leaving[0].namespace == record.namespace
                    other = f"claim {leaving[0].title}" if is_own else "another namespace's claim"
                    raise GpufracError(f"{conflict.reason}, until {other} has stopped")
                if not leaving:
                    if self.bookings.book(record, offers) is None:
                        return
                    raise GpufracError(f"{conflict.reason}: delete the pod to have it placed again")
                for each in leaving:
                    with suppress(GpufracError):  # The kubelet is unpreparing it just now.
                        self.release_if_abandoned(each.uid)

    def _set_up(self, call: Call, record: Record) -> None:
        for gpu in record.gpus:
            self.gpu_settings.settle(gpu)
        if needing_mps := {share.mps: share for share in record.shares if share.mps}:
            with tracer.start_span("mps"):
                deadline = time.monotonic() + _MPS_WAIT_SECONDS
                for share in needing_mps.values():
                    self.mps.require(share, lambda: min(deadline - time.monotonic(), call.patience()))
        with tracer.start_span("cdi"):
            self._write_spec(record)

    def _write_spec(self, record: Record) -> None:
        gpus = self.hardware.machine.gpus
        if missing := record.gpus - gpus.keys():
            raise GpufracError(f"the NVIDIA driver no longer shows {min(missing)}")
        self.cdi.write_claim(record, [gpus[name] for name in record.gpus])

    def _report(self, plan: Plan, fetched: bytes) -> None:
        record = plan.record
        self.reporter.log_later(log, "prepared claim %s", record.title, gpus=sorted(record.gpus))
        self.reporter.describe_shares(record, fetched)
        for pod in record.pods:
            for message in plan.capped:
                self.reporter.warn_pod(pod, EventReason.BURST_UNAVAILABLE, message)

    def unprepare(self, call: Call) -> None:
        """Needs no API server, and succeeds for a claim that it has never seen."""
        check_uid(call.uid)
        with (
            metrics.UNPREPARE.measured(),
            claim_span("unprepare", call.uid, call.span_attributes, [call.traceparent]),
            self.locks.holding(call.uid, call.patience()),
        ):
            # Kubelets up to 1.36 can unprepare a claim that another pod still uses. It goes when abandoned.
            if (record := self.bookings.get(call.uid)) and _is_held(record):
                log.warning("keeping claim %s, on which a container still runs", record.title)
            else:
                self._release(call.uid)

    def _release(self, uid: str) -> None:
        self.cdi.remove_claim(uid)
        if (record := self.bookings.get(uid)) is None:
            self.bookings.release(uid)  # Its file may be there, damaged.
            return
        self.enforcer.clear(record)
        for access in {share.mps for share in record.shares if share.mps}:
            self.mps.withdraw(access)
        self.bookings.release(uid)
        for gpu in record.gpus:
            try:
                self.gpu_settings.settle(gpu)
            except GpufracError as error:  # A faulty GPU must not keep the pod; upkeep tries again.
                log.warning("cannot restore the settings of %s yet: %s", gpu, error)
        log.info("unprepared claim %s", record.title)

    # For `recovery`.

    def adopt(
        self, call: Call, find_holders: Callable[[Record], dict[int, Container] | None]
    ) -> Record | None:
        """Takes in a claim that has no record, if `find_holders` shows that it is in use all the same."""
        check_uid(call.uid)
        with self.locks.holding(call.uid, call.patience()):
            if self.bookings.get(call.uid):
                return None
            offers = self.inventory.current_offers(call.patience())
            claim, _ = self._fetch(call)
            record = plan_claim(claim, self.hardware.machine, offers).record
            record = as_last_resized(record, self.inventory.top_ups(), offers)
            if (holders := find_holders(record)) is None:
                return None
            record = record.model_copy(update={"holders": holders})
            if conflict := self.bookings.book(record, offers):
                raise GpufracError(conflict.reason)
            for gpu in record.gpus:
                self.gpu_settings.assume_changed(gpu)
            self._set_up(call, record)
            return record

    def repair(self, uid: str) -> None:
        """Writes a claim's CDI spec again, which each restart of its containers needs."""
        with self.locks.holding(uid, 0):
            if record := self.bookings.get(uid):
                self._write_spec(record)

    def release_if_abandoned(self, uid: str) -> None:
        """The kubelet never unprepares a claim that it has forgotten, which would hold its share for ever."""
        with self.locks.holding(uid, 0):
            record = self.bookings.get(uid)
            if record and self._is_leaving(record) and not self._is_running(record):
                self._release(uid)

    def _is_leaving(self, record: Record) -> bool:
        try:
            claim = self.kube.find(CLAIMS.path(record.namespace, record.name))
        except ApiError:
            return False
        return not claim or claim["metadata"]["uid"] != record.uid or "allocation" not in claim["status"]

    def _is_running(self, record: Record) -> bool:
        running = self.hardware.hierarchy.running_pods()
        return any(pod.uid in running for pod in record.known_pods)


def _is_held(record: Record) -> bool:
    return any(cgroups.is_populated(holder.cgroup) for holder in record.holders.values())


def _describe(record: Record) -> dict[str, Any]:
    """A value for a claim of one share, and a list of them for a claim of several."""
    shares = [share.span_attributes for share in record.shares]
    listed = {key: [share[key] for share in shares] for key in (shares[0] if shares else ())}
    described: dict[str, Any] = shares[0] if len(shares) == 1 else listed
    if record.pods:
        described |= {"k8s.pod.name": record.pods[0].name, "k8s.pod.uid": record.pods[0].uid}
    return described
