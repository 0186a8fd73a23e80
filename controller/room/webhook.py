"""Keeps other pods out of held room. The hold's allocation makes the scheduler choose elsewhere; this is the
backstop for allocations that were already under way, and for what an allocation cannot express.
"""

import time
from collections.abc import Mapping, Sequence

from controller.room.hold_store import HoldStore
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from dra_driver.cel import cel_literal
from dra_driver.cluster.holds import Booking, Hold
from dra_driver.cluster.pods import replacing_owner
from dra_driver.kube import CLAIMS, PODS, ApiError, Json, Kube
from dra_driver.shares import allocation_of, read_grants

_CLOSED = "takes no more pods until its present ones have been evicted"


class HoldGuard:
    def __init__(self, kube: Kube, store: HoldStore) -> None:
        self._kube = kube
        self._store = store

    def review_allocation(self, review: Review) -> Verdict:
        holds = self._store.in_force(time.time())
        if not holds or not (pools := {grant.pool for grant in read_grants(allocation_of(review.object))}):
            return Verdict()
        name = review.object["metadata"]["name"]
        ours = [each for hold in holds for each in hold.bookings if each.namespace == review.namespace]
        booked = {place.pool for each in ours if name in each.claims for place in each.places}
        # Only the leader allocates on a held GPU, and it alone does so without reserving the claim. A
        # scheduler could give a booked pod what is meant for another, or a slot that a hold is taking.
        if pools <= booked and not review.object["status"].get("reservedFor"):
            return Verdict()
        if held := _closed_by(holds) & pools:
            whom = "this pod, and gpufrac will allocate it" if held <= booked else "another pod"
            return Verdict(f"{min(held)} is held for {whom}; the scheduler will try again")
        if self._is_being_moved(review.object, name, ours):
            return Verdict("this pod replaces one that is being moved, and gpufrac is giving it its new GPU")
        return Verdict()

    def _is_being_moved(self, claim: Json, name: str, bookings: Sequence[Booking]) -> bool:
        if any(each.replaces and name in each.claims for each in bookings):
            return True
        owners = {each.owner for each in bookings if each.replaces and not each.claims}
        pods = (
            each["name"] for each in claim["metadata"].get("ownerReferences", ()) if each["kind"] == "Pod"
        )
        paths = (PODS.path(claim["metadata"]["namespace"], pod) for pod in pods)
        return bool(owners) and any(
            (pod := self._kube.find(path)) and replacing_owner(pod) in owners for path in paths
        )

    def webhook(self) -> Webhook:
        rule = Rule("resource.k8s.io", ["resourceclaims/status"], ["UPDATE"])
        return Webhook("closed-claims", Kind.VALIDATING, [rule], self._conditions, self._review_reservation)

    def _closed_claims(self) -> list[str]:
        return sorted({claim for hold in self._store.in_force(time.time()) for claim in hold.closed_claims})

    def _conditions(self) -> Mapping[str, str]:
        closed = self._closed_claims()
        return {
            "is-closed": f"request.namespace + '/' + request.name in {cel_literal(closed)}"
            if closed
            else "false",
            "gains-a-pod": "oldObject.?status.?allocation.hasValue() && "
            "object.?status.?reservedFor.orValue([])"
            ".exists(each, !(each in oldObject.?status.?reservedFor.orValue([])))",
        }

    def _review_reservation(self, review: Review) -> Verdict:
        name = review.object["metadata"]["name"]
        return Verdict(
            f"claim {name} {_CLOSED}" if f"{review.namespace}/{name}" in self._closed_claims() else None
        )


def _closed_by(holds: Sequence[Hold]) -> set[str]:
    return {pool for hold in holds for pool in hold.pools}


def is_closed(kube: Kube, claim: str) -> bool:
    """Whether the API server has begun to keep new pods off `claim`, which is "namespace/name"."""
    namespace, _, name = claim.partition("/")
    if not allocation_of(kube.find(CLAIMS.path(namespace, name)) or {}):
        return True
    newcomer = {"status": {"reservedFor": [{"resource": "pods", "name": "probe", "uid": "probe"}]}}
    try:
        kube.patch(CLAIMS.path(namespace, name, "status"), newcomer, dryRun="All")
    except ApiError as error:
        if _CLOSED in str(error):
            return True
        raise
    return False
