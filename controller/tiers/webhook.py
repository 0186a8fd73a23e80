"""Reserved tiers as a part of the controller: a claim is steered when made, and checked when allocated."""

from collections.abc import Mapping

from controller.cluster.match_conditions import claim_spec, names_class
from controller.cluster.steering import Steering
from controller.component import Chore, LastingRefusal, Part, Shared
from controller.serving.json_patch import patch_between
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from controller.tiers.outdated import OutdatedClaims
from controller.tiers.overflow import tier_first
from dra_driver.reservations import as_stored, check
from dra_driver.shares import allocation_of, read_grants

_GROUP = "resource.k8s.io"


class Tiers(Steering):
    def __init__(self, shared: Shared) -> None:
        super().__init__(shared.policy, shared.inventory)
        self.outdated = OutdatedClaims(shared.kube, shared.leader.leading)

    def claim_conditions(self) -> Mapping[str, str]:
        # An update is only ever a second apply of a claim that was steered, even under an earlier policy.
        created, in_force = "request.operation == 'CREATE'", "true" if self._in_force() else "false"
        return {
            "is-new-or-applied-again": f"{created} ? {in_force} : object.spec != oldObject.spec",
            "names-our-class": names_class(self._classes()),
        }

    def review_claim(self, review: Review) -> Verdict:
        spec, reservations = claim_spec(review), self._reservations()
        if review.kind.kind == "ResourceClaimTemplate":
            check(spec, review.namespace, reservations)
            return Verdict()
        steered = tier_first(self.steered(spec, review.namespace), self._policy.overflowing())
        if not review.old_object:
            check(spec, review.namespace, reservations)
        elif steered != review.old_object["spec"]:
            steered = as_stored(spec, review.old_object["spec"])
        return Verdict(patch=patch_between({"spec": spec}, {"spec": steered}))

    def review_allocation(self, review: Review) -> Verdict:
        """The last line, for a claim from before the reservation or of a class not seen to be ours."""
        if not any(gpu.reserved for gpu in self._inventory.kinds):
            return Verdict()
        reservations = self._reservations()
        own = reservations.of(review.namespace)
        for grant in read_grants(allocation_of(review.object)):
            gpu = self._inventory.in_pool(grant.pool)
            if gpu and gpu.reserved and gpu.tier not in own:
                if not review.dry_run:
                    self.outdated.note(review.old_object or review.object, self._classes())
                return LastingRefusal(f"{grant.pool}: {reservations.keeps_out(review.namespace, gpu.tier)}")
        return Verdict()


def reserved_tiers(shared: Shared) -> Part:
    tiers = Tiers(shared)
    claims = [
        Rule(_GROUP, ["resourceclaims"], ["CREATE", "UPDATE"]),
        Rule(_GROUP, ["resourceclaimtemplates"]),
    ]
    webhook = Webhook("tier-claims", Kind.MUTATING, claims, tiers.claim_conditions, tiers.review_claim)
    chores = [Chore(tiers.outdated.tick, every_seconds=1)]
    return Part([webhook], [tiers.outdated.watcher], chores, [tiers.review_allocation])
