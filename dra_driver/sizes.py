"""Sizes and portions in exact arithmetic. A size is a whole number of bytes everywhere.

`parse_size` reads what a person wrote, and `parse_quantity` what has passed through the API server.
"""

import math
import re
from fractions import Fraction
from functools import lru_cache

MIB = 1 << 20
GIB = 1 << 30
# Far above any GPU, and far below where the scheduler's arithmetic wraps.
LARGEST_SIZE = 16 * 1024 * GIB
# Roughly what a CUDA context takes before the program has allocated anything.
CONTEXT_SIZE = 512 * MIB

_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
# Three digits of exponent keep a text like 1e999999999 from being expanded.
_EXPONENT = r"[eE][+-]?[0-9]{1,3}"
_QUANTITY = re.compile(rf"({_NUMBER}(?:{_EXPONENT}$)?)([KMGTPE]i|[numkMGTPE]|)")
_DECIMAL = re.compile(rf"{_NUMBER}(?:{_EXPONENT})?")
_LONGEST_TEXT = 64
_MULTIPLIERS: dict[str, Fraction] = {
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate([*"num", "", *"kMGTPE"], start=-3)},
}


def parse_size(text: str) -> int:
    """The bytes, rounded up, in a quantity or in the likes of `2 gi` and `2GiB`. Raises ValueError."""
    return parse_quantity(_as_quantity(text))


def has_unit(text: str) -> bool:
    """Whether a size ends in a unit of a thousand bytes or more."""
    return _as_quantity(text).endswith(("i", *"kMGTPE"))


def ambiguity_of(text: str) -> str | None:
    """A warning for a bare number of bytes that the annotation gpu-memory would take for MiB."""
    number = _as_quantity(text)
    if re.fullmatch("[0-9]{1,20}", number) and 0 < int(number) * MIB <= LARGEST_SIZE:
        return f"{number} has no unit, so it counts bytes: for MiB, write {number}Mi"
    return None


def _as_quantity(text: str) -> str:
    compact = "".join(text.lstrip("\ufeff").split())
    # Only binary units can be in any case: 1m is not 1M, and 1GB could be either 1G or 1Gi.
    if compact.lower().endswith(("i", "ib")):
        compact = compact.lower().removesuffix("b")
        return compact[:-2] + compact[-2:].title()
    return compact


def parse_quantity(text: str) -> int:
    """The bytes in a Kubernetes quantity, rounded up. Raises ValueError."""
    return math.ceil(parse_exact_quantity(text))


def parse_exact_quantity(text: str) -> Fraction:
    """Raises ValueError."""
    text = text.strip()
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST_TEXT else None
    if match is None:
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not a quantity: write it like 40Gi or 1500Mi")
    return _bytes_in(match[1], match[2])


@lru_cache(maxsize=256)  # Exact arithmetic is slow, and a cluster has few different amounts.
def _bytes_in(number: str, suffix: str) -> Fraction:
    return Fraction(number) * _MULTIPLIERS[suffix]


def parse_decimal(text: str) -> Fraction:
    """The exact value of a decimal number such as 0.25 or 15e-2. Raises ValueError."""
    text = text.strip()
    if len(text) > _LONGEST_TEXT or not _DECIMAL.fullmatch(text):
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not a decimal number: write it like 0.25")
    return Fraction(text)


def round_up_to_mib(size: int) -> int:
    return -(-size // MIB) * MIB


def portion_of(portion: Fraction, capacity: int) -> int:
    """`portion` of `capacity`, rounded down to whole MiB so that portions adding up to 1 always fit."""
    return math.floor(portion * capacity / MIB) * MIB


def format_size(size: int) -> str:
    """The shortest exact quantity among Gi, Mi and bytes."""
    for unit, suffix in ((GIB, "Gi"), (MIB, "Mi")):
        if size and size % unit == 0:
            return f"{size // unit}{suffix}"
    return str(size)
