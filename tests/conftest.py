"""Settings for the whole suite."""

import gc

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from dra_driver import tracing
from tests.simulator.rig import HAS_ROOT

# Each full collection searches thousands of tests and all that they import.
gc.set_threshold(50_000)

# The same examples on every run and every machine, however slow.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

# The order in which workers take the files. An idle sandbox costs a tenth of a core, and a worker's shared
# one stays up to the end, so it starts last. Long files go before short ones, so that all end together.
_LONGEST = ["chart", "manual_chart"]
_WITH_OWN_SANDBOX = [
    "manual",
    "translation_workloads",
    "slots",
    "older_driver",
    "dmem",
    "demo",
    "nodes",
    "mig",
    "metrics",
    "sandbox",
]
_LONG = [
    "soak",
    "explain",
    "room",
    "resize",
    "mps",
    "guard",
    "prepare",
    "enforcement",
    "health",
    "restarts",
    "resource_names",
]
_ORDER = [*_LONGEST, "no cluster", *_WITH_OWN_SANDBOX, *_LONG]


def _turn(item):
    name = item.path.stem.removeprefix("test_") if item.path.parent.name == "cluster" else "no cluster"
    return _ORDER.index(name) if name in _ORDER else len(_ORDER)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_turn)


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and not HAS_ROOT:
        pytest.skip("needs root and a writable cgroup v2 mount")


@pytest.fixture
def finished_spans(monkeypatch):
    """A function that gives the spans that have ended in this process."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "tracer", provider.get_tracer("test"))
    return exporter.get_finished_spans
