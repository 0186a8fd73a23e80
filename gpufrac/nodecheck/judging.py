"""Whether gpufrac would work on the machine. The guesses have no say in that."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.wording import counted, some
from gpufrac.doctor.findings import Finding, Status, Unreadable, failed, noted, passed, skipped, warned
from gpufrac.doctor.host import Host
from gpufrac.doctor.node_checks import check_node, has_limits
from gpufrac.doctor.node_facts import NodeFacts, facts_around
from gpufrac.nodecheck.startup import Reach, Startup
from kubelet_plugin.settings import Settings

# The plugin makes these itself, and the check does not.
_CONTROL_FILE = "/dev/nvidia-uvm"


class Verdict(IntEnum):
    """The exit status."""

    WORKS = 0
    FAILS = 1
    UNKNOWN = 3


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    if any(each.status is Status.FAIL for each in findings):
        return Verdict.FAILS
    passing = {each.check for each in findings if each.status is Status.PASS}
    untried = {each.check for each in findings if each.status is Status.SKIP}
    # On a driver without per-container limits, MPS's are all that gpufrac promises.
    is_older = any(each.check == "driver" and each.status is Status.WARN for each in findings)
    held = "selftest/mps" if is_older else "selftest/limit"
    return Verdict.WORKS if {held, "slices"} <= passing and "check" not in untried else Verdict.UNKNOWN


def diagnose(
    settings: Settings, host: Host, startup: Startup | Unreadable, reach: Reach
) -> Iterator[Finding]:
    """The findings of `doctor --node`, for a machine on which gpufrac need not be installed."""
    withheld = {} if isinstance(startup, Unreadable) else startup.withheld
    of_toolkit = [why.message for why in withheld.values() if why.reason is WithheldReason.TOOLKIT]
    unready = {
        name: why
        for name, why in withheld.items()
        if why.reason is not WithheldReason.TOOLKIT and not _plugin_would_mend(why)
    }
    machine = startup if isinstance(startup, Unreadable) else startup.hardware.machine
    hook = Unreadable("it comes with the plugin, in whose pod `gpufrac doctor --node` checks it")
    facts = facts_around(settings, host, machine, next(iter(of_toolkit), None), unready, hook)
    findings = {} if isinstance(startup, Unreadable) else _in_place_of_doctors(facts, startup, reach)
    if reach.in_container:
        findings["cgroups"] = skipped("cgroups", f"Cannot tell: {reach.no_cgroups}.")
    yield from (findings.get(each.check, each) for each in check_node(facts))
    if not isinstance(startup, Unreadable):
        yield from _health(startup)
        yield _slices(startup, reach)


def _plugin_would_mend(why: Withheld) -> bool:
    return why.reason is WithheldReason.DEVICE_FILES and _CONTROL_FILE in why.message


def _in_place_of_doctors(facts: NodeFacts, startup: Startup, reach: Reach) -> dict[str, Finding]:
    machine, findings = startup.hardware.machine, []
    if reach.no_limits and has_limits(machine.driver_version):
        findings.append(skipped("limits", f"Not tried: {reach.no_limits}."))
    if machine.mps_protocol and facts.mps_problem:
        kind = "MPS v3" if machine.mps_protocol == 3 else "Legacy MPS, under which no share can burst,"
        message = (
            f"{kind} is installed. gpufrac's MPS daemon is not running, and this check does not need it."
        )
        findings.append(noted("mps", message))
    if facts.toolkit_problem and reach.in_container:
        message = f"The host may have what this container lacks: {facts.toolkit_problem}."
        findings.append(skipped("toolkit", message))
    if not facts.toolkit_problem and len(startup.withheld) == len(machine.gpus):
        findings.append(skipped("toolkit", "This needs a GPU that is ready."))
    return {each.check: each for each in findings}


def _health(startup: Startup) -> Iterator[Finding]:
    for name, (_, message) in startup.faults.items():
        fix = "Read the kernel's log for Xids, and reset or replace the GPU."
        yield warned("health", f"{name} would take no shares: {message}.", fix)
    if problems := startup.event_problems:
        message = f"The health of {some(problems)} would only be polled: {next(iter(problems.values()))}."
        yield noted("health", message)
    elif startup.hardware.devices and not startup.faults:
        yield passed("health", "Each GPU is healthy, and NVML can report its health events.")


def _slices(startup: Startup, reach: Reach) -> Finding:
    devices = [device for spec in startup.slices for device in spec.get("devices", [])]
    if offered := sum("taints" not in device for device in devices):
        message = f"The plugin would offer {counted(offered, 'GPU')}."
        if reach.no_limits and has_limits(startup.hardware.machine.driver_version):
            message += " The slices below lack the modes that need limits, since this check could set none."
        return passed("slices", message)
    if why := next(filter(_plugin_would_mend, startup.withheld.values()), None):
        return skipped(
            "slices", f"The plugin would create missing device files, and this check does not: {why.message}."
        )
    if reach.in_container and any(why.reason is WithheldReason.TOOLKIT for why in startup.withheld.values()):
        return skipped(
            "slices", "What the plugin would offer depends on the host's NVIDIA Container Toolkit."
        )
    return failed("slices", "The plugin would offer no GPU.", "Fix what is listed above.")
