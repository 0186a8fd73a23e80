"""Refuses a claim whose amount the API server is about to drop, which would get one slot whatever it asked.

It changes nothing, yet it is a mutating webhook: validating ones see the claim after the fields are gone.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import ValidationError

from controller.cluster.claim_specs import Devices
from controller.cluster.feature_gates import CapacityGate
from controller.cluster.match_conditions import claim_spec
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from dra_driver.names import DRIVER

_GATE = "the API server would drop it, because its feature gate DRAConsumableCapacity is off"


def would_lose(spec: Mapping[str, Any], classes: Collection[str]) -> str | None:
    """Why a claim with this spec must not be stored while the gate is off."""
    try:
        devices = Devices.of(spec)
    except ValidationError:
        return None  # Validation proper says what is wrong.
    ours = [ask for ask in devices.asks() if ask.device_class_name in classes]
    for ask in ours:
        if ask.capacity.requests:
            return (
                f"request {ask.name} has a capacity, and {_GATE}. The claim would get one slot whatever it "
                "asked for: use the pod annotation gpu-memory, or ask for a count of slots with "
                f"constraints: [{{matchAttribute: {DRIVER}/uuid}}]"
            )
    for constraint in devices.constraints:
        if constraint.distinct_attribute and any(constraint.covers(ask.name) for ask in ours):
            return f"the claim has a distinctAttribute, and {_GATE}: turn the gate on, or ask for one GPU"
    return None


def dropped_fields(
    gate: CapacityGate, classes: Callable[[], Collection[str]], conditions: Callable[[], Mapping[str, str]]
) -> Webhook:
    def review(review: Review) -> Verdict:
        reason = would_lose(claim_spec(review), classes())
        if reason:
            gate.probe()  # It may just have been turned on.
        return Verdict(None if gate.is_on else reason)

    return Webhook(
        name="dropped-fields",
        kind=Kind.MUTATING,
        rules=[Rule("resource.k8s.io", ["resourceclaims", "resourceclaimtemplates"])],
        conditions=lambda: conditions() if gate.is_on is False else {"consumable-capacity-is-off": "false"},
        handler=review,
    )
