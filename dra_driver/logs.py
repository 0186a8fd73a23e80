"""Structured logs: one JSON object a line, with the claim and trace that it belongs to."""

import json
import logging
from datetime import UTC, datetime

from opentelemetry import trace

from dra_driver.claim_context import claim_trace_id, current_claim

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    """Keys passed as `extra` become fields."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        span = trace.get_current_span().get_span_context()
        if claim_uid := current_claim.get():
            line |= {"claim_uid": claim_uid, "trace_id": trace.format_trace_id(claim_trace_id(claim_uid))}
        elif span.is_valid:
            line["trace_id"] = trace.format_trace_id(span.trace_id)
        if span.is_valid:
            line["span_id"] = trace.format_span_id(span.span_id)
        line |= {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logs(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Its retries end in an error of ours, which says more.
    logging.getLogger("urllib3").setLevel(logging.ERROR)
