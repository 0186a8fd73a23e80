"""Budgets as a part of the controller: a webhook on a claim's creation, and a check of its allocation.

The first makes a pod wait, with an event. The second is the last line, for a claim that turns out to cost
more than it was charged: its class was not seen to be ours, a larger GPU has joined, or it got a slot.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from prometheus_client import Counter, Gauge

from controller.budget.accounts import Accounts
from controller.budget.ledgers import Ledgers
from controller.budget.pod_groups import group_name, group_reader
from controller.budget.requeue import Steer, Waker, missing_claims, template_reader
from controller.budget.rules import Allocation, Creation, Excess, Request, owner_of, read_claim
from controller.cluster.match_conditions import LiveClasses, names_class
from controller.cluster.steering import Steering
from controller.component import Chore, LastingRefusal, Part, Recorded, Shared
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from dra_driver.cel import cel_literal
from dra_driver.charges import BUDGET_ANNOTATION, Budget, Demand
from dra_driver.errors import GpufracError
from dra_driver.kube import PODS, Json, Kube
from dra_driver.sizes import format_size

log = logging.getLogger(__name__)

# Their names must fit one CEL expression. Beyond this, the webhook is called for every namespace.
MOST_NAMED = 1000

_BUDGET = Gauge("gpufrac_budget_memory_bytes", "A namespace's GPU memory budget.", ["namespace"])
_USED = Gauge("gpufrac_budget_memory_used_bytes", "What its claims are charged against it.", ["namespace"])
_VALID = Gauge("gpufrac_budget_valid", "0 while its budget cannot be read.", ["namespace"])
_REFUSALS = Counter("gpufrac_budget_refusals", "Claims and allocations refused for a budget.", ["namespace"])


class Budgets:
    def __init__(self, kube: Kube, accounts: Accounts, ledgers: Ledgers, waker: Waker, steer: Steer) -> None:
        self._kube = kube
        self._accounts = accounts
        self._ledgers = ledgers
        self._waker = waker
        self._steer = steer

    def creation_conditions(self) -> Mapping[str, str]:
        return self._scope() | {"names-our-class": names_class(self._accounts.classes())}

    def review(self, review: Review) -> Verdict:
        namespace, old = review.namespace, review.old_object
        if namespace in self._accounts.budgets.unreadable():
            return Verdict(
                f"gpufrac cannot read the budget of namespace {namespace}: see its controller's log"
            )
        if (budget := self._accounts.budgets.get(namespace)) is None:
            return Verdict()
        # The old object's metadata, for the version on top of which an allocation would commit.
        claim = read_claim(review.object | {"metadata": (old or review.object)["metadata"]})
        if not self._accounts.tariff().charge(claim.demand):
            return Verdict()
        request: Request = (
            Allocation(claim) if old else Creation(claim, self._siblings(namespace, review.object))
        )
        if review.dry_run:
            excess = self._ledgers.draft(namespace).admit(request, budget.memory)
        elif excess := self._ledgers.approve(namespace, request, budget.memory):
            _REFUSALS.labels(namespace).inc()
            if not old and owner_of(review.object):
                self._waker.note_refusal(namespace, excess.needed)
        elif isinstance(request, Allocation):
            return Recorded(undo=partial(self._undo, namespace, request))
        return LastingRefusal(refusal(namespace, budget, request, excess)) if excess else Verdict()

    def tick(self) -> None:
        """Raises GpufracError, after it has done all that it can."""
        self._accounts.follow_if_needed()
        budgets, failure = self._accounts.budgets.snapshot(), None
        for namespace in budgets.keys() | self._waker.known():
            try:
                self._look_after(namespace, budgets.get(namespace))
            except GpufracError as error:  # One namespace's trouble must not keep the others waiting.
                failure = error
        self._ledgers.sweep()
        if failure:
            raise failure

    def _undo(self, namespace: str, refused: Allocation) -> None:
        try:
            self._ledgers.amend(namespace, lambda draft: draft.undo(refused))
        except GpufracError as error:
            log.warning(
                "a refused allocation holds some of the budget of %s for a minute: %s", namespace, error
            )

    def _look_after(self, namespace: str, budget: Budget | None) -> None:
        if budget is None:
            for metric in (_BUDGET, _USED, _VALID, _REFUSALS):
                with suppress(KeyError):
                    metric.remove(namespace)
            self._waker.release(namespace, self._ledgers.draft(namespace), self._accounts.tariff())
            return
        self._ledgers.tidy(namespace)
        draft = self._ledgers.draft(namespace)
        _BUDGET.labels(namespace).set(budget.memory)
        _USED.labels(namespace).set(draft.used)
        _VALID.labels(namespace).set(budget.problem is None)
        _REFUSALS.labels(namespace)
        self._waker.offer(namespace, budget.memory - draft.used, draft, self._accounts.tariff())

    def _scope(self) -> dict[str, str]:
        """A namespaceSelector cannot read an annotation, so the namespaces are named."""
        names = sorted({*self._accounts.budgets.snapshot(), *self._accounts.budgets.unreadable()})
        test = f"request.namespace in {cel_literal(names)}" if names else "false"
        return {"namespace-has-a-budget": test if len(names) <= MOST_NAMED else "true"}

    def _siblings(self, namespace: str, claim: Json) -> dict[str, Demand]:
        if not (reference := owner_of(claim)):
            return {}
        name, read_group = reference["name"], group_reader(self._kube, namespace)
        owner = (
            self._kube.find(PODS.path(namespace, name)) if reference["kind"] == "Pod" else read_group(name)
        )
        if not owner or owner["metadata"]["uid"] != reference["uid"]:
            return {}
        missing = missing_claims(owner, read_group(group_name(owner)))
        own_key, read = read_claim(claim).key, template_reader(self._kube, namespace, self._steer)
        others = {key: read(template) for key, template in missing.items() if key != own_key}
        return {key: wanted for key, wanted in others.items() if wanted}


def refusal(namespace: str, budget: Budget, request: Request, excess: Excess) -> str:
    if budget.problem:
        return budget.problem
    several = isinstance(request, Creation) and request.siblings
    subject = "this pod's claims need" if several else "this claim needs"
    state = "allocated" if isinstance(request, Allocation) else "in use"
    fix = "ask for less" if excess.needed > excess.budget else "wait for other claims to go"
    return (
        f"over the GPU memory budget of namespace {namespace} by "
        f"{format_size(excess.used + excess.needed - excess.budget)}: {subject} "
        f"{format_size(excess.needed)}, and {format_size(excess.used)} of {format_size(excess.budget)} "
        f"is {state}: {fix}, or have the namespace's {BUDGET_ANNOTATION} raised"
    )


def budgets(shared: Shared) -> Part:
    accounts = Accounts(shared.kube, shared.inventory, LiveClasses(shared.policy))
    ledgers = Ledgers(shared.kube, shared.settings.namespace, accounts)
    steer = Steering(shared.policy, shared.inventory).steered
    keeper = Budgets(shared.kube, accounts, ledgers, Waker(shared.kube, steer), steer)
    webhook = Webhook(
        name="budget-claims",
        kind=Kind.VALIDATING,
        rules=[Rule("resource.k8s.io", ["resourceclaims"])],
        conditions=keeper.creation_conditions,
        handler=keeper.review,
        side_effects=True,
    )
    return Part(
        webhooks=[webhook],
        watchers=[accounts.budgets, ledgers.leases],
        chores=[Chore(keeper.tick, every_seconds=1)],
        allocation_checks=[keeper.review],
    )
