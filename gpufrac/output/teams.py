"""Budgets, guarantees, idle timeouts and reserved tiers, as `status` shows them."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from dra_driver.charges import Budget
from dra_driver.cluster.teams import Account, Teams, above_budget, overpromised
from dra_driver.durations import format_duration
from dra_driver.kube import Json
from dra_driver.wording import short_size, some

T = TypeVar("T")


def describe_teams(teams: Teams, namespace: str | None) -> Iterator[str]:
    """With `namespace`, only its budget and guarantee."""
    for tier, namespaces in sorted(teams.reservations.items()):
        yield f"Tier {tier} is reserved for {some(sorted(namespaces))}."
    for name, account in _chosen(teams.accounts, namespace):
        if account.budget.problem:
            yield f"No new claims, because {account.budget.problem}."
        else:
            yield " ".join(_describe_account(name, account))
        if account.budget.warning:
            yield f"Check the budget of {name}. {account.budget.warning}."
    for name, guarantee in _chosen(teams.guarantees, namespace):
        held, borrowed = teams.allocated.get(name, 0), _borrowed(teams, name, guarantee)
        if borrowed is None:
            yield f"No GPU memory is reclaimed for {name} or from it, because {guarantee.problem}."
        else:
            part = short_size(borrowed, up=True) if borrowed else "none"
            size = short_size(guarantee.memory)
            yield f"Guarantee of {name}: {size}. It holds {short_size(held)}, of which {part} is borrowed."
    for name, timeout in _chosen(teams.idle_timeouts, namespace):
        if timeout.seconds:
            yield f"Idle timeout of {name}: {format_duration(timeout.seconds)}."
        else:
            yield f"Only pods' own idle timeouts count in {name}, because {timeout.problem}."
    yield from _warnings(teams, namespace)


def _describe_account(name: str, account: Account) -> Iterator[str]:
    budget, allocated = account.budget.memory, account.allocated
    if allocated > budget:
        held, over = short_size(allocated), short_size(allocated - budget, up=True)
        yield f"Budget of {name}: {short_size(budget)}. It holds {held}, which is {over} more."
    else:
        yield f"Budget of {name}: {short_size(allocated)} of {short_size(budget)} in use."
    if waiting := account.used - allocated:
        if account.used <= budget:
            yield f"Another {short_size(waiting)} is kept for pending claims: {waiting_names(account)}."
        else:
            yield f"Waiting for more than it has left: {waiting_names(account)}."
    if account.set_aside:
        yield f"Waiting, but set aside and not counted: {waiting_names(account, counted=False)}."


def waiting_names(account: Account, *, counted: bool = True) -> str:
    """The largest first."""
    claims = sorted((each for each in account.waiting if each.counted is counted), key=lambda c: -c.memory)
    return some(f"pod {each.pod}" if each.pod else f"claim {each.name}" for each in claims)


def _borrowed(teams: Teams, name: str, guarantee: Budget) -> int | None:
    return None if guarantee.problem else max(0, teams.allocated.get(name, 0) - guarantee.memory)


def _warnings(teams: Teams, namespace: str | None) -> Iterator[str]:
    for name, guarantee in _chosen(teams.guarantees, namespace):
        if guarantee.warning:
            yield f"Check the guarantee of {name}. {guarantee.warning}."
        account = (teams.accounts or {}).get(name)
        if warning := above_budget(name, guarantee, account.budget if account else None):
            yield warning
    if warning := overpromised(teams.guarantees, teams.capacity):
        yield warning


def teams_json(teams: Teams, namespace: str | None) -> Json:
    budgets = [
        {
            "namespace": name,
            "budgetBytes": account.budget.memory,
            "usedBytes": account.used,
            "allocatedBytes": account.allocated,
            "waitingBytes": account.used - account.allocated,
            "setAsideBytes": account.set_aside,
            "waiting": [
                {"claim": each.name, "pod": each.pod, "memoryBytes": each.memory, "counted": each.counted}
                for each in account.waiting
            ],
            "problem": account.budget.problem,
        }
        for name, account in _chosen(teams.accounts, namespace)
    ]
    guarantees = [
        {
            "namespace": name,
            "guaranteeBytes": None if guarantee.problem else guarantee.memory,
            "allocatedBytes": teams.allocated.get(name, 0),
            "borrowedBytes": _borrowed(teams, name, guarantee),
            "problem": guarantee.problem,
        }
        for name, guarantee in _chosen(teams.guarantees, namespace)
    ]
    return {
        "budgets": None if teams.accounts is None else budgets,
        "guarantees": None if teams.accounts is None else guarantees,
        "guaranteeWarnings": list(_warnings(teams, namespace)),
        "idleTimeouts": [
            {"namespace": name, "seconds": each.seconds, "problem": each.problem}
            for name, each in _chosen(teams.idle_timeouts, namespace)
        ],
        "reservedTiers": {tier: sorted(names) for tier, names in sorted(teams.reservations.items())},
    }


def _chosen(by_namespace: Mapping[str, T] | None, namespace: str | None) -> list[tuple[str, T]]:
    return [(name, each) for name, each in (by_namespace or {}).items() if namespace in (None, name)]
