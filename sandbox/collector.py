"""A small OTLP/HTTP endpoint that keeps the spans it is sent, for the demo and the tests to read."""

import gzip
import socket
import socketserver
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from dra_driver.claim_context import claim_trace_id
from sandbox.api import SocketFactory

ADDRESS = ("127.0.0.1", 4318)
# Makes a component send its spans here, and soon.
ENVIRONMENT = {
    "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{ADDRESS[0]}:{ADDRESS[1]}",
    "OTEL_BSP_SCHEDULE_DELAY": "200",
}


@dataclass(frozen=True)
class Span:
    """IDs are in hex, and times in nanoseconds since 1970."""

    name: str
    trace_id: str
    span_id: str
    # Empty for a top-level span.
    parent_id: str
    start: int
    end: int
    attributes: Mapping[str, Any]
    resource: Mapping[str, Any]
    # A trace ID and a span ID each.
    links: tuple[tuple[str, str], ...]
    # Each event's attributes, by its name.
    events: Mapping[str, Mapping[str, Any]]
    error: str | None


def decode(request: ExportTraceServiceRequest) -> list[Span]:
    return [
        Span(
            name=span.name,
            trace_id=span.trace_id.hex(),
            span_id=span.span_id.hex(),
            parent_id=span.parent_span_id.hex(),
            start=span.start_time_unix_nano,
            end=span.end_time_unix_nano,
            attributes=_mapping(span.attributes),
            resource=_mapping(sender.resource.attributes),
            links=tuple((link.trace_id.hex(), link.span_id.hex()) for link in span.links),
            events={event.name: _mapping(event.attributes) for event in span.events},
            error=span.status.message if span.status.code == Status.STATUS_CODE_ERROR else None,
        )
        for sender in request.resource_spans
        for scope in sender.scope_spans
        for span in scope.spans
    ]


class Collector:
    def __init__(self) -> None:
        self.spans: list[Span] = []

    def of_claim(self, uid: str) -> list[Span]:
        """The claim's trace as far as it has arrived, in order of start."""
        trace_id = f"{claim_trace_id(uid):032x}"
        return sorted((span for span in self.spans if span.trace_id == trace_id), key=lambda span: span.start)

    def linked_from(self, spans: Iterable[Span]) -> list[Span]:
        links = {link for span in spans for link in span.links}
        return [span for span in self.spans if (span.trace_id, span.span_id) in links]

    @contextmanager
    def listening(self, new_socket: SocketFactory, address: tuple[str, int] = ADDRESS) -> Iterator[int]:
        """Serves on the network that `new_socket` is on, such as a sandbox's. Yields the port."""
        with _Server(self, new_socket, address) as server:
            threading.Thread(target=server.serve_forever, args=(0.1,), name="collector", daemon=True).start()
            try:
                yield server.server_address[1]
            finally:
                server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, collector: Collector, new_socket: SocketFactory, address: tuple[str, int]) -> None:
        super().__init__(address, _Handler, bind_and_activate=False)
        self.collector = collector
        self.socket.close()
        self.socket = new_socket()
        self.server_bind()
        self.server_activate()

    def handle_error(self, request: socket.socket | tuple[bytes, socket.socket], client_address: Any) -> None:
        """A sender that is killed in mid-request is no news in a sandbox."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/traces":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        try:
            plain = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
            self.server.collector.spans += decode(ExportTraceServiceRequest.FromString(plain))
        except (DecodeError, EOFError, gzip.BadGzipFile, zlib.error):
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _mapping(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind) if kind else None
