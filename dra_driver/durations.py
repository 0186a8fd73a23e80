"""Lengths of time as people write them, such as 90s, 1h30m or 30d."""

import re

_UNITS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
)
_DURATION = re.compile(f"(?:{_PART.pattern}){{1,{len(_UNITS)}}}")


def parse_duration(text: str) -> float:
    """In seconds. Raises ValueError, for a bare number too, since nobody agrees on its unit."""
    compact = "".join(text.lower().split())
    if not _DURATION.fullmatch(compact):
        raise ValueError(f"{text[:64]!r} is not a duration: write it like 90s, 1h30m or 7d")
    return sum(float(number) * _UNITS[unit[0]] for number, unit in _PART.findall(compact))


def format_duration(seconds: float) -> str:
    """In its two largest units, rounded down, as in 1d4h."""
    parts: list[str] = []
    left = int(seconds)
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
