"""The one reader of who holds what: the guard, budgets, `status` and prepare all read allocations here.

Claims are read without pydantic, because there may be 10,000 of them. What cannot be used reads as None,
never as a guess, and each caller decides what is safe for it.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from dra_driver.fraction_config import ConfigError, FractionConfig, RequestConfig, combine, parse_config
from dra_driver.names import DRIVER, MEMORY, Mode, gpu_of_pool, pool_name
from dra_driver.sizes import parse_quantity

_Json = Mapping[str, Any]

# In a hold's allocation. The scheduler marks whatever a tenant writes as FromClaim.
HOLD_MARK = {"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": {"kind": "Hold"}}}
# Likewise, in that of a top-up.
TOP_UP_KIND = "TopUp"


class Grant:
    """One of an allocation's results that is a device of this driver, or a share of one."""

    __slots__ = ("_allocation", "admin_access", "amount", "device", "pool", "request", "share_id")

    def __init__(self, result: _Json, allocation: _Json) -> None:
        self._allocation = allocation
        # The controller keeps these of every claim.
        self.request = sys.intern(result.get("request", ""))
        self.pool = sys.intern(result["pool"])
        self.device = sys.intern(result.get("device", ""))
        self.share_id: str | None = result.get("shareID")
        self.admin_access = bool(result.get("adminAccess"))
        # The memory as the scheduler wrote it. None for a slot, whose size only the slice tells.
        self.amount: str | None = (result.get("consumedCapacity") or {}).get(MEMORY)

    @property
    def gpu(self) -> str:
        return gpu_of_pool(self.pool)

    @property
    def top_request(self) -> str:
        """The name that a container refers to: without the `firstAvailable` subrequest."""
        return self.request.partition("/")[0]

    @property
    def node(self) -> str:
        """The pool holds the node's name too, but shortened if it is very long."""
        node = node_of(self._allocation)
        return node if node and pool_name(node, self.gpu) == self.pool else self.pool.partition("/")[0]

    @property
    def memory(self) -> int | None:
        """None unless `amount` is above zero: before 1.37 a huge request wraps to a negative amount."""
        return _positive(self.amount)

    @property
    def mode(self) -> Mode | None:
        """None if its config is bad. Prepare refuses it then, so it gives its GPU no mode."""
        try:
            return self.config().mode
        except ConfigError:
            return None

    def config(self) -> RequestConfig:
        """Raises ConfigError."""
        return config_of(self._allocation, self.request)


def read_grants(allocation: _Json, *, admin_access: bool = False) -> list[Grant]:
    """Admin access holds nothing, so it is left out unless it is asked for. A hold is nobody's share."""
    if is_hold(allocation):
        return []
    return [
        Grant(result, allocation)
        for result in (allocation.get("devices") or {}).get("results") or ()
        if result["driver"] == DRIVER and (admin_access or not result.get("adminAccess"))
    ]


def is_hold(allocation: _Json) -> bool:
    """See `cluster.holds`."""
    return HOLD_MARK in ((allocation.get("devices") or {}).get("config") or ())


def top_up_parameters(allocation: _Json) -> _Json | None:
    """See `top_ups`."""
    for entry in (allocation.get("devices") or {}).get("config") or ():
        if (
            entry.get("source") == "FromClass"
            and (opaque := entry.get("opaque") or {}).get("driver") == DRIVER
        ):
            parameters = opaque.get("parameters")
            return (
                parameters if isinstance(parameters, dict) and parameters.get("kind") == TOP_UP_KIND else None
            )
    return None


def allocation_of(claim: _Json) -> _Json:
    """Empty if the claim is not allocated."""
    return (claim.get("status") or {}).get("allocation") or {}


def node_of(allocation: _Json) -> str | None:
    """The node that an allocation is tied to, as it is whenever it holds one of our devices."""
    for term in (allocation.get("nodeSelector") or {}).get("nodeSelectorTerms") or ():
        for field in term.get("matchFields") or ():
            if field["key"] == "metadata.name" and field["operator"] == "In":
                return sys.intern(field["values"][0])
    return None


def covers(requests: Sequence[str] | None, request: str) -> bool:
    """Whether the `requests` of a config entry or of a constraint take in `request`."""
    return not requests or request in requests or request.partition("/")[0] in requests


def parameters_for(request: str, config: Sequence[_Json]) -> Iterator[tuple[bool, Any]]:
    """This driver's parameters that apply to `request`, each after whether they came from the class."""
    for entry in config:
        opaque = entry.get("opaque") or {}
        if opaque.get("driver") == DRIVER and covers(entry.get("requests"), request):
            yield entry.get("source") == "FromClass", opaque.get("parameters")


def config_of(allocation: _Json, request: str) -> RequestConfig:
    """Raises ConfigError."""
    if top_up := top_up_parameters(allocation):
        return RequestConfig(Mode(top_up["mode"]), FractionConfig(), FractionConfig())
    entries = list(parameters_for(request, (allocation.get("devices") or {}).get("config") or ()))
    try:
        # Parameters that cannot be a key are no flat mapping, and `_combine` says what is wrong with them.
        with suppress(TypeError, AttributeError):
            return _combine_flat(
                tuple((of_class, *((k, v, type(v)) for k, v in each.items())) for of_class, each in entries)
            )
        return _combine(entries)
    except ConfigError as error:
        raise ConfigError(f"request {request}: {error}") from None


def _combine(entries: Sequence[tuple[bool, Any]]) -> RequestConfig:
    return combine(
        [parse_config(parameters) for of_class, parameters in entries if of_class],
        [parse_config(parameters) for of_class, parameters in entries if not of_class],
    )


@lru_cache(maxsize=256)  # Checking is slow, and a cluster has few different configs.
def _combine_flat(entries: tuple[tuple[Any, ...], ...]) -> RequestConfig:
    """Each value comes with its type, because Python takes true for 1."""
    return _combine([(of_class, {k: v for k, v, _ in fields}) for of_class, *fields in entries])


@lru_cache(maxsize=256)
def _positive(amount: object) -> int | None:
    try:
        size = parse_quantity(str(amount))
    except ValueError:
        return None
    return size if size > 0 else None
