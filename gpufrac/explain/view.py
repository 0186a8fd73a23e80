"""`gpufrac explain`, drawn and as JSON."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from dra_driver import mig
from dra_driver.claim_context import claim_trace_id
from dra_driver.cluster.needs import Ask
from dra_driver.cluster.snapshot import Gpu
from dra_driver.kube import Json
from dra_driver.names import Mode
from dra_driver.sizes import format_size
from dra_driver.wording import counted, some
from gpufrac.explain.story import Explanation, Outcome
from gpufrac.explain.targets import Target
from gpufrac.output.layout import Line, paragraph, piece, unseen_lines

_STATE_STYLES = {"Running": "green", "Succeeded": "green", "Failed": "red"}


def draw_explanation(explanation: Explanation, width: int) -> Iterator[Line]:
    state = explanation.state
    yield [
        piece(f"{explanation.namespace}/{explanation.name}  ", "bold"),
        piece(state, _STATE_STYLES.get(state, "yellow")),
        piece(f" on {explanation.node}" if explanation.node else ""),
    ]
    for (_, users, asked), group in groupby(explanation.outcomes, _heading):
        outcomes = list(group)
        yield []
        yield [piece(users, "bold")]
        times = f"{len(outcomes)} x " if len(outcomes) > 1 else ""
        yield from paragraph("  Asked  ", times + asked, width, "dim")
        got = [_got(gpu) for outcome in outcomes for gpu in outcome.gpus]
        for at, text in enumerate(got or ["nothing yet" if state in ("Waiting", "Starting") else "released"]):
            yield from paragraph("         " if at else "  Got    ", text, width, "dim")
        if got:
            yield from paragraph("  Trace  ", _trace_id(outcomes[0]) or "", width, "dim")
    if not explanation.outcomes and not explanation.findings and not explanation.unseen:
        yield [piece("It asks for nothing from gpufrac.")]
    for finding in explanation.findings:
        yield []
        yield [piece(finding.reason, "bold yellow")]
        yield from paragraph("  Why    ", finding.message, width, "dim")
        yield from paragraph("  Fix    ", finding.fix, width, "dim")
    if explanation.scheduler_says or explanation.unseen:
        yield []
    yield from paragraph("The scheduler says: ", explanation.scheduler_says or "", width, "dim")
    if explanation.told_at:
        yield from paragraph(
            "The reason is from: ", f"gpufrac's controller, at {explanation.told_at}", width, "dim"
        )
    else:
        yield from unseen_lines(explanation.unseen, width)


def draw_target(target: Target, explanations: Sequence[Explanation], width: int) -> Iterator[Line]:
    """`explanations` has one for each of the target's first groups."""
    if target.kind != "pod":
        pods = counted(sum(map(len, target.groups)), "pod")
        yield [piece(f"{target.kind}/{target.name}", "bold"), piece(f" in {target.namespace} has {pods}.")]
        yield from paragraph("It cannot create a pod: ", target.failure or "", width, "bold yellow")
    for names, explanation in zip(target.groups, explanations, strict=False):
        yield from [[]] if target.kind != "pod" else ()
        yield from draw_explanation(explanation, width)
        yield from paragraph("In the same state: ", some(names[1:]), width, "dim")
    rest = (name for names in target.groups[len(explanations) :] for name in names)
    yield from paragraph("Not explained: ", some(rest), width, "dim")


def target_json(target: Target, explanations: Sequence[Explanation]) -> Json:
    if target.kind == "pod":
        return explanation_json(explanations[0])
    return {
        "kind": target.kind,
        "namespace": target.namespace,
        "name": target.name,
        "cannotCreate": target.failure,
        "pods": [
            explanation_json(explanation) | {"alike": names[1:]}
            for names, explanation in zip(target.groups, explanations, strict=False)
        ],
        "unexplained": [name for names in target.groups[len(explanations) :] for name in names],
    }


def _trace_id(outcome: Outcome) -> str | None:
    return f"{claim_trace_id(outcome.claim['metadata']['uid']):032x}" if outcome.claim else None


def _heading(outcome: Outcome) -> tuple[str, str, str]:
    need = outcome.need
    users = (
        f"Container {some(need.containers)}" if need.containers else f"Claim {need.claim}, in no container"
    )
    # Packing's options differ only in which GPUs they prefer.
    return need.claim, users, "; or else ".join(dict.fromkeys(map(_asked, need.options)))


def _asked(ask: Ask) -> str:
    if ask.memory:
        parts = [format_size(ask.memory) + (f" on each of {ask.count} devices" if ask.count > 1 else "")]
    else:
        is_gpu = ask.mode is Mode.WHOLE and ask.device_class != mig.DEVICE_CLASS
        parts = [counted(ask.count, "whole GPU" if is_gpu else "device")]
    if ask.config:
        written = ask.config.from_claim
        if written.memory_limit:
            parts.append(f"up to {format_size(written.memory_limit)}")
        if written.portion_limit:
            parts.append(f"up to {float(written.portion_limit):g} of the GPU")
        if ask.config.compute_percent:
            parts.append(f"{ask.config.compute_percent}% of SMs")
    return ", ".join([*parts, f"class {ask.device_class}"])


def _got(gpu: Gpu) -> str:
    share = gpu.shares[0]
    amount = format_size(gpu.allocated) if gpu.allocated else "a share"
    has_slots = gpu.published and gpu.published.slots and not gpu.published.mig
    slots = f" in {counted(len(gpu.shares), 'slot')}" if has_slots else ""
    parts = [f"{amount}{slots} on {gpu.title}", share.mode or "no mode, as its config is bad"]
    if share.limit and len(gpu.shares) == 1:
        parts.append(f"limit {format_size(share.limit)}")
    if share.resized_from:
        parts.append(f"resized from {format_size(share.resized_from)}")
    if share.compute_percent:
        parts.append(f"{share.compute_percent}% of SMs")
    if share.enforcement:
        parts.append("not enforced" if share.enforcement == "none" else f"enforced by {share.enforcement}")
    return ", ".join(parts)


def explanation_json(explanation: Explanation) -> Json:
    return {
        "namespace": explanation.namespace,
        "pod": explanation.name,
        "state": explanation.state,
        "node": explanation.node,
        "requests": list(map(_outcome_json, explanation.outcomes)),
        "findings": [
            {"reason": each.reason, "message": each.message, "fix": each.fix} for each in explanation.findings
        ],
        "schedulerMessage": explanation.scheduler_says,
        "toldByControllerAt": explanation.told_at,
        "unseen": explanation.unseen,
    }


def _outcome_json(outcome: Outcome) -> Json:
    return {
        "claim": outcome.claim and outcome.claim["metadata"]["name"],
        "traceId": _trace_id(outcome),
        "request": outcome.need.request,
        "containers": outcome.need.containers,
        "asked": [
            {"class": ask.device_class, "mode": ask.mode, "count": ask.count, "requestBytes": ask.memory}
            for ask in outcome.need.options
        ],
        "got": [
            {
                "node": gpu.node,
                "gpu": gpu.name,
                "index": gpu.index,
                "mode": share.mode,
                "requestBytes": share.memory,
                "limitBytes": share.limit,
                "computePercent": share.compute_percent,
                "memoryEnforcement": share.enforcement,
            }
            for gpu in outcome.gpus
            for share in gpu.shares
        ],
    }
