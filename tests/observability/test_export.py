"""Export and logs, each time in a process of its own, since a process has one tracer provider for life."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from dra_driver import tracing
from dra_driver.errors import GpufracError
from sandbox.collector import Collector, decode

TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"
PREAMBLE = """
import gc, logging
from dra_driver.logs import configure_logs
from dra_driver.tracing import claim_span, exporting, tracer
configure_logs("info")
with exporting("test", {"k8s.node.name": "node-a"}):
"""
ONE_CLAIM = f"""
with claim_span("prepare", "uid-1", traceparents=[{TRACEPARENT!r}, "junk", None]):
    with tracer.start_as_current_span("fetch"):
        logging.info('say "%s"\\n', "é", extra={{"gpus": ["gpu-1"]}})
try:
    with claim_span("limit", "uid-1"):
        raise ValueError("no room")
except ValueError:
    logging.exception("outside")
"""


def run(body, **variables):
    """Returns what the body printed, and its log."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("OTEL_") and not name.lower().endswith("_proxy")
    }
    done = subprocess.run(
        [sys.executable, "-c", PREAMBLE + textwrap.indent(textwrap.dedent(body), "    ")],
        env=inherited | {f"OTEL_{name}": value for name, value in variables.items()},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, [json.loads(line) for line in done.stderr.splitlines()]


@pytest.fixture(params=["http/protobuf", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def collector():
    return Collector()


@pytest.fixture
def endpoint(protocol, collector):
    if protocol != "grpc":
        with collector.listening(socket.socket, ("127.0.0.1", 0)) as port:
            yield f"http://127.0.0.1:{port}"
        return

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            collector.spans += decode(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop(0).wait()


def test_a_claims_spans_and_logs_share_its_trace(protocol, endpoint, collector):
    _, (inside, outside) = run(
        ONE_CLAIM + "from opentelemetry import trace; trace.get_tracer_provider().force_flush()",
        EXPORTER_OTLP_ENDPOINT=endpoint,
        EXPORTER_OTLP_PROTOCOL=protocol,
        EXPORTER_OTLP_COMPRESSION="gzip",
        SERVICE_NAME="renamed",
        RESOURCE_ATTRIBUTES="k8s.cluster.name=lab",
    )

    prepare, fetch, limit = collector.of_claim("uid-1")
    # The start of `printf uid-1 | sha256sum`: users and other releases compute it too.
    assert prepare.trace_id == "4a49acf8a6bd727728495d1e541a8408"
    assert (prepare.parent_id, fetch.parent_id, limit.parent_id) == ("", prepare.span_id, "")
    assert prepare.links == (("a" * 32, "b" * 16),)
    resource = {"service.name": "renamed", "k8s.cluster.name": "lab", "k8s.node.name": "node-a"}
    assert prepare.resource.items() >= resource.items()
    assert (prepare.error, limit.error) == (None, "ValueError: no room")
    assert limit.attributes["error.type"] == limit.events["exception"]["exception.type"] == "ValueError"

    assert inside.pop("time").endswith("+00:00")
    assert inside == {
        "level": "info",
        "logger": "root",
        "message": 'say "é"\n',
        "claim_uid": "uid-1",
        "trace_id": fetch.trace_id,
        "span_id": fetch.span_id,
        "gpus": ["gpu-1"],
    }
    assert "trace_id" not in outside
    assert "ValueError: no room" in outside["exception"]


def test_a_collector_that_never_answers_blocks_nothing_and_spans_do_not_pile_up(protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        # The export outlasts this test's time limit, so the test ends only if nothing waits for it.
        kept, log = run(
            """
            from opentelemetry.sdk.trace import ReadableSpan
            for number in range(2000):
                with claim_span("prepare", str(number)):
                    pass
            print(sum(type(each) is ReadableSpan for each in gc.get_objects()))
            import dra_driver.trace_export
            dra_driver.trace_export._LAST_EXPORT_SECONDS = 0.1
            """,
            EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}",
            EXPORTER_OTLP_PROTOCOL=protocol,
            EXPORTER_OTLP_TIMEOUT="100000",
            BSP_MAX_QUEUE_SIZE="100",
            BSP_MAX_EXPORT_BATCH_SIZE="10",
        )
    assert 100 <= int(kept) <= 110
    assert 0 < len(log) < 20


@pytest.fixture
def configure(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)

    def configure(variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", value)

    return configure


NOWHERE = {"EXPORTER_OTLP_ENDPOINT": "http://collector.invalid"}


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"EXPORTER_OTLP_ENDPOINT": " "}, False),
        (NOWHERE, True),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://collector.invalid/v1/traces"}, True),
        ({"TRACES_EXPORTER": "console, OTLP "}, True),
        (NOWHERE | {"TRACES_EXPORTER": "none"}, False),
        (NOWHERE | {"TRACES_EXPORTER": "zipkin"}, False),
        (NOWHERE | {"SDK_DISABLED": "True"}, False),
    ],
)
def test_export_is_off_unless_it_is_asked_for(configure, variables, wanted):
    configure(variables)
    assert tracing._export_wanted() is wanted


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"EXPORTER_OTLP_PROTOCOL": "http/json"}, "http/protobuf or grpc"),
        ({"BSP_MAX_QUEUE_SIZE": "-1"}, "OTEL_"),
    ],
)
def test_a_bad_setting_is_refused_by_name(configure, variables, named):
    configure(NOWHERE | variables)
    with pytest.raises(GpufracError, match=named), tracing.exporting("test"):
        pass
