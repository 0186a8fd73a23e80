"""When each booking and each GPU came and went, as this replica saw it, in Prometheus's text format.

The text is written by hand: with 10,000 shares the client library would keep the interpreter from admission
for too long at each scrape.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from controller.usage.sources import Booking, Tenant
from dra_driver.devices import PublishedGpu
from dra_driver.usage_series import LINGER_SECONDS, UNKNOWN_PRODUCT

T = TypeVar("T")

_OF_SHARE = "booking share namespace pod uid container claim node UUID product mode"
# The labels and the help of each gauge. A cluster test holds the labels to what is served.
GAUGES = {
    "share_gpus": (_OF_SHARE, "A booking's memory over its GPU's capacity, or 0 if that is unknown."),
    "share_memory_bytes": (_OF_SHARE, "A booking's memory. This series goes as soon as the booking ends."),
    "share_start_time_seconds": ("booking", "When this replica first saw the booking."),
    "share_end_time_seconds": ("booking", "When the booking ended, or now."),
    "share_label": ("booking key value", "1 for each label of the booking's pod or its namespace."),
    "offer_start_time_seconds": ("node UUID product", "When this replica first saw the GPU on offer."),
    "offer_end_time_seconds": ("node UUID product", "When the GPU's offer ended, or now."),
    "usage_watched_since_seconds": ("", "Since when this replica has missed no booking."),
}


@dataclass(slots=True)
class _Stay(Generic[T]):
    of: T
    start: float
    end: float | None = None
    # Of a booking, kept because they may be gone before it is.
    gpu: PublishedGpu | None = None
    tenant: Tenant | None = None
    namespace_labels: Mapping[str, str] | None = None
    # What the rest of its lines were made from, and those of share_gpus, share_memory_bytes and share_label.
    made_from: object = None
    lines: tuple[str, str, str] = ("", "", "")


class Tally:
    """Safe to use from any thread. The `_changed` methods are for watchers."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._bookings: dict[str, _Stay[Booking]] = {}
        self._offers: dict[str, _Stay[PublishedGpu]] = {}
        self._tenants: dict[str, _Stay[Tenant]] = {}
        self._namespaces: dict[str, _Stay[Mapping[str, str]]] = {}
        self._watched_since: float | None = None
        # Set while the watches do not work. Nothing is counted past it.
        self._blind_since: float | None = None

    def tick(self, blind_for: float) -> None:
        """Call it every few seconds, with how long the watches have not been working, or 0."""
        with self._lock:
            now = self._clock()
            if blind_for:
                self._watched_since, self._blind_since = None, self._blind_since or now - blind_for
            else:
                self._watched_since, self._blind_since = self._watched_since or now, None
            for stays in (self._bookings, self._offers, self._tenants, self._namespaces):
                for key in [k for k, each in stays.items() if each.end and now - each.end > LINGER_SECONDS]:
                    del stays[key]

    def claim_changed(
        self, key: str, old: tuple[Booking, ...] | None, new: tuple[Booking, ...] | None
    ) -> None:
        with self._lock:
            for booking in old or ():
                self._note(self._bookings, booking.id, None)
            for booking in new or ():
                self._note(self._bookings, booking.id, booking)

    def gpu_changed(self, key: str, old: PublishedGpu | None, new: PublishedGpu | None) -> None:
        with self._lock:
            if new:
                self._note(self._offers, new.pool, new)
            # A slice that is renamed may go after its successor has come.
            elif old and (stay := self._offers.get(old.pool)) and stay.of is old:
                self._note(self._offers, old.pool, None)

    def pod_changed(self, key: str, old: tuple[str, Tenant] | None, new: tuple[str, Tenant] | None) -> None:
        with self._lock:
            if old:
                self._note(self._tenants, old[0], None)
            if new:
                self._note(self._tenants, *new)

    def namespace_changed(
        self, key: str, old: Mapping[str, str] | None, new: Mapping[str, str] | None
    ) -> None:
        with self._lock:
            self._note(self._namespaces, key, new)

    def _note(self, stays: dict[str, _Stay[T]], key: str, present: T | None) -> None:
        stay = stays.get(key)
        if present is None:
            if stay:
                stay.end = self._known_until(stay)
        elif stay:
            stay.of, stay.end = present, None
        else:
            stays[key] = _Stay(present, self._clock())

    def _known_until(self, stay: _Stay[T]) -> float:
        return max(stay.start, stay.end or self._blind_since or self._clock())

    def text(self) -> str:
        # Copies, since the watches that wait for the lock also serve admission.
        with self._lock:
            bookings, offers = list(self._bookings.values()), list(self._offers.values())
        lines: dict[str, list[str]] = {name: [] for name in GAUGES}
        for stay in bookings:
            gpus, memory, labels = self._lines_of(stay)
            lines["share_gpus"].append(gpus)
            lines["share_memory_bytes"].append("" if stay.end else memory)
            lines["share_label"].append(labels)
            self._add_times(lines, "share", f'{{booking="{stay.of.id}"}}', stay)
        # A GPU with MIG on counts once, from its first instance to its last.
        by_gpu: dict[str, _Stay[PublishedGpu]] = {}
        for offer in sorted(offers, key=lambda each: each.end or math.inf):
            gpu = offer.of
            labels = _labels(
                node=gpu.node, UUID=gpu.mig.parent_uuid if gpu.mig else gpu.uuid, product=gpu.product
            )
            by_gpu[labels] = replace(offer, start=min(offer.start, by_gpu.get(labels, offer).start))
        for labels, offer in by_gpu.items():
            self._add_times(lines, "offer", labels, offer)
        if since := self._watched_since:
            lines["usage_watched_since_seconds"].append(f"gpufrac_usage_watched_since_seconds {since:.3f}\n")
        return "".join(_families(lines))

    def _add_times(self, lines: dict[str, list[str]], kind: str, labels: str, stay: _Stay[T]) -> None:
        start, end = f"{kind}_start_time_seconds", f"{kind}_end_time_seconds"
        lines[start].append(f"gpufrac_{start}{labels} {stay.start:.3f}\n")
        lines[end].append(f"gpufrac_{end}{labels} {self._known_until(stay):.3f}\n")

    def _lines_of(self, stay: _Stay[Booking]) -> tuple[str, str, str]:
        booking = stay.of
        stay.gpu = _of(self._offers, booking.pool) or stay.gpu
        stay.tenant = _of(self._tenants, booking.uid) or stay.tenant
        if (labels := _of(self._namespaces, booking.namespace)) is not None:
            stay.namespace_labels = labels
        if (made_from := (booking, stay.gpu, stay.tenant, stay.namespace_labels)) != stay.made_from:
            stay.made_from, stay.lines = made_from, _describe(*made_from)
        return stay.lines


def _of(stays: Mapping[str, _Stay[T]], key: str) -> T | None:
    stay = stays.get(key)
    return stay.of if stay else None


def _describe(
    booking: Booking, gpu: PublishedGpu | None, tenant: Tenant | None, of_namespace: Mapping[str, str] | None
) -> tuple[str, str, str]:
    memory = booking.memory or (gpu.slot_memory if gpu else 0)
    # None may be empty, or Prometheus would fill in the controller's own.
    described = _labels(
        booking=booking.id,
        share=booking.share,
        namespace=booking.namespace,
        pod=booking.pod,
        uid=booking.uid,
        container=(tenant.containers.get(booking.claim) if tenant else None) or "none",
        claim=booking.claim,
        node=booking.node,
        UUID=gpu.uuid if gpu else UNKNOWN_PRODUCT,
        product=gpu.product if gpu else UNKNOWN_PRODUCT,
        mode=booking.mode,
    )
    whole = (gpu.mig.parent_memory if gpu.mig else gpu.memory) if gpu else 0
    labels = {**(of_namespace or {}), **(tenant.labels if tenant else {})}
    return (
        f"gpufrac_share_gpus{described} {memory / whole if whole else 0}\n",
        f"gpufrac_share_memory_bytes{described} {memory}\n" if memory else "",
        "".join(
            f"gpufrac_share_label{_labels(booking=booking.id, key=k, value=v)} 1\n" for k, v in labels.items()
        ),
    )


def _labels(**labels: str) -> str:
    """For printable text, JSON's escapes are Prometheus's. One bad line would fail the whole scrape."""
    pairs = (
        f"{name}={json.dumps(text if text.isprintable() else ascii(text), ensure_ascii=False)}"
        for name, text in labels.items()
    )
    return f"{{{','.join(pairs)}}}"


def _families(lines: Mapping[str, list[str]]) -> Iterator[str]:
    for name, samples in lines.items():
        yield f"# HELP gpufrac_{name} {GAUGES[name][1]}\n# TYPE gpufrac_{name} gauge\n"
        yield from samples
