"""Spans of time: the one that the user asks for, its gaps, and its hours that the rules have added up."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dra_driver.durations import parse_duration
from dra_driver.errors import GpufracError
from dra_driver.usage_series import LINGER_SECONDS
from gpufrac.usage.queries import HOUR


class Span(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def parse_moment(text: str, now: float) -> float:
    """A length of time before now, or a date, perhaps with a time. That is UTC unless it has an offset."""
    if re.fullmatch(r"[0-9.]+ ?M", text.strip()):
        raise GpufracError(f"{text[:64]!r} could be months or minutes: write it like 30d, 2026-03 or 10m")
    plain = text.strip().upper()
    try:
        if not re.match("[0-9]{4}-", plain):
            moment = now - parse_duration(plain)
        else:
            date = datetime.fromisoformat(f"{plain}-01" if len(plain) == len("2026-03") else plain)
            moment = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        moment = -1
    if moment < 0:
        raise GpufracError(
            f"{text[:64]!r} is not a time since 1970: write it like 30d, 2026-03-01 or 2026-03-01T09:00+01:00"
        )
    return moment


def written(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def outside(period: Span, spans: Iterable[tuple[float, float]]) -> list[Span]:
    """The parts of `period` that no span covers."""
    left, reached = [], period.start
    for start, end in (*sorted(spans), (period.end, period.end)):
        if (until := min(start, period.end)) > reached:
            left.append(Span(reached, until))
        reached = max(reached, end)
    return left


def gaps(period: Span, scrapes: Iterable[tuple[float, float]]) -> list[Span]:
    """A scrape tells of all bookings that still linger, back to when its replica began to watch."""
    return outside(period, ((max(since, at - LINGER_SECONDS), at) for at, since in scrapes))


def recorded(period: Span, hour_ends: Iterable[float], missing: Sequence[Span] = ()) -> list[Span]:
    """The runs of whole hours that the rules have added up. One that was added up twice would count twice.

    In an hour with a gap, the rules could not know which shares would still be there after it.
    """
    counts = Counter(round(end / HOUR) * HOUR for end in hour_ends if math.isfinite(end))
    hours = [(end - HOUR, end) for end, count in counts.items() if count == 1]
    hours = [h for h in hours if not any(gap.start < h[1] and h[0] < gap.end for gap in missing)]
    return outside(period, outside(period, (h for h in hours if period.start <= h[0] and h[1] <= period.end)))
