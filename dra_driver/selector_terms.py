"""The plain terms of device selectors, which narrow the GPUs that a request could get.

This does not evaluate CEL. It reads selectors that only join terms with `&&`, and the one that fences off
reserved tiers, and takes anything else to match every GPU. So it may count too many, but not too few.
"""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Protocol

from dra_driver.names import DRIVER, MEMORY, OFFER_ATTRIBUTE, Mode
from dra_driver.sizes import parse_quantity

_GPU = rf"""(?:\w+|device\.attributes\[["']{re.escape(DRIVER)}["']\])"""
_BINDING = re.compile(rf"cel\.bind\(\w+, ?{_GPU}, ?(.*)\)")
_EQUALS = re.compile(rf"""{_GPU}\.(tier|resourceName|productName) ?== ?["']([^"'\\]*)["']""")
_LACKS = re.compile(rf"!has\({_GPU}\.(resourceName|reserved|slots)\)")
_OFFERS = re.compile(rf"{_GPU}\.({'|'.join(OFFER_ATTRIBUTE.values())})")
_PLAIN_DEVICE = re.compile(rf"!device\.allowMultipleAllocations|has\({_GPU}\.(?:slots|fallback)\)")
_OTHER_DRIVER = re.compile(rf"""device\.driver ?== ?["'](?!{re.escape(DRIVER)}["'])[^"'\\]*["']""")
_SIGNS: dict[str, Callable[[int, int], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_SIGN = f" ?({'|'.join(_SIGNS)}) ?"
_SLOT_COUNT = re.compile(rf"{_GPU}\.slots{_SIGN}([0-9]{{1,18}})")
# Only whole numbers of bytes, which parse_quantity does not round.
_DEVICE_MEMORY = re.compile(
    rf"""device\.capacity\[["']{re.escape(DRIVER)}["']\]\.{MEMORY}"""
    rf"""\.compareTo\(quantity\(["']([0-9]{{1,18}}(?:[KMGT]i|[kMGT])?)["']\)\){_SIGN}0"""
)
# What keeps an administrator's own class off the tiers of other namespaces.
_FENCE = re.compile(rf"""!has\({_GPU}\.reserved\) \|\| {_GPU}\.tier in \[((?:"[\w-]+"(?:, "[\w-]+")*)?)\]""")
_FIELD = {"resourceName": "resource_name", "productName": "product"}
_MODE = {name: mode for mode, name in OFFER_ATTRIBUTE.items()}


class Selectable(Protocol):
    @property
    def offers(self) -> frozenset[Mode]: ...
    @property
    def slots(self) -> int | None: ...
    @property
    def memory(self) -> int: ...
    @property
    def tier(self) -> str: ...
    @property
    def reserved(self) -> bool: ...


def terms_of(selectors: Iterable[str]) -> list[str]:
    """What must all hold, as far as it can be read."""
    return [term for selector in selectors for term in _terms(selector)]


def allows(term: str, gpu: Selectable) -> bool:
    """`gpu` is a PublishedGpu, or has the same fields."""
    if match := _EQUALS.fullmatch(term):
        return bool(getattr(gpu, _FIELD.get(match[1], match[1])) == match[2])
    if match := _LACKS.fullmatch(term):
        return not getattr(gpu, _FIELD.get(match[1], match[1]))
    if match := _OFFERS.fullmatch(term):
        return _MODE[match[1]] in gpu.offers
    if match := _SLOT_COUNT.fullmatch(term):
        return gpu.slots is not None and _SIGNS[match[1]](gpu.slots, int(match[2]))
    if match := _DEVICE_MEMORY.fullmatch(term):
        return _SIGNS[match[2]](gpu.memory // (gpu.slots or 1), parse_quantity(match[1]))
    if match := _FENCE.fullmatch(term):
        return not gpu.reserved or f'"{gpu.tier}"' in match[1]
    return bool(gpu.slots) or not _PLAIN_DEVICE.fullmatch(term)


def means_slots(term: str) -> bool:
    """Whether only fixed slots can meet it. Only they have a resourceName."""
    match = _EQUALS.fullmatch(term)
    return match[1] == "resourceName" if match else bool(_PLAIN_DEVICE.fullmatch(term))


def means_another_driver(term: str) -> bool:
    return bool(_OTHER_DRIVER.fullmatch(term))


def leaves_out_reserved(term: str) -> bool:
    match = _LACKS.fullmatch(term)
    return bool(match and match[1] == "reserved")


def _terms(selector: str) -> list[str]:
    text = " ".join(selector.split())
    if _FENCE.fullmatch(text):
        return [text]
    if binding := _BINDING.fullmatch(text):
        text = binding[1]
    terms = [term.strip() for term in text.split("&&")]
    grouped = any(term.count("(") != term.count(")") or term.count("[") != term.count("]") for term in terms)
    return [] if grouped or any(sign in text for sign in ("||", "?", "//")) else terms
