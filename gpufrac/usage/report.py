"""Adds up a period: its whole hours from the recording rules where they ran, and the rest from scrapes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from dra_driver.durations import format_duration
from dra_driver.errors import GpufracError
from dra_driver.usage_series import UNKNOWN_PRODUCT
from dra_driver.wording import counted, some
from gpufrac.usage import queries
from gpufrac.usage.periods import Span, gaps, outside, recorded, written
from gpufrac.usage.prometheus import QUERIES_AT_ONCE, Labels, Prometheus
from gpufrac.usage.queries import HOUR, LAG, LEAD, What, selector, window

# What is newer than the last scrape is not yet known. That is no gap, unless it is longer than this.
_LAST_SCRAPE_SECONDS = 150
# Sums that should cancel leave this much, in GPU-seconds.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Question:
    period: Span
    # "namespace", "pod" or "label".
    by: str = "namespace"
    label: str | None = None
    namespace: str | None = None


class Key(NamedTuple):
    namespace: str
    # The pod's name or the label's value. Empty by namespace, and for pods without the label.
    name: str
    product: str


Amounts = dict[What, float]
_Found = Iterable[tuple[Key, What, float]]


@dataclass(frozen=True)
class Report:
    question: Question
    # In GPU-hours.
    rows: Mapping[Key, Amounts]
    # By product. Empty in a report on one namespace.
    unbooked: Mapping[str, float]
    gaps: list[Span]
    # Whatever makes the totals too low, in sentences.
    warnings: list[str]

    @property
    def products(self) -> set[str]:
        return {key.product for key in self.rows} | self.unbooked.keys()


def make_report(prometheus: Prometheus, question: Question) -> Report:
    """Raises GpufracError."""
    start, end = question.period
    now = time.time()
    look_until = min(end + LAG, now)
    scrapes = prometheus.samples(queries.WATCHED_SINCE + window(look_until - start), look_until)
    last_scrape = max(scrapes, default=(0, 0))[0]
    period = Span(start, last_scrape if now - _LAST_SCRAPE_SECONDS < last_scrape < end else end)
    if (missing := gaps(period, scrapes)) == [period] or period.seconds <= 0:
        raise GpufracError(
            f"Prometheus has no usage from {written(start)} to {written(end)}: either that is beyond its "
            "retention, or it did not scrape gpufrac's controllers then"
        )
    runs_until = min(end + HOUR + LAG, now)
    done = prometheus.samples(queries.HOUR_DONE + window(runs_until - start), runs_until)
    hours = recorded(period, (value for _, value in done), missing)

    totals: dict[Key, Amounts] = defaultdict(lambda: dict.fromkeys(What, 0.0))
    offered: dict[str, float] = defaultdict(float)
    with ThreadPoolExecutor(QUERIES_AT_ONCE) as pool:
        asker = _Asker(prometheus, pool, question, now)
        parts = [*map(asker.scraped, outside(period, hours)), *map(asker.recorded, hours)]
        for found, products in parts:
            for key, what, seconds in found:
                totals[key][what] += seconds / HOUR
            for labels, seconds in products():
                offered[labels["product"]] += seconds / HOUR

    warnings = [
        *_about_gaps(period, missing),
        *(f"Prometheus warns: {w}" for w in sorted(prometheus.warnings)),
    ]
    if unsized := {key: each[What.UNSIZED] for key, each in totals.items() if each[What.UNSIZED] > _ROUNDING}:
        warnings.append(
            f"Shares of {some(sorted(key.namespace for key in unsized))} are left out, which were held for "
            f"{format_duration(sum(unsized.values()) * HOUR)} in all: their GPUs were withdrawn, so nobody "
            "knew their size."
        )
    rows = {key: each for key, each in totals.items() if each[What.BOOKED] * HOUR > _ROUNDING}
    for key, amounts in rows.items():
        offered[key.product] -= amounts[What.BOOKED]
    unbooked = {product: max(0, left) for product, left in offered.items() if product != UNKNOWN_PRODUCT}
    asked = Question(period, question.by, question.label, question.namespace)
    return Report(asked, rows, {} if question.namespace else unbooked, missing, warnings)


def _about_gaps(period: Span, missing: list[Span]) -> Iterator[str]:
    if missing and missing[0].start == period.start:
        first, *missing = missing
        yield (
            f"There is no data for the first {format_duration(first.seconds)}, before {written(first.end)}: "
            "that is beyond Prometheus's retention, or gpufrac was not scraped then. The totals are too low."
        )
    if missing:
        longest = sorted(missing, key=lambda gap: -gap.seconds)
        named = some(f"{format_duration(max(1, gap.seconds))} from {written(gap.start)}" for gap in longest)
        yield (
            f"The data has {counted(len(missing), 'gap')}, when no controller was watching or none was "
            f"scraped: {named}. The totals may be too low."
        )


_Answer = Callable[[], list[tuple[Labels, float]]]


@dataclass(frozen=True)
class _Asker:
    """Its methods send their queries at once, and return what waits for the amounts and for the offers."""

    prometheus: Prometheus
    pool: ThreadPoolExecutor
    question: Question
    now: float

    def _ask(self, query: str, at: float) -> _Answer:
        return self.pool.submit(self.prometheus.values, query, at).result

    def recorded(self, hours: Span) -> tuple[_Found, _Answer]:
        # The run for an hour comes at some moment of the hour that begins LAG after it.
        over, ask = window(hours.seconds - 0.001), partial(self._ask, at=hours.end + LAG + HOUR - 0.001)
        by, namespace = self.question.by, self.question.namespace

        def summed(record: str, more: str = "", key: str | None = None) -> _Answer:
            series = record + selector(namespace=namespace, key=key)
            return ask(f"sum by (namespace, product, what{more}) (sum_over_time({series}{over}))")

        everything = summed(queries.BY_BOOKING, ", pod") if by == "pod" else summed(queries.BY_NAMESPACE)
        labelled = summed(queries.BY_LABEL, ", value", self.question.label) if by == "label" else list

        def found() -> _Found:
            for labels, seconds in everything():
                yield (
                    Key(labels["namespace"], labels.get("pod", ""), labels["product"]),
                    What(labels["what"]),
                    seconds,
                )
            for labels, seconds in labelled():
                key, what = Key(labels["namespace"], labels["value"], labels["product"]), What(labels["what"])
                yield from ((key, what, seconds), (key._replace(name=""), what, -seconds))

        return found(), ask(f"sum by (product) (sum_over_time({queries.OFFERED}{over}))")

    def scraped(self, span: Span) -> tuple[_Found, _Answer]:
        at = min(span.end + LAG, self.now)
        start, end, over = f"{span.start:.3f}", f"{span.end:.3f}", window(at - span.start + LEAD)
        question, ask = self.question, partial(self._ask, at=at)
        sizes, held = ask(queries.gpus(over, question.namespace)), ask(queries.seconds_held(start, end, over))
        # A scrape's worth more, or a short span could have no reading.
        readings = window(span.seconds + _LAST_SCRAPE_SECONDS)
        used, spare = (
            self._ask(ratio(readings), span.end) for ratio in (queries.used_ratio, queries.spare_ratio)
        )
        labelled = ask(queries.labels(over, question.label)) if question.by == "label" else list

        def found() -> _Found:
            seconds = {labels["booking"]: value for labels, value in held()}
            used_of, spare_of = (
                {labels["share"]: value for labels, value in each()} for each in (used, spare)
            )
            values = {labels["booking"]: labels["value"] for labels, _ in labelled()}
            for labels, gpus in sizes():
                booking, share = labels["booking"], labels["share"]
                name = labels["pod"] if question.by == "pod" else values.get(booking, "")
                key, booked = (
                    Key(labels["namespace"], name, labels["product"]),
                    gpus * seconds.get(booking, 0),
                )
                yield key, What.BOOKED, booked
                yield key, What.MEASURED, booked * (share in used_of)
                yield key, What.USED, booked * used_of.get(share, 0)
                yield key, What.SPARE, booked * spare_of.get(share, 0)
                yield key, What.UNSIZED, 0 if gpus else seconds.get(booking, 0)

        return found(), ask(queries.seconds_offered(start, end, over))
