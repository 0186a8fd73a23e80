"""A pod's whole story: what it asked for, what it got, and what stands or stood in its way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from controller.translation.claims.near_misses import misplaced_in
from controller.translation.keys import fraction_annotations
from controller.translation.workloads import Site
from dra_driver.cluster.needs import Need, PodClaim, read_needs
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Gpu, Snapshot, assemble, read_shares
from dra_driver.event_reasons import EventReason
from dra_driver.kube import Json
from dra_driver.sizes import format_size
from dra_driver.use_reports import read_use_reports
from dra_driver.waiting.making_room import RoomFacts, own_hold
from dra_driver.waiting.notices import Notice, read_notice
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.unschedulable import Waiter, undecided
from dra_driver.waiting.verdict import missing_classes, why_waiting
from dra_driver.wording import some
from gpufrac.explain.containers import (
    SETUP_FAILURES,
    GpuUser,
    cannot_start,
    crash,
    has_crashed,
    last_end,
    statuses_of,
)
from gpufrac.explain.team_limits import awaits_its_turn, over_budget, refused_allocation, rollout_over_budget

_PREPARE_FAILURE = "FailedPrepareDynamicResources"
# What the plugin reports about a container that has run, by the event's reason.
_INCIDENT_FIXES = {
    Reason.MEMORY_RECLAIMED: "Only the request is guaranteed. Raise it to what the workload needs.",
    Reason.MPS_LOST: (
        "An MPS failure affects every sm-sharing pod that uses it. Use time-slicing to isolate a pod."
    ),
    Reason.LIMIT_LOST: "Run `gpufrac doctor --node` on the node.",
}
_END_A_CONTAINER = (*_INCIDENT_FIXES, Reason.GPU_UNHEALTHY)


@dataclass(frozen=True)
class PodFacts:
    pod: Json
    claims: Sequence[PodClaim]
    # None if they cannot be seen.
    classes: Mapping[str, Json] | None
    # Oldest first.
    events: Sequence[Json]
    snapshot: Snapshot
    room: RoomFacts | None = None
    # By container: the end of the log of its last run, if that failed.
    logs: Mapping[str, str] = field(default_factory=dict)
    # The pods of its namespace, read only for a Deployment's pod that lacks a claim.
    neighbours: Sequence[Pod] = ()

    @property
    def notice(self) -> Notice | None:
        """What the controller has told the pod, if it can see more than the user."""
        return next(filter(None, map(read_notice, self.events)), None) if self.snapshot.unseen else None

    def last_event(self, reason: str, containing: str = "") -> str | None:
        messages = (each.get("message", "") for each in reversed(self.events) if each.get("reason") == reason)
        return next((message for message in messages if containing in message), None)


@dataclass(frozen=True)
class Outcome:
    need: Need
    claim: Json | None
    # Each of these holds only this request's shares.
    gpus: tuple[Gpu, ...]


@dataclass(frozen=True)
class Explanation:
    namespace: str
    name: str
    # The pod's phase, but Waiting or Starting for Pending.
    state: str
    node: str | None
    outcomes: tuple[Outcome, ...]
    findings: tuple[Finding, ...]
    scheduler_says: str | None
    unseen: tuple[str, ...]
    # When the controller wrote the findings, if they are its own.
    told_at: str | None = None


def explain(facts: PodFacts) -> Explanation:
    pod = facts.pod
    node, phase = pod["spec"].get("nodeName"), pod["status"].get("phase", "Pending")
    outcomes = tuple(
        Outcome(need, entry.claim, _gpus_of(entry, need, facts.snapshot))
        for entry in facts.claims
        for need in read_needs(pod, entry, facts.classes)
    )
    findings = list(_before_scheduling(facts, outcomes)) if phase in ("Pending", "Running") else []
    if not facts.claims:
        fix = "Correct that, and create the pod again. Until then gpufrac gives it no GPU."
        findings += (Finding(Reason.NOT_TRANSLATED, slip, fix) for slip in misplaced_in([Site("", pod, {})]))
    notice = None
    if node:
        findings += [*(() if findings else _start_failures(facts)), *_incidents(facts, outcomes)]
        # An incident is the better cause of a crash, and a container that is told to end may exit anyhow.
        explained = any(each.reason in _END_A_CONTAINER for each in findings)
        findings += () if explained or "deletionTimestamp" in pod["metadata"] else _crashes(facts, outcomes)
    elif not findings and phase == "Pending":
        held = own_hold(pod["metadata"].get("uid", ""), facts.snapshot)
        findings = [] if held else list(refused_allocation(pod))
        notice = None if findings else facts.notice
        findings = list(notice.findings) if notice else findings or _unscheduled(facts, outcomes)
    conditions = pod["status"].get("conditions", ())
    refusals = (each.get("message") for each in conditions if each["type"] == "PodScheduled")
    return Explanation(
        namespace=pod["metadata"]["namespace"],
        name=pod["metadata"]["name"],
        state=phase if phase != "Pending" else "Starting" if node else "Waiting",
        node=node,
        outcomes=outcomes,
        findings=tuple(dict.fromkeys(findings)),
        scheduler_says=None if node else next(refusals, None),
        unseen=facts.snapshot.unseen,
        told_at=notice.written_at if notice else None,
    )


def _gpus_of(entry: PodClaim, need: Need, snapshot: Snapshot) -> tuple[Gpu, ...]:
    shares = [share for share in read_shares(entry.claim or {}) if share.request == need.request]
    shares = [replace(each, memory=each.resized_to or each.memory) for each in shares]
    pools = {share.pool for share in shares}
    nodes = assemble((), (gpu for gpu in snapshot.gpus if gpu.pool in pools), shares)
    return tuple(gpu for node in nodes for gpu in node.gpus)


def _before_scheduling(facts: PodFacts, outcomes: Sequence[Outcome]) -> Iterator[Finding]:
    spec = facts.pod["spec"]
    if not facts.claims and (keys := fraction_annotations(facts.pod["metadata"].get("annotations", {}))):
        message = f"It is annotated with {some(keys)} but has no claim, so gpufrac gives it no GPU."
        fix = (
            "Only new pods are translated. Check the controller with `gpufrac doctor`, then create it again."
        )
        yield Finding(Reason.NOT_TRANSLATED, message, fix)
    if facts.pod["status"].get("phase") == "Running":
        return
    if over := over_budget(facts.pod, facts.claims, facts.snapshot.teams):
        yield rollout_over_budget(facts.pod, facts.claims, facts.snapshot, facts.neighbours) or over
    for entry in facts.claims:
        if not entry.claim and (entry.missing or not over):
            yield from _absent_claim(facts, entry)
    if facts.classes is not None:
        yield from missing_classes((each.need for each in outcomes if not each.gpus), facts.classes)
    if gates := some(each["name"] for each in spec.get("schedulingGates", ())):
        message = f"The scheduler has not looked at it, because of the scheduling gate {gates}."
        yield Finding(Reason.SCHEDULING_GATED, message, "Check whatever set the gate, such as a queue.")
    if spec.get("nodeName") and any(entry.claim and not entry.allocated for entry in facts.claims):
        message = "It names its node, so it bypasses the scheduler, and only the scheduler allocates a claim."
        fix = "Replace nodeName with a nodeSelector on kubernetes.io/hostname."
        yield Finding(Reason.SCHEDULER_BYPASSED, message, fix)


def _absent_claim(facts: PodFacts, entry: PodClaim) -> Iterator[Finding]:
    fix = f"Create it in namespace {facts.pod['metadata']['namespace']}. The pod then goes on by itself."
    if entry.missing and entry.claim_name:
        yield Finding(Reason.CLAIM_MISSING, f"There is no ResourceClaim {entry.claim_name}.", fix)
    elif entry.missing:
        message = f"There is no ResourceClaimTemplate {entry.template_name}."
        yield Finding(Reason.TEMPLATE_MISSING, message, fix)
    elif not entry.claim_name and entry.template_name:
        failure = facts.last_event("FailedResourceClaimCreation", f"PodResourceClaim {entry.name}:")
        # That the template was once missing is old news.
        if turn := awaits_its_turn(failure or ""):
            yield turn
        elif failure and not (entry.devices and failure.endswith("not found")):
            fix = "Remove that cause. The claim is then created by itself."
            yield Finding(Reason.CLAIM_NOT_CREATED, f"Its claim cannot be created: {failure}", fix)


def _unscheduled(facts: PodFacts, outcomes: Sequence[Outcome]) -> list[Finding]:
    if any(entry.devices is None for entry in facts.claims):
        return [undecided("its claims cannot be seen")]
    if not outcomes:
        return []
    if facts.classes is None:
        return [undecided("the DeviceClasses cannot be seen, and the controller has written no reason yet")]
    metadata = facts.pod["metadata"]
    needs = [each.need for each in outcomes if not each.gpus]
    tied_to = frozenset(gpu.node for each in outcomes for gpu in each.gpus)
    waiter = Waiter(facts.pod, metadata["namespace"], metadata.get("uid", ""), needs, tied_to)
    return why_waiting(waiter, facts.snapshot, facts.room)


def _start_failures(facts: PodFacts) -> Iterator[Finding]:
    """Events outlive their causes, so each counts only while the pod's status bears it out."""
    status = facts.pod["status"]
    has_sandbox = any(
        each["type"] == "PodReadyToStartContainers" and each["status"] == "True"
        for each in status.get("conditions", ())
    )
    failures = (e for e in reversed(facts.events) if e.get("reason") in (_PREPARE_FAILURE, *SETUP_FAILURES))
    if (event := next(failures, None)) and not has_sandbox and status.get("phase") == "Pending":
        cause = event.get("message", "")
        if event["reason"] == _PREPARE_FAILURE:
            fix = "Remove that cause; `gpufrac doctor` may find it. The kubelet tries again within 90 s."
            yield Finding(Reason.PREPARE_FAILED, f"The node cannot prepare its claim: {_cause(cause)}", fix)
        else:
            message = f"The kubelet cannot set the pod up ({event['reason']}): {cause}"
            yield Finding(Reason.CANNOT_START, message, "Remove that cause. The kubelet keeps trying.")
    if status.get("phase") == "Failed" and status.get("reason"):
        message = f"The kubelet ended or refused the pod ({status['reason']}): {status.get('message', '')}"
        yield Finding(Reason.CONTAINER_FAILED, message, "Remove that cause, and create the pod again.")
    for container in statuses_of(facts.pod):
        ended = last_end(container)
        refused = "running" not in container.get("state", {}) and ended.get("reason") == "StartError"
        reported = facts.last_event(EventReason.CONTAINER_REFUSED, f"Container {container['name']}:")
        if refused and (reported or "hook" in ended.get("message", "")):
            cause = reported or f"Container {container['name']}: {ended['message']}"
            fix = "Remove that cause. No container starts on a fraction until its limit is set."
            yield Finding(Reason.CONTAINER_REFUSED, f"The hook kept a container from starting. {cause}", fix)
        else:
            yield from cannot_start(container)


def _crashes(facts: PodFacts, outcomes: Sequence[Outcome]) -> Iterator[Finding]:
    for container in filter(has_crashed, statuses_of(facts.pod)):
        name = container["name"]
        if not (own := [each for each in outcomes if name in each.need.containers]):
            continue
        uses = [
            use
            for each in own
            for _, use in read_use_reports(each.claim or {})
            if use.container in (None, name) and use.pod in (None, facts.pod["metadata"]["name"])
        ]
        fullest = max(uses, key=lambda use: (use.peak_bytes or 0) / (use.limit_bytes or 1), default=None)
        limits = (sum(s.limit or s.memory or 0 for s in gpu.shares) for each in own for gpu in each.gpus)
        yield crash(container, GpuUser(next(limits, None), fullest, facts.logs.get(name, "")))


def _cause(message: str) -> str:
    """Without the wrappers that the kubelet puts around the plugin's words."""
    for wrapper in ("Failed to prepare dynamic resources: ", "prepare dynamic resources: "):
        message = message.removeprefix(wrapper)
    return message


def _incidents(facts: PodFacts, outcomes: Sequence[Outcome]) -> Iterator[Finding]:
    for outcome in outcomes:
        for gpu in outcome.gpus:
            if gpu.published and gpu.published.fault:
                message = f"{gpu.title} has a fault: {gpu.published.fault}."
            elif not gpu.published and (event := facts.last_event(EventReason.GPU_UNHEALTHY, gpu.name)):
                message = event
            else:
                continue
            yield Finding(
                Reason.GPU_UNHEALTHY, message, "Delete the pod, so that it is placed on another GPU."
            )
    capped = facts.last_event(EventReason.BURST_UNAVAILABLE) or next(_capped(outcomes), None)
    if capped:
        fix = (
            "Raise the request to what it needs, or run it where the GPUs' `burst` attribute covers its mode."
        )
        yield Finding(Reason.BURST_CAPPED, capped, fix)
    for reason, fix in _INCIDENT_FIXES.items():
        if event := facts.last_event(reason):
            yield Finding(reason, event, fix)


def _capped(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """From the claim, since the event that gives the cause expires."""
    for outcome in outcomes:
        config = outcome.need.options[0].config
        for gpu in outcome.gpus:
            share = gpu.shares[0]
            if not (config and gpu.published and share.memory and share.limit == share.memory):
                continue
            wanted = min(config.limit_on(gpu.published.memory) or 0, gpu.published.memory)
            if wanted > share.memory and not (gpu.published.slots or share.resized_from):
                yield f"Request {share.request} is limited to its guaranteed {format_size(share.memory)}."
