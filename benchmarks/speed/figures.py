"""A measurement with its baseline and its target, and the statistics that go into one."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    value: float
    unit: str
    # None for a figure that is only reported.
    at_most: float | None
    baseline: str
    # Where the time goes.
    profile: str = ""

    @property
    def verdict(self) -> str:
        return "" if self.at_most is None else "met" if self.value <= self.at_most else "MISSED"

    def __str__(self) -> str:
        target = f"target {self.at_most:g}: {self.verdict}" if self.verdict else ""
        line = f"{self.title:<52}{self.value:8.2f} {self.unit:<4}{target:<20}{self.baseline}"
        return f"{line}\n    {self.profile}" if self.profile else line


def beyond(profile: Counter[str], baseline: Counter[str]) -> Counter[str]:
    """Unlike `profile - baseline`, it keeps the parts that came out negative."""
    return Counter({name: profile[name] - baseline[name] for name in profile | baseline})


def cpu_of_each(profile: Counter[str], count: int) -> str:
    """A CPU profile in milliseconds, over `count` of something. Parts below a fiftieth are left out."""
    least = sum(map(abs, profile.values())) / 50
    parts = (f"{name} {used / count:.1f}" for name, used in profile.most_common() if abs(used) > least)
    return f"CPU ms each: {', '.join(parts)}"


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def percentile(samples: Sequence[float], percent: float) -> float:
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


def p50(samples: Sequence[float]) -> float:
    return percentile(samples, 50)


def p99(samples: Sequence[float]) -> float:
    return percentile(samples, 99)
