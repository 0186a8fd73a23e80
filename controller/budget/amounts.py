"""Checks a Namespace's budget, guarantee and idle timeout as they are set. Only such a write is sent here."""

from collections.abc import Mapping

from controller.budget.accounts import Accounts
from controller.cluster.gpus import Inventory
from controller.serving.review import Kind, Review, Rule, Verdict, Webhook
from dra_driver.cel import cel_literal
from dra_driver.charges import BUDGET_ANNOTATION, GUARANTEE_ANNOTATION, Budget, read_budget, read_guarantee
from dra_driver.cluster.idle_timeouts import IDLE_TIMEOUT_ANNOTATION, read_idle_timeout
from dra_driver.cluster.teams import above_budget, overpromised
from dra_driver.kube import Json

_TIMEOUT_SECONDS = 2
_ANNOTATIONS = (BUDGET_ANNOTATION, GUARANTEE_ANNOTATION, IDLE_TIMEOUT_ANNOTATION)

SETS_AN_AMOUNT = {
    "sets-an-amount": f"{cel_literal(list(_ANNOTATIONS))}.exists(key,"
    " object.metadata.?annotations[?key].hasValue() && (oldObject == null ||"
    " oldObject.metadata.?annotations[?key] != object.metadata.?annotations[?key]))"
}


def check_amounts(new: Json, old: Json | None, guarantees: Mapping[str, Budget], capacity: int) -> Verdict:
    """`guarantees` are the cluster's as they stand, and `capacity` is the memory of all its GPUs."""
    name, before = new["metadata"]["name"], _annotations(old)
    changed = {key for key in _ANNOTATIONS if _annotations(new).get(key) != before.get(key)}
    budget, guarantee = read_budget(new), read_guarantee(new)
    timeout = read_idle_timeout(new)
    if timeout and timeout.problem and IDLE_TIMEOUT_ANNOTATION in changed:
        return Verdict(timeout.problem)
    warnings = []
    if budget and BUDGET_ANNOTATION in changed:
        # Not refused, because a manifest with such a budget has always been accepted.
        closed = budget.problem and f"No new pod gets a GPU, because {budget.problem}"
        warnings += [closed, budget.warning]
    if guarantee and GUARANTEE_ANNOTATION in changed:
        if guarantee.problem:
            return Verdict(guarantee.problem)
        warnings += [guarantee.warning, overpromised({**guarantees, name: guarantee}, capacity)]
    if changed:
        warnings.append(above_budget(name, guarantee, budget))
    return Verdict(warnings=[each for each in warnings if each])


def _annotations(namespace: Json | None) -> Mapping[str, str]:
    return (namespace["metadata"].get("annotations") or {}) if namespace else {}


def amounts_webhook(accounts: Accounts, inventory: Inventory) -> Webhook:
    def review(review: Review) -> Verdict:
        capacity = sum(gpu.memory for gpu in inventory.watcher.snapshot().values())
        return check_amounts(review.object, review.old_object, accounts.guarantees.snapshot(), capacity)

    return Webhook(
        name="namespaces",
        kind=Kind.VALIDATING,
        rules=[Rule("", ["namespaces"], ["CREATE", "UPDATE"])],
        conditions=SETS_AN_AMOUNT.copy,
        handler=review,
        # A value that cannot be read is safe wherever it is used, so no Namespace waits for the controller.
        overrides={"failurePolicy": "Ignore", "timeoutSeconds": _TIMEOUT_SECONDS},
    )
