"""Where reserved tiers send a namespace's claims, which decides what they cost and whether they are valid."""

from controller.cluster.gpus import Inventory
from controller.cluster.match_conditions import LiveClasses
from controller.cluster.policy import PolicyKeeper
from dra_driver.kube import Json
from dra_driver.reservations import Reservations, steer


class Steering:
    """Safe to use from any thread."""

    def __init__(self, policy: PolicyKeeper, inventory: Inventory) -> None:
        self._policy = policy
        self._inventory = inventory
        self._classes = LiveClasses(policy)

    def steered(self, spec: Json, namespace: str) -> Json:
        """The spec of a claim that is created with `spec` now."""
        return steer(spec, namespace, self._reservations(), self._classes()) if self._in_force() else spec

    def _reservations(self) -> Reservations:
        return Reservations(self._policy.reservations(), self._inventory.kinds)

    def _in_force(self) -> bool:
        """GPUs count too: if the controller lacks the nodes' policy, they are kept from everyone."""
        return bool(self._policy.reservations()) or any(gpu.reserved for gpu in self._inventory.kinds)
