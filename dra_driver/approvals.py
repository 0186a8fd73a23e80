"""The mode guard's ledger: one Lease a node, which lists the allocations approved on its GPUs.

The controller writes it by compare-and-swap before an allocation commits. The node's plugin reads it, so
that a GPU shows its mode from the moment of allocation rather than from prepare.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from dra_driver.claims import ApiModel
from dra_driver.leases import parse_ledger
from dra_driver.names import DRIVER, Mode, object_name
from dra_driver.top_ups import TopUp

ANNOTATION = f"{DRIVER}/approvals"
"""Written by the controller on the Lease `NODE-modes`: the allocations that it has approved on that node."""
FORMAT = 1
# Ends each refusal that is only about who else is on the GPU. The guard makes those checks last.
CONFLICT_ENDING = "the scheduler will look for another GPU"


class Attempt(ApiModel):
    """One request to allocate a claim. The fields mean what they do in Approval."""

    gpus: dict[str, Mode]
    time: float
    memory: dict[str, int]


class Approval(ApiModel):
    namespace: str
    name: str
    # By the GPU's name within the node.
    gpus: dict[str, Mode]
    time: float
    # The claim's resourceVersion when it was approved. The allocation can commit only on top of that one.
    version: str = ""
    # The bytes that it consumes of each GPU.
    memory: dict[str, int] = {}  # noqa: RUF012 - pydantic copies defaults
    # If it was approved for different choices, each of them. The fields above then cover them all.
    attempts: tuple[Attempt, ...] = ()
    # Set only once the claim has been seen allocated, since the node raises a limit on the strength of it.
    top_up: TopUp | None = Field(default=None, exclude_if=lambda value: value is None)


class Ledger(ApiModel):
    format: int = FORMAT
    # By the claim's UID.
    claims: dict[str, Approval] = {}  # noqa: RUF012 - pydantic copies defaults

    def modes(self) -> dict[str, Mode]:
        """The mode of each GPU that has an approval."""
        return {gpu: mode for approval in self.claims.values() for gpu, mode in approval.gpus.items()}


def lease_name(node: str) -> str:
    return object_name(node, "modes")


def read_ledger(lease: Mapping[str, Any] | None) -> Ledger:
    """The ledger in `lease`; empty if there is none. Raises GpufracError if it cannot be read."""
    if lease and (lease["metadata"].get("annotations") or {}).get(ANNOTATION):
        return parse_ledger(lease, ANNOTATION, Ledger)
    return Ledger()
