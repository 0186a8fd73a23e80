"""The plain terms of device selectors, which narrow the GPUs that a request could get.

This does not evaluate CEL. It reads selectors that only join terms with `&&`, and takes anything else to
match every GPU. So it may count too many, but not too few.
"""

import re
from collections.abc import Iterable
from typing import Protocol

from dra_driver.names import DRIVER, OFFER_ATTRIBUTE, Mode

_GPU = rf"""(?:\w+|device\.attributes\[["']{re.escape(DRIVER)}["']\])"""
_BINDING = re.compile(rf"cel\.bind\(\w+, ?{_GPU}, ?(.*)\)")
_EQUALS = re.compile(rf"""{_GPU}\.(tier|resourceName|productName) ?== ?["']([^"'\\]*)["']""")
_LACKS = re.compile(rf"!has\({_GPU}\.(resourceName|reserved)\)")
_OFFERS = re.compile(rf"{_GPU}\.({'|'.join(OFFER_ATTRIBUTE.values())})")
_PLAIN_DEVICE = re.compile(rf"!device\.allowMultipleAllocations|has\({_GPU}\.(?:slots|fallback)\)")
_OTHER_DRIVER = re.compile(rf"""device\.driver ?== ?["'](?!{re.escape(DRIVER)}["'])[^"'\\]*["']""")
_FIELD = {"tier": "tier", "resourceName": "resource_name", "productName": "product", "reserved": "reserved"}
_MODE = {name: mode for mode, name in OFFER_ATTRIBUTE.items()}


class Selectable(Protocol):
    @property
    def offers(self) -> frozenset[Mode]: ...
    @property
    def slots(self) -> int | None: ...


def terms_of(selectors: Iterable[str]) -> list[str]:
    """What must all hold, as far as it can be read."""
    return [term for selector in selectors for term in _terms(selector)]


def allows(term: str, gpu: Selectable) -> bool:
    """`gpu` is a PublishedGpu, or has the same fields."""
    if match := _EQUALS.fullmatch(term):
        return bool(getattr(gpu, _FIELD[match[1]]) == match[2])
    if match := _LACKS.fullmatch(term):
        return not getattr(gpu, _FIELD[match[1]])
    if match := _OFFERS.fullmatch(term):
        return _MODE[match[1]] in gpu.offers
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
    if binding := _BINDING.fullmatch(text):
        text = binding[1]
    terms = [term.strip() for term in text.split("&&")]
    grouped = any(term.count("(") != term.count(")") or term.count("[") != term.count("]") for term in terms)
    return [] if grouped or any(sign in text for sign in ("||", "?", "//")) else terms
