"""OpenTelemetry traces. A claim's trace ID follows from its UID, so its spans join across processes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from dra_driver.claim_context import current_claim
from dra_driver.names import DRIVER

TRANSLATION_ANNOTATION = f"{DRIVER}/traceparent"
"""Written by the controller on a claim: the W3C traceparent of the translation that made its template."""

tracer = trace.get_tracer("gpufrac")


@contextmanager
def claim_span(
    name: str,
    claim_uid: str,
    attributes: Mapping[str, AttributeValue] | None = None,
    traceparents: Sequence[str | None] = (),
) -> Iterator[trace.Span]:
    """A top-level span in the claim's trace, linked to `traceparents`. Logs inside it name the claim."""
    token = current_claim.set(claim_uid)
    try:
        with tracer.start_as_current_span(
            name,
            context=Context(),
            attributes={"k8s.resourceclaim.uid": claim_uid, **(attributes or {})},
        ) as span:
            for traceparent in traceparents:
                add_link(span, traceparent)
            try:
                yield span
            except Exception as error:
                span.set_attribute("error.type", type(error).__name__)
                raise
    finally:
        current_claim.reset(token)


def current_traceparent() -> str | None:
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def add_link(span: trace.Span, traceparent: str | None) -> None:
    """Does nothing for a W3C traceparent that is absent or malformed."""
    if traceparent and span.is_recording():
        context = TraceContextTextMapPropagator().extract({"traceparent": traceparent}, Context())
        if (linked := trace.get_current_span(context).get_span_context()).is_valid:
            span.add_link(linked)


@contextmanager
def exporting(service: str, resource: Mapping[str, str] | None = None) -> Iterator[None]:
    """Exports spans over OTLP while it lasts, if the standard `OTEL_*` variables ask for that."""
    if not _export_wanted():
        yield
        return
    from dra_driver.trace_export import export  # The SDK costs memory that most nodes need not pay.

    with export(service, resource or {}):
        yield


def _export_wanted() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporters:
        return "otlp" in map(str.strip, exporters.split(","))
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    return any(os.environ.get(name, "").strip() for name in endpoints)
