"""The names, sizes and percentages that MPS accepts. Each parser raises ValueError with the right form."""

import re

from sandbox.nvidia.kernel.state import MpsSettings

_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


def parse_name(text: str) -> str:
    if not re.fullmatch("[a-z0-9_]{1,64}", text):
        raise ValueError(f"invalid name '{text}': use up to 64 lowercase letters, digits and underscores")
    return text


def parse_size(text: str) -> int:
    match = re.fullmatch("([0-9]+)([GMK])B?", text)
    if not match:
        raise ValueError(f"invalid size '{text}': use a form such as 4G, 512M or 1024K")
    return int(match[1]) * _UNITS[match[2]]


def format_size(size: int) -> str:
    return next(f"{size // factor}{unit}" for unit, factor in _UNITS.items() if size % factor == 0)


def parse_percentage(text: str) -> float:
    if not (re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) and 1 <= float(text) <= 100):
        raise ValueError(f"invalid percentage '{text}': use 1 to 100")
    return float(text)


def update_settings(
    settings: MpsSettings, size: str | None, percentage: str | None, priority: str | None
) -> None:
    """Changes those that are given, or nothing if one is invalid."""
    if priority not in (None, "0", "1"):
        raise ValueError(f"invalid priority '{priority}': use 0 or 1")
    pinned_limit = None if size is None else parse_size(size)
    if percentage is not None:
        settings.thread_percentage = parse_percentage(percentage)
    if priority is not None:
        settings.priority = int(priority)
    if pinned_limit is not None:
        settings.pinned_limits = {None: pinned_limit}
