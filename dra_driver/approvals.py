"""The mode guard's ledger: one Lease a node, which lists the allocations approved on its GPUs.

The controller writes it by compare-and-swap before an allocation commits. The node's plugin reads it, so
that a GPU shows its mode from the moment of allocation rather than from prepare.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from dra_driver.claims import ApiModel
from dra_driver.errors import GpufracError
from dra_driver.names import DRIVER, Mode, object_name

ANNOTATION = f"{DRIVER}/approvals"
FORMAT = 1


class NewerLedgerError(GpufracError):
    """The ledger is not damaged, so it must not be overwritten."""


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


class _Versioned(ApiModel):
    format: int = FORMAT


class Ledger(_Versioned):
    # By the claim's UID.
    claims: dict[str, Approval] = {}  # noqa: RUF012 - pydantic copies defaults

    def modes(self) -> dict[str, Mode]:
        """The mode of each GPU that has an approval."""
        return {gpu: mode for approval in self.claims.values() for gpu, mode in approval.gpus.items()}


def lease_name(node: str) -> str:
    return object_name(node, "modes")


def read_ledger(lease: Mapping[str, Any] | None) -> Ledger:
    """The ledger in `lease`; empty if there is none. Raises GpufracError if it cannot be read."""
    text = lease and (lease["metadata"].get("annotations") or {}).get(ANNOTATION)
    if not lease or not text:
        return Ledger()
    name = lease["metadata"]["name"]
    try:
        found = _Versioned.model_validate_json(text).format
        if found <= FORMAT:
            return Ledger.model_validate_json(text)
    except ValidationError as error:
        raise GpufracError(f"Lease {name} is damaged: the controller rebuilds it") from error
    raise NewerLedgerError(
        f"Lease {name} has format {found}, from a newer gpufrac: upgrade this one or, after a rollback, "
        "delete the Lease"
    )
