"""The metrics of guarantees, and of the memory that they and budgets are measured against."""

from collections.abc import Mapping

from prometheus_client import Gauge

from controller.budget.accounts import Accounts

_GUARANTEE = Gauge("gpufrac_guarantee_memory_bytes", "A namespace's GPU memory guarantee.", ["namespace"])
_VALID = Gauge("gpufrac_guarantee_valid", "0 while a namespace's guarantee cannot be read.", ["namespace"])
_ALLOCATED = Gauge(
    "gpufrac_namespace_memory_allocated_bytes",
    "The GPU memory allocated to a namespace that has a budget or a guarantee.",
    ["namespace"],
)


class Gauges:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._shown: dict[Gauge, set[str]] = {}

    def tick(self) -> None:
        guarantees = self._accounts.guarantees.snapshot()
        self._show(_GUARANTEE, {name: each.memory for name, each in guarantees.items() if not each.problem})
        self._show(_VALID, {name: each.problem is None for name, each in guarantees.items()})
        held = {
            name: self._accounts.allocated(name) for name in guarantees | self._accounts.budgets.snapshot()
        }
        self._show(_ALLOCATED, {name: memory for name, memory in held.items() if memory is not None})

    def _show(self, gauge: Gauge, values: Mapping[str, int]) -> None:
        for namespace in self._shown.get(gauge, set()) - values.keys():
            gauge.remove(namespace)
        for namespace, value in values.items():
            gauge.labels(namespace).set(value)
        self._shown[gauge] = set(values)
