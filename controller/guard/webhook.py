"""The one webhook on the write that allocates a claim: the other parts' checks, then the mode guard."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from prometheus_client import Counter

from controller.cluster.gpus import Inventory
from controller.cluster.match_conditions import GAINS_OUR_ALLOCATION
from controller.component import AllocationCheck, Chore, LastingRefusal, Part, Recorded, Shared
from controller.guard.finalizer import protect
from controller.guard.ledgers import Ledgers
from controller.guard.requeue import Nudger
from controller.guard.rules import ClaimState, read_claim
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from dra_driver.approvals import CONFLICT_ENDING
from dra_driver.names import DRIVER
from dra_driver.shares import allocation_of, read_grants
from dra_driver.tracing import TRANSLATION_ANNOTATION, claim_span

log = logging.getLogger(__name__)

REFUSALS = Counter(
    "gpufrac_guard_refusals",
    "Allocations refused for mixing modes or over-booking a GPU. Some are normal in a burst of pods.",
)


def mode_guard(shared: Shared, checks: Sequence[AllocationCheck]) -> Part:
    ledgers = Ledgers(
        shared.kube,
        shared.settings.namespace,
        has_gpus=lambda node: bool(shared.inventory.kinds_on(node)),
        capacity=lambda pool: gpu.memory if (gpu := shared.inventory.in_pool(pool)) else None,
    )
    nudger = Nudger(shared.kube)
    on_gpus: list[AllocationCheck] = [
        partial(_on_known_gpus, shared.inventory),
        partial(_on_open_gpus, shared.inventory),
    ]

    def review(asked: Review) -> Verdict:
        # No cordon, hold or budget may keep a share from shrinking.
        before = [] if ledgers.only_shrinks(asked.object) else [*on_gpus, *checks]
        return first_refusal([*before, partial(review_allocation, ledgers)], nudger, asked)

    webhook = Webhook(
        name="guard",
        kind=Kind.VALIDATING,
        rules=[Rule("resource.k8s.io", ["resourceclaims/status"], ["UPDATE"])],
        conditions=GAINS_OUR_ALLOCATION.copy,
        handler=review,
        side_effects=True,
    )
    return Part(
        webhooks=[webhook],
        watchers=[ledgers.claims, ledgers.leases],
        chores=[
            Chore(ledgers.tidy, every_seconds=0.5, wake=ledgers.work_due),
            Chore(ledgers.sweep, every_seconds=60),
            Chore(nudger.tick, every_seconds=1),
            Chore(lambda: protect(shared.kube, ledgers.claims.snapshot().values()), every_seconds=1),
        ],
    )


def first_refusal(checks: Sequence[AllocationCheck], nudger: Nudger, review: Review) -> Verdict:
    with ExitStack() as approvals:  # A check that raises refuses too.
        for check in checks:
            if (verdict := check(review)).refusal is not None:
                if not review.dry_run:
                    nudger.note_refusal(lasting=isinstance(verdict, LastingRefusal))
                return verdict
            if isinstance(verdict, Recorded):
                approvals.callback(verdict.undo)
        approvals.pop_all()
    return Verdict()


def _on_known_gpus(inventory: Inventory, review: Review) -> Verdict:
    """Without a GPU's slice, the other checks would know neither its memory nor whether it is reserved."""
    for name, resource_slice in inventory.watcher.unreadable().items():
        pool = resource_slice["spec"]["pool"]["name"]
        if any(grant.pool == pool for grant in read_grants(allocation_of(review.object))):
            return Verdict(
                f"gpufrac's controller cannot read ResourceSlice {name}: "
                "run the same version of gpufrac there and on the node"
            )
    return Verdict()


def _on_open_gpus(inventory: Inventory, review: Review) -> Verdict:
    """The scheduler may have chosen a GPU just before it was closed."""
    for grant in read_grants(allocation_of(review.object)):
        if (gpu := inventory.in_pool(grant.pool)) and gpu.closed:
            return Verdict(f"{grant.pool} is {gpu.closed}, so it takes no new share")
    return Verdict()


def review_allocation(ledgers: Ledgers, review: Review) -> Verdict:
    # The old object's metadata, for the version on top of which this write would commit.
    metadata = (review.old_object or review.object)["metadata"]
    claim = read_claim({"metadata": metadata, "status": review.object.get("status")})
    if not claim.gpus:
        return Verdict()
    if review.dry_run:
        return Verdict(_refusal(ledgers, claim, dry_run=True))
    attributes = {
        "k8s.namespace.name": claim.namespace,
        "k8s.resourceclaim.name": claim.name,
        "k8s.node.name": claim.node,
        "gpufrac.gpu.name": ",".join(claim.gpus),
        "gpufrac.compute_mode": ",".join(sorted(set(claim.gpus.values()))),
    }
    translation = (metadata.get("annotations") or {}).get(TRANSLATION_ANNOTATION)
    with claim_span("guard", claim.uid, attributes, [translation]) as span:
        refusal = _refusal(ledgers, claim, dry_run=False)
        span.set_attribute("gpufrac.outcome", "refused" if refusal else "approved")
        if refusal:
            span.set_attribute("gpufrac.reason", refusal)
            REFUSALS.inc()
            log.info("refused %s/%s: %s", claim.namespace, claim.name, refusal)
    return Verdict(refusal)


def _refusal(ledgers: Ledgers, claim: ClaimState, dry_run: bool) -> str | None:
    if claim.mixes:
        return (
            f"this claim would run two compute modes on {claim.node}/{claim.mixes}: "
            f"add the constraint distinctAttribute: {DRIVER}/uuid, or use a claim for each mode"
        )
    if conflict := ledgers.rehearse(claim) if dry_run else ledgers.approve(claim):
        return f"{claim.node}/{conflict.gpu} {conflict.reason}; {CONFLICT_ENDING}"
    return None
