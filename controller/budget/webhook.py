"""Budgets as a part of the controller: a webhook on a claim's creation, and a check of its allocation.

The first makes a pod wait, with an event. The second is the last line, for a claim that turns out to cost
more than it was charged: its class was not seen to be ours, a larger GPU has joined, or it got a slot.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from prometheus_client import Counter, Gauge

from controller.budget.accounts import Accounts
from controller.budget.amounts import amounts_webhook
from controller.budget.gauges import Gauges
from controller.budget.ledgers import Ledgers
from controller.budget.pod_groups import group_name, group_reader
from controller.budget.requeue import Steer, Waker, template_reader
from controller.budget.rules import Allocation, ClaimState, Creation, Excess, Request, read_claim
from controller.budget.waiters import is_stuck, template_claims, turn_of, was_just_woken, why_unschedulable
from controller.cluster.match_conditions import LiveClasses, names_class
from controller.cluster.steering import Steering
from controller.cluster.withdrawal import owner_of
from controller.component import Chore, LastingRefusal, Part, Recorded, Shared
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from dra_driver.cel import cel_literal
from dra_driver.charges import BUDGET_ANNOTATION, Budget, Demand
from dra_driver.errors import GpufracError
from dra_driver.kube import PODS, Json, Kube
from dra_driver.sizes import format_size
from dra_driver.top_ups import read_top_up
from dra_driver.wording import comparable

log = logging.getLogger(__name__)

# Their names must fit one CEL expression. Beyond this, the webhook is called for every namespace.
MOST_NAMED = 1000

_BUDGET = Gauge("gpufrac_budget_memory_bytes", "A namespace's GPU memory budget.", ["namespace"])
_USED = Gauge(
    "gpufrac_budget_memory_used_bytes",
    "What a namespace's claims are charged against its budget.",
    ["namespace"],
)
_VALID = Gauge(
    "gpufrac_budget_valid",
    "0 while a namespace's budget cannot be read, and so counts as zero.",
    ["namespace"],
)
_REFUSALS = Counter(
    "gpufrac_budget_refusals", "Claims and allocations refused for a budget, retries included.", ["namespace"]
)


class Budgets:
    def __init__(
        self,
        kube: Kube,
        accounts: Accounts,
        ledgers: Ledgers,
        waker: Waker,
        steer: Steer,
        leading: Callable[[], bool] = lambda: True,
    ) -> None:
        self._kube = kube
        self._accounts = accounts
        self._ledgers = ledgers
        self._waker = waker
        self._steer = steer
        self._leading = leading
        # Each budget at the last tick.
        self._seen: dict[str, Budget] = {}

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
            Allocation(claim, top_up=read_top_up(review.object))
            if old
            else self._creation(namespace, review.object, claim)
        )
        if review.dry_run:
            excess = self._ledgers.draft(namespace).admit(request, budget.memory)
        elif excess := self._ledgers.approve(namespace, request, budget.memory):
            _REFUSALS.labels(namespace).inc()
            if isinstance(request, Creation) and request.waits and not (request.stuck or excess.behind):
                self._waker.note_refusal(namespace, excess.needed)
        elif isinstance(request, Allocation):
            return Recorded(undo=partial(self._undo, namespace, request))
        return LastingRefusal(refusal(namespace, budget, request, excess)) if excess else Verdict()

    def tick(self) -> None:
        """Raises GpufracError, after it has done all that it can."""
        self._accounts.follow_if_needed()
        budgets, failure = self._accounts.budgets.snapshot(), None
        for namespace in budgets.keys() | self._seen.keys() | self._waker.known():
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
            self._seen.pop(namespace, None)
            if self._leading():
                self._waker.look_soon(namespace)  # So that it is known, should this fail.
                self._waker.release(namespace, self._ledgers.draft(namespace), self._accounts.tariff())
            else:
                self._waker.forget(namespace)
            return
        if budget != self._seen.get(namespace):
            self._seen[namespace] = budget
            self._waker.look_soon(namespace)
        self._ledgers.tidy(namespace)
        draft = self._ledgers.draft(namespace)
        _BUDGET.labels(namespace).set(budget.memory)
        _USED.labels(namespace).set(draft.used)
        _VALID.labels(namespace).set(budget.problem is None)
        _REFUSALS.labels(namespace)
        if self._leading():
            self._waker.offer(namespace, budget.memory - draft.used, draft, self._accounts.tariff())
        else:
            self._waker.forget(namespace)

    def _scope(self) -> dict[str, str]:
        """A namespaceSelector cannot read an annotation, so the namespaces are named."""
        names = sorted({*self._accounts.budgets.snapshot(), *self._accounts.budgets.unreadable()})
        test = f"request.namespace in {cel_literal(names)}" if names else "false"
        return {"namespace-has-a-budget": test if len(names) <= MOST_NAMED else "true"}

    def _creation(self, namespace: str, claim: Json, state: ClaimState) -> Creation:
        """Raises GpufracError for a pod that has to wait until it is woken."""
        tariff, read_group = self._accounts.tariff(), group_reader(self._kube, namespace)
        # A claim that the scheduler makes for a resource name has a pod too, but no template.
        pods = (each for each in claim["metadata"].get("ownerReferences") or () if each["kind"] == "Pod")
        reference, owner = owner_of(claim) or next(pods, None), None
        if reference:
            name, is_pod = reference["name"], reference["kind"] == "Pod"
            owner = self._kube.find(PODS.path(namespace, name)) if is_pod else read_group(name)
        if not (reference and owner and owner["metadata"]["uid"] == reference["uid"]):
            return Creation(state, stuck=not tariff.counts(state.demand))
        if not owner_of(claim):
            return Creation(state, turn=turn_of(owner))
        read = template_reader(self._kube, namespace, self._steer)
        templates = template_claims(owner, read_group(group_name(owner)))
        others = {key: read(template) for key, template in templates.items() if key != state.key}
        siblings: dict[str, Demand] = {key: wanted for key, wanted in others.items() if wanted}
        stuck = is_stuck(owner) or not all(map(tariff.counts, [state.demand, *siblings.values()]))
        # Kubernetes asks again the moment that a claim is withdrawn, which would undo the taking of turns.
        if stuck and why_unschedulable(owner) and not was_just_woken(owner):
            raise GpufracError(
                "no node can take this pod at present, so for now it is not given any of the GPU memory "
                f"budget of namespace {namespace}: its PodScheduled condition says why there is no node"
            )
        return Creation(state, siblings, turn_of(owner), waits=None not in others.values(), stuck=stuck)


def refusal(namespace: str, budget: Budget, request: Request, excess: Excess) -> str:
    if budget.problem:
        return budget.problem
    raised = f"or have the namespace's {BUDGET_ANNOTATION} raised"
    if first := excess.behind:
        return (
            f"the GPU memory budget of namespace {namespace} is kept for {first.name}, which has priority "
            f"{first.priority} and is ahead of this claim: wait until that one is allocated, {raised}"
        )
    several = isinstance(request, Creation) and request.siblings
    subject = "this pod's claims need" if several else "this claim needs"
    subject = "this resize needs" if isinstance(request, Allocation) and request.top_up else subject
    needs = f"{subject} {format_size(excess.needed)}"
    state = "allocated" if isinstance(request, Allocation) and not excess.waiting else "in use"
    fix = "ask for less" if excess.needed > excess.budget else "wait for other claims to go"
    title, limit = f"over the GPU memory budget of namespace {namespace}", format_size(excess.budget)
    if excess.waiting and excess.used > excess.budget:
        allocated = format_size(excess.used - excess.waiting)
        return comparable(
            f"{title}: {needs}, {allocated} of {limit} is allocated, and other claims wait for more than the "
            f"rest: {fix}, {raised}"
        )
    waiting = f", {format_size(excess.waiting)} of it by claims that wait" if excess.waiting else ""
    return comparable(
        f"{title} by {format_size(excess.used + excess.needed - excess.budget)}: {needs}, and "
        f"{format_size(excess.used)} of {limit} is {state}{waiting}: {fix}, {raised}"
    )


def budgets(shared: Shared) -> Part:
    accounts = Accounts(shared.kube, shared.inventory, LiveClasses(shared.policy))
    ledgers = Ledgers(shared.kube, shared.settings.namespace, accounts)
    steer = Steering(shared.policy, shared.inventory).steered
    waker = Waker(shared.kube, steer, announce=ledgers.announce)
    keeper = Budgets(shared.kube, accounts, ledgers, waker, steer, shared.leader.leading)
    webhook = Webhook(
        name="budget-claims",
        kind=Kind.VALIDATING,
        rules=[Rule("resource.k8s.io", ["resourceclaims"])],
        conditions=keeper.creation_conditions,
        handler=keeper.review,
        side_effects=True,
    )
    return Part(
        webhooks=[webhook, amounts_webhook(accounts, shared.inventory)],
        watchers=[accounts.budgets, accounts.guarantees, ledgers.leases],
        chores=[Chore(keeper.tick, every_seconds=1), Chore(Gauges(accounts).tick, every_seconds=1)],
        allocation_checks=[keeper.review],
    )
