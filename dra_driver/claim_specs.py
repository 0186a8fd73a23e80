"""The shape of a claim's spec as plain JSON, and the API's limits on it."""

from collections.abc import Iterator, Mapping
from typing import Any

from dra_driver.names import MEMORY
from dra_driver.sizes import MIB, parse_quantity, round_up_to_mib

# An allocation holds no more results.
MOST_DEVICES = 32


def requests_of(spec: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`spec` is a claim's, or a template's `spec.spec`."""
    return (spec.get("devices") or {}).get("requests") or []


def options_of(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Its `exactly`, or else its `firstAvailable`."""
    return [request["exactly"]] if request.get("exactly") else request.get("firstAvailable") or []


def all_options(spec: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for request in requests_of(spec):
        yield from options_of(request)


def selectors_of(holder: Mapping[str, Any]) -> tuple[str, ...]:
    """Of a class's spec, or of a request's option."""
    return tuple((each.get("cel") or {}).get("expression", "") for each in holder.get("selectors") or ())


def memory_of(option: Mapping[str, Any]) -> int | None:
    """As the scheduler rounds it. None, which stands for all of a device, if it is absent or unreadable."""
    try:
        return max(MIB, round_up_to_mib(parse_quantity(str(option["capacity"]["requests"][MEMORY]))))
    except (KeyError, TypeError, ValueError):
        return None
