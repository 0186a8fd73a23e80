"""Sandboxes for the cluster tests, and the rule for when those tests may be skipped."""

import contextlib
import os
from pathlib import Path

import pytest

from sandbox import programs
from sandbox.client import Sandbox
from sandbox.host import why_unsupported
from sandbox.settings import Settings, default_cache
from tests.cluster.harness import PROGRAMS, Cluster

_HERE = Path(__file__).parent
_UNSUPPORTED = why_unsupported()

# Memory for time: collecting garbage is much of what several control planes do on a few cores.
os.environ.setdefault("GOGC", "300")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(_HERE):
            item.add_marker(pytest.mark.cluster)
            if _UNSUPPORTED:
                item.add_marker(pytest.mark.skip(reason=_UNSUPPORTED))


def _forbid_skip_in_ci(report):
    if (
        report.skipped
        and not hasattr(report, "wasxfail")
        and not _UNSUPPORTED
        and os.environ.get("CI") == "true"
    ):
        report.outcome = "failed"
        report.longrepr = f"This machine can run a sandbox, so CI allows no skip. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip_in_ci((yield))


def pytest_terminal_summary(terminalreporter):
    skipped = [each for each in terminalreporter.stats.get("skipped", []) if "cluster/" in each.nodeid]
    if skipped and _UNSUPPORTED:
        terminalreporter.section(f"{len(skipped)} CLUSTER TESTS DID NOT RUN", sep="!", yellow=True, bold=True)
        terminalreporter.line(_UNSUPPORTED)


def _with_crun():
    """A pod costs a quarter less CPU than under runc, which the tests of the hook and the chart keep."""
    default_cache().mkdir(parents=True, exist_ok=True)
    prefix = programs.conda_prefix(default_cache(), ["crun==1.27"], lambda: None)
    return {"runtime_bin": str(prefix / "bin")} | PROGRAMS


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    """Eight H100s and two controllers; or, with GPUFRAC_TEST_STATE=DIR, the sandbox that is up there."""
    if state := os.environ.get("GPUFRAC_TEST_STATE"):
        yield Sandbox(Path(state))
        return
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as default:
        yield default.up(Settings(gpus="h100=8", controller_replicas=2, **_with_crun()))


@pytest.fixture(scope="module")
def start_sandbox(tmp_path_factory):
    """Starts a sandbox, from fields of `Settings`, that lasts until the module's end.

    To give a module's `cluster` another sandbox, override `sandbox` there:

        @pytest.fixture(scope="module")
        def sandbox(start_sandbox):
            return start_sandbox(driver=580)
    """
    with contextlib.ExitStack() as stack:

        def start(crun=False, **settings):
            sandbox = stack.enter_context(Sandbox(tmp_path_factory.mktemp("sandbox")))
            return sandbox.up(Settings(**(_with_crun() if crun else PROGRAMS) | settings))

        yield start


@pytest.fixture
def cluster(sandbox, request):
    wants_runc = request.node.get_closest_marker("runc") and "runtime_bin" not in PROGRAMS
    with Cluster(sandbox, "runc" if wants_runc else None) as fresh:
        yield fresh
