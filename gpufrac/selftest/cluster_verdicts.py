"""Judges what one mode's pods printed."""

import re
from collections.abc import Iterator

from dra_driver.names import Enforcement, Mode
from dra_driver.sizes import GIB, MIB
from gpufrac.doctor.findings import Finding, Status, failed
from gpufrac.selftest.cluster_trials import Plan, Run, beyond, borrowed, owned, within
from gpufrac.selftest.pods import HOLD, Step
from gpufrac.selftest.verdicts import is_capped, mib

_OUT_OF_MEMORY, _NO_SUCH_COMMAND = 2, 127
# How nvidia-smi counts the driver's reserved memory in a limited total is not documented.
_MOST_RESERVED = GIB

# A status and a message.
_Verdict = tuple[Status, str]


def _on_the_node(node: str) -> str:
    return f"Run `gpufrac doctor --node` and `gpufrac selftest --node` on {node}."


def judge(plan: Plan, run: Run) -> Iterator[Finding]:
    info = run.tenant.get("info", run.tenant[HOLD])
    if not info.status and "beyond" not in run.tenant:
        message = f"A container ended before its last step: {_said(run.tenant[HOLD])}"
        yield failed(f"pods/{plan.mode}", message, _on_the_node(plan.gpu.node), run)
        return
    if info.status:
        fix = _on_the_node(plan.gpu.node)
        if info.status == _NO_SUCH_COMMAND:
            fix = "Pass an --image that has gpu-alloc, such as gpufrac's own."
        yield failed(f"pods/{plan.mode}", f"A container cannot use its GPU: {_said(info)}", fix, run)
        return
    judges = {
        "limit": _limit,
        "view": _view,
        "smi": _smi,
        "isolation": _isolation,
        **({"mps": _mps} if plan.mode is Mode.SM_SHARING else {}),
        "burst": _burst,
        "reclaim": _reclaim,
    }
    for check, verdict in judges.items():
        status, message = verdict(plan, run)
        advice = _on_the_node(plan.gpu.node) if status is Status.FAIL else None
        yield Finding(f"{check}/{plan.mode}", status, message, advice, run if check == "limit" else None)


def _limit(plan: Plan, run: Run) -> _Verdict:
    if plan.enforcement is Enforcement.NONE:
        return Status.SKIP, "Not promised: the GPU publishes memoryEnforcement: none."
    too_much, held = run.tenant["beyond"], run.tenant[HOLD]
    if too_much.status == 0:
        return (
            Status.FAIL,
            f"A container with a share of {mib(plan.share)} allocated {mib(beyond(plan.share))}.",
        )
    if too_much.status != _OUT_OF_MEMORY:
        return (
            Status.FAIL,
            f"Beyond its share, a container got another error than out of memory: {_said(too_much)}",
        )
    if held.status:
        return Status.FAIL, f"A container could not allocate within its share: {_said(held)}"
    if beyond(plan.share) > plan.gpu.memory:
        return Status.SKIP, "Not tried: the share is all of the GPU."
    who = "A container" if plan.enforcement is Enforcement.CGROUP else "A process"
    got, refused = mib(within(plan.share)), mib(beyond(plan.share))
    return Status.PASS, f"{who} with {mib(plan.share)} was given {got}, and refused {refused}."


def _view(plan: Plan, run: Run) -> _Verdict:
    output = run.tenant["info"].output
    seen = dict(re.findall(r"(\S+) total=(\d+)", output))
    if list(seen) != [plan.gpu.uuid]:
        return (
            Status.FAIL,
            f"A container should see only {plan.gpu.uuid}, but sees {', '.join(seen) or 'none'}.",
        )
    if plan.enforcement is not Enforcement.CGROUP:
        return Status.SKIP, f"Not promised under memoryEnforcement: {plan.enforcement}."
    if (total := int(seen[plan.gpu.uuid]) * MIB) != plan.share:
        return Status.FAIL, f"CUDA shows {mib(total)} to a container with a share of {mib(plan.share)}."
    return Status.PASS, f"CUDA shows one GPU of {mib(total)}."


def _smi(plan: Plan, run: Run) -> _Verdict:
    step = run.tenant["smi"]
    if plan.enforcement is not Enforcement.CGROUP:
        return Status.SKIP, f"Not promised under memoryEnforcement: {plan.enforcement}."
    if step.status == _NO_SUCH_COMMAND:
        return Status.SKIP, "Not tried: nvidia-smi is not on the container's PATH."
    if step.status or not step.output.isdecimal():
        return Status.FAIL, f"nvidia-smi does not show one GPU's size: {' '.join(step.output.split())[-200:]}"
    if abs((total := int(step.output) * MIB) - plan.share) > _MOST_RESERVED:
        return Status.FAIL, f"nvidia-smi shows {mib(total)} to a container with a share of {mib(plan.share)}."
    return Status.PASS, f"nvidia-smi shows one GPU of {mib(total)}."


def _isolation(plan: Plan, run: Run) -> _Verdict:
    if plan.enforcement is Enforcement.NONE:
        return Status.SKIP, "Not promised: the GPU publishes memoryEnforcement: none."
    if run.neighbour is None:
        return _not_tried(plan.no_neighbour)
    if run.tenant["beyond"].status == 0:
        return Status.FAIL, "A container can take memory that is guaranteed to its neighbours."
    if (own := run.neighbour.get("within", run.neighbour[HOLD])).status:
        return Status.FAIL, f"Beside a full share, a neighbour did not get its own: {_said(own)}"
    if not run.tenant_survived:
        return Status.FAIL, "A container that kept within its share ended when its neighbours started."
    return Status.PASS, "Beside a container that had tried to exceed its limit, another got its own share."


def _mps(plan: Plan, run: Run) -> _Verdict:
    outputs = [steps["info"].output for steps in (run.tenant, run.neighbour) if steps and "info" in steps]
    readings = [match for output in outputs if (match := re.search(r"sms=(\d+) mps=(\w+)", output))]
    if not readings or any(match[2] != "on" for match in readings):
        return Status.FAIL, "A container ran without MPS."
    if len(readings) < 2 or not plan.percent:
        return Status.PASS, "The container is an MPS client. No ceiling on SMs was tried."
    whole, part = (int(match[1]) for match in readings)
    status = Status.PASS if is_capped(part, whole, plan.percent) else Status.FAIL
    return status, f"Both are MPS clients. At {plan.percent}%, one has {part} of {whole} SMs."


def _burst(plan: Plan, run: Run) -> _Verdict:
    if plan.no_burst or run.neighbour is None:
        return _not_tried(plan.no_burst)
    if run.neighbour[HOLD].status:
        return Status.FAIL, f"A container could not burst into free memory: {_said(run.neighbour[HOLD])}"
    return Status.PASS, f"A container with a request of {mib(plan.share)} burst to {mib(borrowed(plan))}."


def _reclaim(plan: Plan, run: Run) -> _Verdict:
    if run.owner is None:
        return _not_tried(plan.no_reclaim)
    if run.owner[HOLD].status:
        return (
            Status.FAIL,
            "A container could not reclaim its guaranteed memory from a container above its request: "
            f"{_said(run.owner[HOLD])}",
        )
    if not run.borrower_was_told:
        return Status.FAIL, (
            "Memory was reclaimed from a container above its request, but its pod got no MemoryReclaimed "
            "event."
        )
    return Status.PASS, (
        f"A container got its {mib(owned(plan))} by evicting a container above its request, whose pod got a "
        "MemoryReclaimed event."
    )


def _not_tried(reason: str | None) -> _Verdict:
    return Status.SKIP, f"Not tried: {reason or 'an earlier pod failed'}."


def _said(step: Step) -> str:
    return step.output.rpartition("\n")[2][:200] or f"exit status {step.status}"
