"""`gpufrac top`, drawn and as JSON."""

import math
from collections.abc import Callable, Iterator, Sequence

from dra_driver.durations import format_duration
from dra_driver.kube import Json
from dra_driver.sizes import format_size, parse_quantity
from dra_driver.wording import counted, short_size
from gpufrac.cluster.usage import Use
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
    unseen_lines,
)

_NAMES = ("NAMESPACE", "POD", "CONTAINER", "NODE")
_NUMBERS = ("GPU", "REQUEST", "LIMIT", "USED", "PEAK", "SM", "IDLE", "SUGGESTED")
_SHORTEST_NAME = 12
_FIGURES: dict[str, Callable[[Use], float | None]] = {
    "request": lambda use: use.request,
    "used": lambda use: use.used,
    "peak": lambda use: use.peak,
    "unused": lambda use: None if use.peak is None or use.request is None else use.request - use.peak,
    "sm": lambda use: use.sm_ratio,
    "idle": lambda use: use.idle,
}


def sort_uses(uses: Sequence[Use], by: str) -> list[Use]:
    """`uses` are in the order of their names. A figure goes from the largest down, and unknown comes last."""
    if figure := _FIGURES.get(by):
        return sorted(uses, key=lambda use: (figure(use) is None, -(figure(use) or 0)))
    return sorted(uses, key=lambda use: (use.node, use.index or 0)) if by == "node" else list(uses)


def draw_top(
    uses: Sequence[Use], unseen: Sequence[str], width: int, *, everywhere: bool, filtered: bool = False
) -> Iterator[Line]:
    if uses:
        yield from _table(uses, width, everywhere)
        if any(use.reported_at for use in uses):
            note = "From the claims' status, which follows memory within a minute and SM use within five."
            yield from paragraph("", note, width)
    elif filtered:
        yield [piece("No pod that matches holds a share.")]
    else:
        yield [piece(f"No pod holds a share{'' if everywhere else ' in this namespace; -A looks in all'}.")]
    yield from unseen_lines(unseen, width)


def draw_idle(
    uses: Sequence[Use], unseen: Sequence[str], width: int, *, everywhere: bool, least: float
) -> Iterator[Line]:
    idle, length = idle_for(uses, least), format_duration(least)
    if idle:
        yield from _table(idle, width, everywhere)
        held = short_size(sum(use.request or 0 for use in idle))
        yield [piece(f"Idle for {length} or more: {counted(len(idle), 'share')}, holding {held}.")]
    else:
        where = "" if everywhere else " in this namespace; -A looks in all"
        yield [piece(f"No share has been idle for {length}{where}.")]
    if unknown := sum(use.idle is None for use in uses):
        yield [piece(f"Not known to be idle or in use: {counted(unknown, 'share')}.", "dim")]
    yield from unseen_lines(unseen, width)


def idle_for(uses: Sequence[Use], least: float | None) -> list[Use]:
    return [use for use in uses if least is None or (use.idle and use.idle >= least)]


def _table(uses: Sequence[Use], width: int, everywhere: bool) -> Iterator[Line]:
    numbers = [[cell(text, "dim") for text in _NUMBERS], *map(_numbers, uses)]
    room = width - table_width([0, *column_widths(numbers)])
    full = [_NAMES, *((use.namespace, use.pod, use.container or UNKNOWN, use.node) for use in uses)]
    names = [list(each[0 if everywhere else 1 :]) for each in full]
    if table_width([max(map(len, column)) for column in zip(*names, strict=True)]) > room:
        # A narrow terminal gets one column of names, without the node.
        joined = ["/".join(name for name in each[:-1] if name != UNKNOWN) for each in names]
        names = [[shortened(text, max(room, _SHORTEST_NAME))] for text in ["POD/CONTAINER", *joined[1:]]]
    rows = [
        [*(cell(text, "" if at else "dim") for text in texts), *cells]
        for at, (texts, cells) in enumerate(zip(names, numbers, strict=True))
    ]
    widths = column_widths(rows)
    right = frozenset(range(len(names[0]), len(widths)))
    return (row(each, widths, right) for each in rows)


def _numbers(use: Use) -> list[Line]:
    def size(amount: int | None) -> Line:
        if amount is None:
            return cell(UNKNOWN)
        return cell(short_size(amount), "yellow" if use.request and amount > use.request else "")

    unsized = "-" if use.peak == 0 else UNKNOWN
    return [
        cell(UNKNOWN if use.index is None else str(use.index)),
        size(use.request),
        cell(UNKNOWN if use.limit is None else short_size(use.limit)),
        size(use.used),
        size(use.peak),
        cell(UNKNOWN if use.sm_ratio is None else f"{use.sm_ratio:.0%}"),
        cell(UNKNOWN if use.idle is None else format_duration(use.idle) if use.idle else "-"),
        cell(_suggestion(use) or unsized),
    ]


def _suggestion(use: Use) -> str | None:
    """A size that can be placed: rounding up must not take it past the GPU."""
    if not use.suggested:
        return None
    for text in (short_size(use.suggested, up=True), short_size(use.suggested)):
        if (use.peak or 0) <= parse_quantity(text) <= (use.capacity or math.inf):
            return text
    return format_size(use.suggested)


def top_json(uses: Sequence[Use], unseen: Sequence[str]) -> Json:
    containers = [
        {
            "namespace": use.namespace,
            "pod": use.pod,
            "container": use.container,
            "node": use.node,
            "gpu": use.gpu,
            "index": use.index,
            "requestBytes": use.request,
            "limitBytes": use.limit,
            "usedBytes": use.used,
            "peakBytes": use.peak,
            "smUtilizationRatio": use.sm_ratio,
            "idleSeconds": None if use.idle is None else int(use.idle),
            "suggestedBytes": use.suggested,
            "reportedAt": use.reported_at,
        }
        for use in uses
    ]
    return {"containers": containers, "unseen": unseen}
