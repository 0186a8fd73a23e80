"""Draws a trace. Spans take milliseconds and lie seconds apart, so the time between them is left out."""

from collections.abc import Sequence

from rich.text import Text

from sandbox.collector import Span

_COLOURS = {"controller": "magenta", "plugin": "cyan"}
_ROW = "{:<11}{:<11}{:>9}{:>10}  "


def draw_waterfall(spans: Sequence[Span], width: int) -> Text:
    """A row for each span, with each one's steps under it."""
    tops = sorted((span for span in spans if not span.parent_id), key=lambda span: span.start)
    header = _ROW.format("SPAN", "IN", "STARTS", "TAKES")
    cells = max(1, width - len(header))
    busy = max(1, _busy_before(max(span.end for span in tops), tops))
    rows = [Text(header, "dim")]
    for top in tops:
        steps = sorted((span for span in spans if span.parent_id == top.span_id), key=lambda span: span.start)
        process = str(top.resource["service.name"]).removeprefix("gpufrac-")
        for span in (top, *steps):
            left = min(cells - 1, _busy_before(span.start, tops) * cells // busy)
            right = max(left + 1, _busy_before(span.end, tops) * cells // busy)
            name, where, ink = (span.name, process, "█") if span is top else (f"  {span.name}", "", "▒")
            starts, takes = (span.start - tops[0].start) / 1e9, (span.end - span.start) / 1e6
            rows.append(
                Text.assemble(
                    _ROW.format(name, where, f"{starts:.3f} s", f"{takes:.1f} ms"),
                    " " * left,
                    (ink * (right - left), "red" if span.error else _COLOURS.get(process, "")),
                )
            )
    return Text("\n").join(rows)


def _busy_before(moment: int, tops: Sequence[Span]) -> int:
    """For how long before `moment` any of `tops`, which are in order of start, was under way."""
    busy = reached = 0
    for span in tops:
        busy += max(0, min(span.end, moment) - max(span.start, reached))
        reached = max(reached, span.end)
    return busy
