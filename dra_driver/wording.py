"""Numbers and lists as people read them."""

import re
from collections.abc import Iterable

from dra_driver.sizes import GIB, MIB, parse_quantity

_MOST_NAMES = 3
# What is in backticks or quotes is somebody's own text, which stays as it is.
_QUOTED_OR_SIZE = re.compile(r"""`[^`]*`|"[^"]*"|(?<![\w.'/=-])([0-9]{1,12}(?:\.[0-9]{1,6})?[GM]i)\b""")


def short_size(size: int, *, up: bool = False) -> str:
    """A quantity in at most a tenth of a Gi. Rounded down it still fits, and rounded `up` it still covers."""
    unit, parts, suffix = (GIB, 10, "Gi") if size >= GIB else (MIB, 1, "Mi")
    steps = -(-size * parts // unit) if up else size * parts // unit
    return f"{steps / parts:.1f}".removesuffix(".0") + suffix if size else "0"


def in_one_unit(*texts: str, exact: bool = False) -> tuple[str, ...]:
    """Texts that are read together, with sizes that can be compared at a glance.

    Where Gi and Mi are mixed, all become Gi as `short_size` gives it. If that would hide a difference, or a
    size under 1Gi, or if they must stay `exact`, all become Mi.
    """
    written = {size: parse_quantity(size) for text in texts for size in _QUOTED_OR_SIZE.findall(text) if size}
    if len({size[-2:] for size in written}) < 2:
        return texts
    sizes = set(written.values())
    is_fine = not exact and min(sizes) >= GIB and len(set(map(short_size, sizes))) == len(sizes)
    new = {text: short_size(size) if is_fine else f"{size // MIB}Mi" for text, size in written.items()}
    return tuple(_QUOTED_OR_SIZE.sub(lambda match: new.get(match[1], match[0]), text) for text in texts)


def comparable(message: str, *, exact: bool = True) -> str:
    """`in_one_unit` for one refusal or warning."""
    return in_one_unit(message, exact=exact)[0]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[object]) -> str:
    """The first few, so that a sentence about 1,000 nodes is still a sentence."""
    distinct = list(dict.fromkeys(map(str, names)))
    if len(distinct) > _MOST_NAMES:
        distinct[_MOST_NAMES:] = [f"{len(distinct) - _MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))
