"""Runs the whole check, and writes it down for a person and, below that, as JSON."""

import io
import json
import os
import platform
import sys
import textwrap
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from rich.console import Console

from gpufrac.doctor.findings import Finding, Report, Status, Unreadable, as_json, print_report
from gpufrac.doctor.host import Host
from gpufrac.doctor.node_facts import find_hierarchy
from gpufrac.nodecheck.guesses import GUESSES, Outcome, Result, settle
from gpufrac.nodecheck.judging import Verdict, diagnose, verdict_of
from gpufrac.nodecheck.observing import nothing_observed, observe
from gpufrac.nodecheck.startup import Startup, find_reach, start_up
from gpufrac.selftest.node import Occupancy, cause_of, choose_gpu
from kubelet_plugin.settings import Settings

RAW_HEADING = "== Raw observations, versions and slices =="

_WIDTH = 100
_VERDICTS = {
    Verdict.WORKS: "gpufrac would work on this machine.",
    Verdict.FAILS: "gpufrac would not work on this machine as it is. Each FAIL says why, and how to fix it.",
    Verdict.UNKNOWN: "Nothing failed, but too little could be tried to say that gpufrac would work here. "
    "Each SKIP says why.",
}
_ON_GUESSES = (
    "gpufrac is tested against a simulated driver, which guesses where NVIDIA's documents are silent, and "
    "often picks the worse answer on purpose. A refuted guess is no fault of this machine. It is news for "
    "gpufrac's maintainers, so please send them this report."
)


@dataclass(frozen=True)
class NodeCheck:
    report: Report
    guesses: Sequence[Result]

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.report.findings)


def run_node_check(
    settings: Settings, host: Host, wanted: str | None, stop: threading.Event, progress: Callable[[str], None]
) -> NodeCheck:
    """Raises GpufracError only if `wanted` names no GPU."""
    findings: list[Finding] = []
    startup: Startup | Unreadable
    observations = nothing_observed("the driver cannot be used")
    try:
        startup = start_up(settings)
    except Exception as error:
        startup = Unreadable(cause_of(error))
    if isinstance(startup, Startup) and wanted:
        _require_gpu(startup, wanted)
    try:
        reach = find_reach(find_hierarchy(settings))
        findings += diagnose(settings, host, startup, reach)
        if isinstance(startup, Startup):
            observations = observe(startup, reach, settings.state_dir, wanted, stop, progress)
    except Exception as error:  # What has been found so far is still worth a report.
        findings.append(Finding("check", Status.SKIP, f"It broke off: {cause_of(error)}."))
        observations = nothing_observed("the check broke off")
    findings += (
        replace(each, check=f"selftest/{each.check}", observed=None) for each in observations.selftest
    )

    started = startup if isinstance(startup, Startup) else None
    machine = started.hardware.machine if started else None
    subject = {
        "python": platform.python_version(),
        "kernel": os.uname().release,
        "processor": os.uname().machine,
        "libc": " ".join(platform.libc_ver()),
        "driverLibrary": str(started.hardware.root.library) if started else None,
        "machine": machine,
        "withheld": started and started.withheld,
        "slices": started and started.slices,
        "heldBack": started and started.held_back,
        "triedGpu": observations.gpu and observations.gpu.name,
        "observed": observations.by_trial,
    }
    results = [settle(each, observations.by_trial, machine.backend if machine else None) for each in GUESSES]
    title = f"Driver {machine.driver_version}, CUDA {machine.cuda_text}" if machine else "No usable driver"
    title += f", Linux {subject['kernel']} on {subject['processor']}"
    if gpu := observations.gpu:
        title += f". The trials are for GPU {gpu.description.index}, {gpu.description.product}"
    return NodeCheck(Report("NodeCheck", title, tuple(findings), subject | {"guesses": results}), results)


def _require_gpu(startup: Startup, wanted: str) -> None:
    anything = Occupancy(room=0, in_use=False, shareable=True)
    choose_gpu([(gpu, anything) for gpu in startup.hardware.machine.gpus.values()], wanted)


def summary(check: NodeCheck) -> str:
    totals = Counter(each.outcome for each in check.guesses)
    counts = ", ".join(f"{totals[outcome]} {outcome}" for outcome in Outcome)
    refuted = " A refuted guess is no fault of this machine." if totals[Outcome.REFUTED] else ""
    verdict = _VERDICTS[check.verdict]
    if check.verdict is Verdict.WORKS and any(each.status is Status.WARN for each in check.report.findings):
        verdict += " Some features would be limited: each WARN says why."
    return f"{verdict}\nThe simulator's guesses: {counts}.{refuted}"


def as_text(check: NodeCheck) -> str:
    console = Console(
        file=(findings := io.StringIO()), width=_WIDTH, markup=False, emoji=False, color_system=None
    )
    print_report(console, check.report)
    raw = as_json(check.report) | {"verdict": check.verdict.name.lower()}
    sections = [
        f"gpufrac {raw['gpufracVersion']} node check",
        "\n".join(textwrap.fill(line, _WIDTH) for line in summary(check).splitlines()),
        "== Would gpufrac work here? ==",
        findings.getvalue().rstrip(),
        "== The simulator's guesses ==",
        textwrap.fill(_ON_GUESSES, _WIDTH),
        *_guess_sections(check.guesses),
        RAW_HEADING,
        json.dumps(raw, indent=2),
    ]
    # MPS lists the probes' command lines, and Python may lie in somebody's home directory.
    return "\n\n".join(sections).replace(sys.executable, "python") + "\n"


def _guess_sections(results: Sequence[Result]) -> Iterator[str]:
    for outcome in (Outcome.REFUTED, Outcome.CONFIRMED, Outcome.NOT_TESTABLE):
        label = "Why" if outcome is Outcome.NOT_TESTABLE else "Seen"
        for each in (each for each in results if each.outcome is outcome):
            detail = "".join(char if char.isprintable() else " " for char in each.detail)
            lines = (f"Guess: {each.simulator}.", f"{label}: {detail}")
            wrapped = (
                textwrap.fill(line, _WIDTH, initial_indent="  ", subsequent_indent="    ") for line in lines
            )
            yield "\n".join([f"{outcome.upper()}  {each.name}", *wrapped])
