"""When it is a budget or a reserved tier that keeps a pod waiting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dra_driver.charges import BUDGET_ANNOTATION, read_wanted
from dra_driver.cluster.needs import Need, PodClaim
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.cluster.teams import Teams
from dra_driver.kube import Json
from dra_driver.names import DRIVER
from dra_driver.sizes import format_size
from dra_driver.waiting.reasons import Finding, Reason
from dra_driver.waiting.rollouts import deadlocked, staying_predecessors
from dra_driver.waiting.tiers import JOIN_TIER
from dra_driver.waiting.unschedulable import Waiter
from dra_driver.waiting.verdict import why_waiting
from gpufrac.output.teams import waiting_names

_RAISE = f"have the namespace's {BUDGET_ANNOTATION} raised"
# One webhook gives every refusal of an allocation, so they are told apart by their words.
_AT_ALLOCATION = {
    "GPU memory budget": (Reason.OVER_BUDGET, f"Ask for less, wait for other claims to go, or {_RAISE}."),
    "is reserved": (Reason.TIER_RESERVED, f"Create its claim again with a standard class, or {JOIN_TIER}."),
}


def over_budget(pod: Json, claims: Sequence[PodClaim], teams: Teams) -> Finding | None:
    """Worked out afresh, since the pod's event may be minutes old."""
    namespace = pod["metadata"]["namespace"]
    account = (teams.accounts or {}).get(namespace)
    specs = [{"devices": each.devices} for each in claims if each.devices and not each.claim]
    absent = [read_wanted(teams.steered(spec, namespace)) for spec in specs]
    if not (account and teams.tariff and (needed := sum(map(teams.tariff.charge, absent)))):
        return None
    if problem := account.budget.problem:
        fix = "Ask an administrator to do that. The pod then starts by itself."
        return Finding(Reason.OVER_BUDGET, f"Its claim cannot be created, because {problem}.", fix)
    budget, waiting = account.budget.memory, account.used - account.allocated
    if account.used + needed <= budget:
        return None
    needs, limit = f"it needs {format_size(needed)}", format_size(budget)
    if waiting and account.used > budget:
        message = (
            f"It is over the GPU memory budget of {namespace}: {needs}, {format_size(account.allocated)} of "
            f"{limit} is allocated, and more than the rest is asked by {waiting_names(account)}."
        )
    else:
        message = (
            f"It is {format_size(account.used + needed - budget)} over the GPU memory budget of {namespace}: "
            f"{needs}, and {format_size(account.used)} of {limit} is in use."
        )
        if waiting:
            message += (
                f" Of that, {format_size(waiting)} is kept for pending claims: {waiting_names(account)}."
            )
    wait = "" if needed > budget else " It starts by itself when there is room, in order of priority."
    return Finding(Reason.OVER_BUDGET, message, f"Ask for less, or {_RAISE}.{wait}")


def rollout_over_budget(
    pod: Json, claims: Sequence[PodClaim], snapshot: Snapshot, neighbours: Sequence[Pod]
) -> Finding | None:
    """For a pod that is over its budget: whether it is only its own predecessors that take that up."""
    own = next((each for each in neighbours if each.uid == pod["metadata"]["uid"]), None)
    if not (own and (old := staying_predecessors(own, neighbours))):
        return None
    shares = (share for gpu in snapshot.gpus for share in gpu.shares)
    freed = sum(share.memory or 0 for share in shares if share.pod_uids and old.issuperset(share.pod_uids))
    account = (snapshot.teams.accounts or {})[own.namespace]
    after = replace(snapshot.teams, accounts={own.namespace: replace(account, used=account.used - freed)})
    return None if over_budget(pod, claims, after) else deadlocked(own, len(old), "part of the budget")


def awaits_its_turn(failure: str) -> Finding | None:
    """Where `over_budget` finds nothing. `failure` is the last word on the creation of the claim."""
    if "GPU memory budget" not in failure:
        return None
    why = failure.rpartition("denied the request: ")[2]
    message = f"It is queued for the namespace's GPU memory budget. Its last refusal: {why}"
    return Finding(Reason.OVER_BUDGET, message, f"Wait for the pods ahead of it, or {_RAISE}.")


def refused_allocation(pod: Json) -> Iterator[Finding]:
    for condition in pod["status"].get("conditions", ()):
        why = condition.get("message", "").partition(f'"guard.{DRIVER}" denied the request: ')[2]
        for words, (reason, fix) in _AT_ALLOCATION.items():
            if words in why:
                yield Finding(reason, f"Its allocation is refused: {why}", fix)


def kept_off(pod: Json, needs: Sequence[Need], snapshot: Snapshot) -> Iterator[Finding]:
    """As it was released. `why_waiting` includes it."""
    findings = why_waiting(Waiter(pod, pod["metadata"]["namespace"], "", needs), snapshot, None)
    return (each for each in findings if each.reason is Reason.TIER_RESERVED)
