"""When it is a reserved tier that keeps a pod waiting: another team's, or its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dra_driver.cluster.snapshot import Gpu, Snapshot
from dra_driver.kube import Json
from dra_driver.names import Mode
from dra_driver.policy.classes import tier_class_name
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.unschedulable import Waiter, why_unplaced
from dra_driver.wording import some

JOIN_TIER = "have its namespace added to the tier's reservedFor in the node policy"


def with_tiers(findings: list[Finding], waiter: Waiter, snapshot: Snapshot) -> list[Finding]:
    """`findings` are those of `why_unplaced`, to which a tier is only a selector."""
    matches_none = findings[0].reason is Reason.NO_GPU_MATCHES

    def verdict(change: Callable[[Gpu], Gpu]) -> Reason:
        nodes = tuple(replace(node, gpus=tuple(map(change, node.gpus))) for node in snapshot.nodes)
        return why_unplaced(waiter.pod, waiter.needs, replace(snapshot, nodes=nodes))[0].reason

    own = {tier for tier, names in snapshot.teams.reservations.items() if waiter.namespace in names}
    tiers = {gpu.published.tier for gpu in snapshot.gpus if gpu.published and gpu.published.reserved}
    classes = {ask.device_class for need in waiter.needs for ask in need.options}
    if home := next((t for t in sorted(own) if any(tier_class_name(m, t) in classes for m in Mode)), None):
        fix = "To let it go elsewhere, have `overflow: true` set beside reservedFor in the node policy."
        elsewhere = verdict(partial(_in_tier, tier=home))
        if matches_none and home not in tiers and elsewhere is not Reason.NO_GPU_MATCHES:
            message = f"Its namespace's pods go to the reserved tier {home}, which has no GPU now."
            return [Finding(Reason.KEPT_TO_TIER, message, f"Wait for one. {fix}"), *findings[1:]]
        if elsewhere is Reason.GPUS_AVAILABLE:
            message = (
                f"There is room outside the reserved tier {home}, but its claim may only go to that tier."
            )
            return [*findings, Finding(Reason.KEPT_TO_TIER, message, fix)]
        return findings
    verdicts = {tier: verdict(partial(_opened, tier=tier)) for tier in sorted(tiers - own)}
    if with_room := some(tier for tier, reason in verdicts.items() if reason is Reason.GPUS_AVAILABLE):
        message = f"There is room for it on GPUs that are reserved for other namespaces: tier {with_room}."
    elif matches_none and (suited := some(t for t, r in verdicts.items() if r is not Reason.NO_GPU_MATCHES)):
        message = f"The only GPUs that suit it are reserved for other namespaces: tier {suited}."
    else:
        return findings
    reserved = Finding(Reason.TIER_RESERVED, message, f"Wait for room elsewhere, or {JOIN_TIER}.")
    return [reserved, *findings[1:]] if matches_none else [*findings, reserved]


def _opened(gpu: Gpu, tier: str) -> Gpu:
    if not (gpu.published and gpu.published.tier == tier):
        return gpu
    return _with(gpu, {name: each for name, each in gpu.device["attributes"].items() if name != "reserved"})


def _in_tier(gpu: Gpu, tier: str) -> Gpu:
    if not gpu.published or gpu.published.reserved:
        return gpu
    return _with(gpu, gpu.device["attributes"] | {"tier": {"string": tier}})


def _with(gpu: Gpu, attributes: Json) -> Gpu:
    return replace(gpu, device=gpu.device | {"attributes": attributes})
