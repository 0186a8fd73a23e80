"""A report's amounts by group, with their cost, and as JSON and CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dra_driver.kube import Json
from gpufrac.usage.periods import written
from gpufrac.usage.prices import Prices
from gpufrac.usage.queries import What
from gpufrac.usage.report import Amounts, Key, Question, Report

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_COLUMNS = ("bookedGpuHours", "measuredGpuHours", "usedGpuHours", "savingGpuHours", "cost", "saving")


@dataclass(frozen=True)
class Total:
    """In GPU-hours and money. None is unknown."""

    booked: float
    measured: float
    used: float | None
    spare: float | None
    cost: float | None
    saving: float | None

    def to_json(self) -> Json:
        values = (self.booked, self.measured, self.used, self.spare, self.cost, self.saving)
        return {name: None if v is None else round(v, 9) for name, v in zip(_COLUMNS, values, strict=True)}


def total(rows: Iterable[tuple[str, Amounts]], prices: Prices | None) -> Total:
    """Each row comes with its product."""
    hours, cost, saving = dict.fromkeys(What, 0.0), 0.0, 0.0
    for product, amounts in rows:
        price = prices.per_hour[product] if prices else 0
        cost, saving = cost + amounts[What.BOOKED] * price, saving + amounts[What.SPARE] * price
        for what, amount in amounts.items():
            hours[what] += max(0, amount)
    known = hours[What.MEASURED] > 1e-9
    return Total(
        booked=hours[What.BOOKED],
        measured=hours[What.MEASURED],
        used=hours[What.USED] if known else None,
        spare=hours[What.SPARE] if known else None,
        cost=cost if prices else None,
        saving=max(0, saving) if prices and known else None,
    )


def group_fields(question: Question) -> tuple[str, ...]:
    return {"namespace": ("namespace",), "pod": ("namespace", "pod"), "label": ("value",)}[question.by]


def _group_of(key: Key, question: Question) -> tuple[str, ...]:
    return tuple(key.namespace if field == "namespace" else key.name for field in group_fields(question))


def by_group(report: Report, prices: Prices | None) -> list[tuple[tuple[str, ...], Total]]:
    """The costliest first."""
    groups: dict[tuple[str, ...], list[tuple[str, Amounts]]] = {}
    for key, amounts in report.rows.items():
        groups.setdefault(_group_of(key, report.question), []).append((key.product, amounts))
    totals = ((group, total(rows, prices)) for group, rows in groups.items())
    return sorted(totals, key=lambda each: (-(each[1].cost or 0), -each[1].booked, each[0]))


def overall(report: Report, prices: Prices | None) -> Total:
    return total(((key.product, amounts) for key, amounts in report.rows.items()), prices)


def unbooked(report: Report, prices: Prices | None) -> Total | None:
    if not report.unbooked:
        return None
    rows = ((p, dict.fromkeys(What, 0.0) | {What.BOOKED: hours}) for p, hours in report.unbooked.items())
    return total(rows, prices)


def as_json(report: Report, prices: Prices | None) -> Json:
    question, rest = report.question, unbooked(report, prices)
    fields = group_fields(question)
    return {
        "since": written(question.period.start),
        "until": written(question.period.end),
        "by": f"label={question.label}" if question.label else question.by,
        "currency": prices.currency if prices else None,
        "rows": [
            {field: name or None for field, name in zip(fields, group, strict=True)} | each.to_json()
            for group, each in by_group(report, prices)
        ],
        "total": overall(report, prices).to_json(),
        "unbooked": rest and {"gpuHours": round(rest.booked, 9), "cost": rest.to_json()["cost"]},
        "gaps": [{"since": written(gap.start), "until": written(gap.end)} for gap in report.gaps],
        "warnings": report.warnings,
    }


def as_csv(report: Report, prices: Prices | None) -> str:
    document = as_json(report, prices)
    common = {name: document[name] for name in ("currency", "since", "until")}
    columns = (*group_fields(report.question), *_COLUMNS, *common)
    return write_csv(columns, (row | common for row in document["rows"]))


def write_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that looks like a formula, unless an apostrophe leads it."""
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").removesuffix(".")
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
