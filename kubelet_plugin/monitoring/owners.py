"""Tells each claim's owner what its shares use, through the claim's status, with few writes."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dra_driver.names import Mode
from dra_driver.pod_actions import timestamp
from dra_driver.use_reports import UseReport
from kubelet_plugin.devices.offers import Offer
from kubelet_plugin.events import Reporter
from kubelet_plugin.monitoring.usage import Usage
from kubelet_plugin.records import Record

# A claim's pause between writes doubles up to the longest, so a new pod's use shows soon.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0
# What counts as a change: in parts of the limit, and in percent of the GPU's SMs.
_MEMORY_STEP, _SM_STEP = 0.02, 10
# SM use is never still, so it alone causes a write only this often.
_SM_SECONDS = 300.0


@dataclass
class _Claim:
    # Both by the share's place in the record.
    latest: dict[int, UseReport] = field(default_factory=dict)
    written: dict[int, UseReport] = field(default_factory=dict)
    written_at: float = -_SM_SECONDS
    pause: float = _FIRST_PAUSE / 2


def is_news(old: UseReport | None, new: UseReport, seconds_since: float) -> bool:
    def moved(before: int | None, after: int | None, step: float) -> bool:
        return before != after if before is None or after is None else abs(after - before) >= step

    if old is None or (old.pod, old.container) != (new.pod, new.container) or _is_resized(old, new):
        return True
    step = new.limit_bytes * _MEMORY_STEP
    return (
        moved(old.used_bytes, new.used_bytes, step)
        or moved(old.peak_bytes, new.peak_bytes, step)
        or (seconds_since >= _SM_SECONDS and moved(old.sm_percent, new.sm_percent, _SM_STEP))
    )


def _is_resized(old: UseReport, new: UseReport) -> bool:
    return (old.request_bytes, old.limit_bytes) != (new.request_bytes, new.limit_bytes)


class Owners:
    def __init__(self, usage: Usage, reporter: Reporter, clock: Callable[[], float] = time.monotonic) -> None:
        self._usage, self._reporter, self._clock = usage, reporter, clock
        self._lock = threading.Lock()
        self._claims: dict[str, _Claim] = {}

    def tell(self, gpu: str) -> None:
        """Call it after each sample of `gpu`."""
        bookings, offers = self._usage.bookings, self._usage.inventory.offers
        with self._lock:
            self._claims = {uid: each for uid, each in self._claims.items() if bookings.get(uid)}
            for record in bookings.records_on(gpu) if gpu in offers else ():
                claim = self._claims.setdefault(record.uid, _Claim())
                for at in (at for at, share in enumerate(record.shares) if share.gpu == gpu):
                    if report := self._report(record, at, offers[gpu], claim.latest.get(at)):
                        claim.latest[at] = report
                self._write(record, claim, offers)

    def _report(self, record: Record, at: int, offer: Offer, last: UseReport | None) -> UseReport | None:
        share, holder, capacity = record.shares[at], record.holders.get(at), offer.capacity
        holdings = self._usage.bookings.holdings(share.gpu)
        if holding := next((each for each in holdings if holder and each.container.id == holder.id), None):
            owner = {"pod": holding.container.pod.name, "container": holding.container.name}
            request, limit = holding.request_on(share.gpu), holding.limit_on(share.gpu, capacity)
            sample = self._usage.of_container(share.gpu, holding)
        elif share.mode is Mode.WHOLE:
            owner, request, limit = {}, share.memory, share.memory
            sample = self._usage.of_gpu(share.gpu)
        else:
            return None
        is_same = last and (last.pod, last.container) == (owner.get("pod"), owner.get("container"))
        peaks = (sample.peak, last.peak_bytes if last and is_same else None)
        return UseReport(
            time=timestamp(),
            pod=owner.get("pod"),
            container=owner.get("container"),
            capacity_bytes=capacity,
            request_bytes=request,
            limit_bytes=limit,
            used_bytes=sample.used,
            peak_bytes=max((peak for peak in peaks if peak is not None), default=None),
            sm_percent=sample.sm_percent,
        )

    def _write(self, record: Record, claim: _Claim, offers: Mapping[str, Offer]) -> None:
        since = (now := self._clock()) - claim.written_at
        if any(
            at in claim.written and _is_resized(claim.written[at], new) for at, new in claim.latest.items()
        ):
            claim.pause = _FIRST_PAUSE / 2
        if since < claim.pause or not any(
            is_news(claim.written.get(at), report, since) for at, report in claim.latest.items()
        ):
            return
        claim.written, claim.written_at = dict(claim.latest), now
        claim.pause = min(claim.pause * 2, _LONGEST_PAUSE)
        more = {
            at: {"index": offer.gpu.description.index, "use": report.model_dump(by_alias=True)}
            for at, report in claim.latest.items()
            if (offer := offers.get(record.shares[at].gpu))
        }
        self._reporter.describe_shares(record, more=more)
