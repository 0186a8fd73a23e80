"""Which kinds of GPU a request could land on.

This does not evaluate CEL. It reads the few plain terms that narrow the choice, in selectors that only join
terms with `&&`, and takes anything else to match every GPU. So it may count too many, but not too few.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from controller.inventory import GpuKind
from dra_driver.names import DRIVER, Mode

_GPU = rf"""(?:\w+|device\.attributes\[["']{re.escape(DRIVER)}["']\])"""
_BINDING = re.compile(rf"cel\.bind\(\w+, ?{_GPU}, ?(.*)\)")
_EQUALS = re.compile(rf"""{_GPU}\.(tier|resourceName|productName) ?== ?["']([^"'\\]*)["']""")
_UNRESERVED = re.compile(rf"!has\({_GPU}\.resourceName\)")
_PLAIN_DEVICE = re.compile(rf"!device\.allowMultipleAllocations|has\({_GPU}\.(?:slots|fallback)\)")
_FIELD = {"tier": "tier", "resourceName": "resource_name", "productName": "product"}


@dataclass(frozen=True)
class Reach:
    kinds: tuple[GpuKind, ...]
    # Whether it is certain to get plain slots, to which the scheduler's faults with shares do not apply.
    slots_only: bool

    @property
    def shareable(self) -> list[GpuKind]:
        return [kind for kind in self.kinds if kind.slots is None]


def reach(mode: Mode, selectors: Iterable[str], gpus: Iterable[GpuKind]) -> Reach:
    kinds = [kind for kind in gpus if mode in kind.offers]
    plain = False
    for term in (term for selector in selectors for term in _terms(selector)):
        if match := _EQUALS.fullmatch(term):
            kinds = [kind for kind in kinds if getattr(kind, _FIELD[match[1]]) == match[2]]
            plain |= match[1] == "resourceName"  # Only slots have one.
        elif _UNRESERVED.fullmatch(term):
            kinds = [kind for kind in kinds if kind.resource_name is None]
        elif _PLAIN_DEVICE.fullmatch(term):
            kinds, plain = [kind for kind in kinds if kind.slots], True
    kinds.sort(key=lambda kind: (kind.memory, kind.product))
    return Reach(tuple(kinds), plain or (bool(kinds) and all(kind.slots for kind in kinds)))


def _terms(selector: str) -> list[str]:
    text = " ".join(selector.split())
    if binding := _BINDING.fullmatch(text):
        text = binding[1]
    terms = [term.strip() for term in text.split("&&")]
    grouped = any(term.count("(") != term.count(")") or term.count("[") != term.count("]") for term in terms)
    return [] if grouped or any(sign in text for sign in ("||", "?", "//")) else terms
