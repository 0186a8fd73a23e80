"""The OpenTelemetry SDK, set up so that a collector that is slow or down holds nothing up."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from dra_driver.claim_context import claim_trace_id, current_claim
from dra_driver.errors import GpufracError

_LAST_EXPORT_SECONDS = 2
# A quarter of the SDK's default: a batch is held in memory, and encoding it holds up the interpreter.
_BATCH = 128
_YIELD_SECONDS = 0.02
_SIZE_VARIABLES = ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "OTEL_BSP_MAX_QUEUE_SIZE")


class _ClaimIdGenerator(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        claim_uid = current_claim.get()
        return claim_trace_id(claim_uid) if claim_uid else super().generate_trace_id()


class _Unhurried(SpanExporter):
    """The span that fills a batch wakes the export, which would then compete with the rest of its call."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        time.sleep(_YIELD_SECONDS)
        return self._exporter.export(spans)

    def shutdown(self) -> None:
        self._exporter.shutdown()


@contextmanager
def export(service: str, attributes: Mapping[str, str]) -> Iterator[None]:
    ours = {"service.name": service, "service.version": metadata.version("gpufrac"), **attributes}
    try:
        provider = TracerProvider(
            resource=Resource.create(ours).merge(OTELResourceDetector().detect()),
            id_generator=_ClaimIdGenerator(),
            shutdown_on_exit=False,
        )
        # The batch processor's queue is bounded, and drops spans rather than block.
        batch = None if any(map(os.environ.get, _SIZE_VARIABLES)) else _BATCH
        provider.add_span_processor(BatchSpanProcessor(_Unhurried(_exporter()), max_export_batch_size=batch))
    except (OSError, ValueError) as error:
        raise GpufracError(f"cannot export traces: {error}: check the OTEL_* variables") from error
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_LAST_EXPORT_SECONDS)


def _exporter() -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    match (protocol or "http/protobuf").strip().lower():
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case _:
            raise GpufracError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}: use http/protobuf or grpc")
