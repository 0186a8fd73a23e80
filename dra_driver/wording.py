"""Numbers and lists as people read them."""

from collections.abc import Iterable

from dra_driver.sizes import GIB, MIB

_MOST_NAMES = 3


def short_size(size: int, *, up: bool = False) -> str:
    """A quantity in at most a tenth of a Gi. Rounded down it still fits, and rounded `up` it still covers."""
    unit, parts, suffix = (GIB, 10, "Gi") if size >= GIB else (MIB, 1, "Mi")
    steps = -(-size * parts // unit) if up else size * parts // unit
    return f"{steps / parts:.1f}".removesuffix(".0") + suffix if size else "0"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[object]) -> str:
    """The first few, so that a sentence about 1,000 nodes is still a sentence."""
    distinct = list(dict.fromkeys(map(str, names)))
    if len(distinct) > _MOST_NAMES:
        distinct[_MOST_NAMES:] = [f"{len(distinct) - _MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))
