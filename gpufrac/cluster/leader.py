"""Finds the controller's leader, and how it is set up to make room."""

from dataclasses import dataclass

from pydantic import ValidationError

from dra_driver.kube import LEASES, Kube
from dra_driver.names import DEFAULT_NAMESPACE, LEADER_LEASE
from dra_driver.room.settings import ANNOTATION, RoomSettings
from gpufrac.cluster.fetch import listed


@dataclass(frozen=True)
class LeaderFacts:
    namespace: str
    settings: RoomSettings


def read_leader(kube: Kube) -> LeaderFacts | None:
    """None if there is none, or its Lease cannot be seen."""
    named = {"fieldSelector": f"metadata.name={LEADER_LEASE}"}
    leases = listed(kube, LEASES.path(), dict, **named)
    if leases is None:
        leases = listed(kube, LEASES.path(DEFAULT_NAMESPACE), dict, **named)
    # After an install in another namespace, the earlier one may have left its Lease.
    held = [each for each in leases or () if each["spec"].get("holderIdentity")]
    if not (lease := max(held, key=lambda each: each["spec"].get("renewTime", ""), default=None)):
        return None
    try:
        settings = RoomSettings.model_validate_json(
            lease["metadata"].get("annotations", {}).get(ANNOTATION, "")
        )
    except ValidationError:
        return None
    return LeaderFacts(lease["metadata"]["namespace"], settings)
