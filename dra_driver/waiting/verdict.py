"""The whole answer for a pod whose claims exist and that has no node. `explain` and the controller ask it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from dra_driver.cluster.holds import Reason as HoldReason
from dra_driver.cluster.holds import hold_name
from dra_driver.cluster.needs import Need, extended_resource_claim, needs_of
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE
from dra_driver.room.outlook import claims_of
from dra_driver.waiting.making_room import RoomFacts, held_for_others, own_hold, what_priority_does
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.rollouts import deadlock
from dra_driver.waiting.tiers import with_tiers
from dra_driver.waiting.unschedulable import Waiter, why_unplaced


def waiter_of(pod: Pod, snapshot: Snapshot) -> Waiter | None:
    """None if it asks for nothing of ours, or lacks a claim, of which Kubernetes itself tells it."""
    if (claims := claims_of(pod, snapshot)) is None:
        return None
    asked = {name: json.loads(claim.devices) for name, claim in claims.items() if not claim.is_allocated}
    counts = {name: str(amount // 1000) for name, amount in pod.spec.requests.items() if "/" in name}
    as_one = {"spec": {"containers": [{"name": "", "resources": {"limits": counts}}]}}
    if "" not in claims and counts and (extended := extended_resource_claim(as_one, snapshot.classes)):
        asked[""] = extended.devices
    needs = [need for name, devices in asked.items() for need in needs_of(name, devices, snapshot.classes)]
    tied_to = frozenset(share.node for claim in claims.values() for share in claim.shares)
    return Waiter(pod.spec.for_fitter, pod.namespace, pod.uid, needs, tied_to) if needs or tied_to else None


def why_waiting(waiter: Waiter, snapshot: Snapshot, room: RoomFacts | None) -> list[Finding]:
    if held := own_hold(waiter.uid, snapshot):
        evicts_nobody = any(
            hold.reason is HoldReason.WAITING and hold.name == hold_name(waiter.uid)
            for hold in snapshot.holds
        )
        return [(deadlock(waiter, snapshot) if evicts_nobody else None) or held]
    priority = partial(what_priority_does, waiter.uid, snapshot, room)
    if waiter.tied_to:
        snapshot = replace(snapshot, nodes=tuple(n for n in snapshot.nodes if n.name in waiter.tied_to))
    findings = why_unplaced(waiter.pod, waiter.needs, snapshot, priority)
    if findings[0].reason is Reason.GPUS_AVAILABLE:
        return [held_for_others(waiter.pod, waiter.needs, snapshot) or findings[0]]
    if stuck := deadlock(waiter, snapshot):
        # The pods that it would be told to wait for are its own.
        findings = [stuck, *(f for f in findings if f.reason not in (Reason.NO_ROOM, Reason.MEMORY_SPLIT))]
    return with_tiers(findings, waiter, snapshot)


def missing_classes(needs: Iterable[Need], classes: Mapping[str, Json]) -> Iterator[Finding]:
    ours = " or ".join(name for name in CLASS_OF_MODE.values() if name in classes) or "another class"
    for name in dict.fromkeys(ask.device_class for need in needs for ask in need.options):
        if name not in classes:
            fix = (
                "Install gpufrac's classes."
                if name in CLASS_OF_MODE.values()
                else f"Create it, or use {ours}."
            )
            yield Finding(Reason.CLASS_MISSING, f"There is no DeviceClass {name}.", fix)
