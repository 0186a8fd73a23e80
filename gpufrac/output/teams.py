"""Budgets and reserved tiers, as `status` shows them."""

from collections.abc import Iterator

from dra_driver.cluster.teams import Account, Teams
from dra_driver.kube import Json
from gpufrac.output.wording import short_size, some


def describe_teams(teams: Teams, namespace: str | None) -> Iterator[str]:
    """With `namespace`, only its budget."""
    for tier, namespaces in sorted(teams.reservations.items()):
        yield f"Tier {tier} is reserved for {some(sorted(namespaces))}."
    for name, account in _chosen(teams, namespace):
        if account.budget.problem:
            yield f"No new claims, because {account.budget.problem}."
        else:
            used, budget = short_size(account.used), short_size(account.budget.memory)
            yield f"Budget of {name}: {used} of {budget} in use."
        if account.budget.warning:
            yield f"Check the budget of {name}. {account.budget.warning}."


def teams_json(teams: Teams, namespace: str | None) -> Json:
    budgets = [
        {
            "namespace": name,
            "budgetBytes": account.budget.memory,
            "usedBytes": account.used,
            "problem": account.budget.problem,
        }
        for name, account in _chosen(teams, namespace)
    ]
    return {
        "budgets": None if teams.accounts is None else budgets,
        "reservedTiers": {tier: sorted(names) for tier, names in sorted(teams.reservations.items())},
    }


def _chosen(teams: Teams, namespace: str | None) -> list[tuple[str, Account]]:
    return [(name, account) for name, account in (teams.accounts or {}).items() if namespace in (None, name)]
