"""A pod's whole story: what it asked for, what it got, and what stands or stood in its way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from controller.translation.claims.near_misses import misplaced_in
from controller.translation.keys import fraction_annotations
from controller.translation.workloads import Site
from dra_driver.cluster.needs import Need, PodClaim, read_needs
from dra_driver.cluster.snapshot import Gpu, Snapshot, assemble, read_shares
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE
from dra_driver.sizes import format_size
from dra_driver.waiting.making_room import RoomFacts, held_for_others, own_hold, what_priority_does
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.unschedulable import undecided, why_unplaced
from dra_driver.wording import some
from gpufrac.explain.team_limits import awaits_its_turn, kept_off, over_budget, refused_allocation

# What the plugin reports about a container that has run, by the event's reason.
_INCIDENT_FIXES = {
    Reason.MEMORY_RECLAIMED: "Only the request is guaranteed. Raise it to what the workload needs.",
    Reason.MPS_LOST: "Pods under sm-sharing share MPS's faults. Use time-slicing for one that must not.",
    Reason.LIMIT_LOST: "Run `gpufrac doctor --node` on the node.",
}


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
    if node:
        findings += [*(() if findings else _start_failures(facts)), *_incidents(facts, outcomes)]
    elif not findings and phase == "Pending":
        held = own_hold(pod, facts.snapshot)
        findings = [held] if held else list(refused_allocation(pod)) or _unscheduled(facts, outcomes)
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
    )


def _gpus_of(entry: PodClaim, need: Need, snapshot: Snapshot) -> tuple[Gpu, ...]:
    shares = [share for share in read_shares(entry.claim or {}) if share.request == need.request]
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
        yield over
    for entry in facts.claims:
        if not entry.claim and (entry.missing or not over):
            yield from _absent_claim(facts, entry)
    waiting = [each.need for each in outcomes if not each.gpus]
    for name in (ask.device_class for need in waiting for ask in need.options):
        if facts.classes is not None and name not in facts.classes:
            standard = name in CLASS_OF_MODE.values()
            fix = "Install gpufrac's classes." if standard else f"Create it, or use {_ours(facts.classes)}."
            yield Finding(Reason.CLASS_MISSING, f"There is no DeviceClass {name}.", fix)
    if gates := some(each["name"] for each in spec.get("schedulingGates", ())):
        message = f"The scheduler has not looked at it, because of the scheduling gate {gates}."
        yield Finding(Reason.SCHEDULING_GATED, message, "Ask whatever set the gate, such as a queue, why.")
    if spec.get("nodeName") and any(entry.claim and not entry.allocated for entry in facts.claims):
        message = "It names its node, so it bypasses the scheduler, and only the scheduler allocates a claim."
        fix = "Replace nodeName with a nodeSelector on kubernetes.io/hostname."
        yield Finding(Reason.SCHEDULER_BYPASSED, message, fix)


def _ours(classes: Mapping[str, Json]) -> str:
    return " or ".join(name for name in CLASS_OF_MODE.values() if name in classes) or "another class"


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
        return [undecided("the DeviceClasses cannot be seen")]
    snapshot = facts.snapshot
    if tied := {gpu.node for each in outcomes for gpu in each.gpus}:
        snapshot = replace(snapshot, nodes=tuple(node for node in snapshot.nodes if node.name in tied))
    needs = [each.need for each in outcomes if not each.gpus]
    priority = partial(what_priority_does, facts.pod["metadata"].get("uid", ""), facts.snapshot, facts.room)
    findings = why_unplaced(facts.pod, needs, snapshot, priority)
    if findings[0].reason is Reason.GPUS_AVAILABLE:
        return [held_for_others(facts.pod, needs, snapshot) or findings[0]]
    return [*findings, *kept_off(facts.pod, needs, snapshot)]


def _start_failures(facts: PodFacts) -> Iterator[Finding]:
    """Events outlive their causes, so each counts only while the pod's status bears it out."""
    status = facts.pod["status"]
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    has_sandbox = any(
        each["type"] == "PodReadyToStartContainers" and each["status"] == "True"
        for each in status.get("conditions", ())
    )
    failure = facts.last_event("FailedPrepareDynamicResources")
    if failure and not has_sandbox and status.get("phase") == "Pending":
        fix = "Remove that cause; `gpufrac doctor` may find it. The kubelet tries again within 90 s."
        yield Finding(Reason.PREPARE_FAILED, f"The node cannot prepare its claim: {_cause(failure)}", fix)
    for container in containers:
        state = container.get("state", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
        if "running" in state or ended.get("reason") != "StartError":
            continue
        reported = facts.last_event("ContainerRefused", f"Container {container['name']}:")
        from_hook = "hook" in ended.get("message", "")
        if reported or from_hook:
            cause = reported or f"Container {container['name']}: {ended['message']}"
            fix = "Remove that cause. No container starts on a fraction until its limit is set."
            yield Finding(Reason.CONTAINER_REFUSED, f"The hook kept a container from starting. {cause}", fix)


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
            elif gpu.withdrawn and (event := facts.last_event("GpuUnhealthy", gpu.name)):
                message = event
            else:
                continue
            yield Finding(
                Reason.GPU_UNHEALTHY, message, "Delete the pod, so that it is placed on another GPU."
            )
    capped = facts.last_event("BurstUnavailable") or next(_capped(outcomes), None)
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
            if wanted > share.memory and not gpu.published.slots:
                yield f"Request {share.request} is limited to its guaranteed {format_size(share.memory)}."
