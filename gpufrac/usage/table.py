"""A report, drawn."""

from collections.abc import Iterator

from dra_driver.durations import format_duration
from gpufrac.output.layout import (
    UNKNOWN,
    Line,
    cell,
    column_widths,
    paragraph,
    piece,
    row,
    shortened,
    table_width,
)
from gpufrac.usage.periods import written
from gpufrac.usage.prices import Prices
from gpufrac.usage.report import Report
from gpufrac.usage.totals import Total, by_group, overall, unbooked

_BAR = 10
_SHORTEST_NAME = 12
_WELL_MEASURED = 0.95


def draw_usage(report: Report, prices: Prices | None, width: int) -> Iterator[Line]:
    question = report.question
    start, end = question.period
    money = f", and {prices.currency}" if prices else ""
    title = f"GPU-hours{money}, from {written(start)} to {written(end)} ({format_duration(end - start)})"
    yield from paragraph("", title, width)
    groups, whole = by_group(report, prices), overall(report, prices)
    decimals = 4 if whole.booked < 1 else 2 if whole.booked < 100 else 1
    names = [
        question.label or question.by.upper(),
        *("/".join(g) or "(no label)" for g, _ in groups),
        "Total",
    ]
    headings = ["BOOKED", "USED", "", "COULD SAVE", *(["COST", "SAVING"] if prices else [])]
    numbers = [[cell(text, "dim") for text in headings]]
    numbers += [_numbers(each, decimals, bool(prices)) for each in (*(each for _, each in groups), whole)]
    if rest := unbooked(report, prices):
        names.append("Not booked")
        cells = _numbers(rest, decimals, bool(prices))
        numbers.append([each if at in (0, 4) else [] for at, each in enumerate(cells)])
    room = max(_SHORTEST_NAME, width - table_width([0, *column_widths(numbers)]))
    styles = {0: "dim", len(groups) + 1: "bold"}
    rows = [
        [cell(shortened(name, room), styles.get(at, "")), *cells]
        for at, (name, cells) in enumerate(zip(names, numbers, strict=True))
    ]
    widths = column_widths(rows)
    yield from (row(each, widths, frozenset(range(1, len(widths))) - {3}) for each in rows)
    note = "COULD SAVE is what requests 15% above each share's peak would not have booked."
    if any(0 < each.measured < _WELL_MEASURED * each.booked for _, each in groups):
        note += " With a *, part of the use was never read, and is in neither USED nor its percentage."
    yield from paragraph("", note, width)


def _numbers(each: Total, decimals: int, with_money: bool) -> list[Line]:
    def number(value: float | None, places: int = decimals) -> Line:
        return cell(UNKNOWN if value is None else f"{value:,.{places}f}")

    money = [number(value, max(2, decimals)) for value in (each.cost, each.saving)] if with_money else []
    return [number(each.booked), number(each.used), _bar(each), number(each.spare), *money]


def _bar(each: Total) -> Line:
    if each.used is None:
        return []
    ratio = each.used / each.measured
    filled = min(_BAR, round(ratio * _BAR))
    mark = "*" if each.measured < _WELL_MEASURED * each.booked else ""
    colour = "green" if ratio >= 0.5 else "yellow"
    return [piece("█" * filled, colour), piece("░" * (_BAR - filled), "dim"), piece(f" {ratio:4.0%}{mark}")]
