"""Lines and columns for the three views. rich's own tables take seconds over the rows of a large cluster."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cache

from rich.segment import Segment, Segments
from rich.style import Style

Line = list[Segment]

UNKNOWN = "?"
GAP = 2
_WIDEST_PROSE = 100
# Events and other people's names could otherwise drive the terminal.
_CONTROLS = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)], " ")
_style = cache(Style.parse)


def piece(text: str, style: str = "") -> Segment:
    return Segment(
        text if text.isprintable() else text.translate(_CONTROLS), _style(style) if style else None
    )


def cell(text: str, style: str = "") -> Line:
    return [piece(text, "dim" if text == UNKNOWN else style)]


def length(line: Line) -> int:
    return sum(len(segment.text) for segment in line)


def column_widths(rows: Sequence[Sequence[Line]]) -> list[int]:
    return [max(map(length, column)) for column in zip(*rows, strict=True)]


def table_width(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def row(cells: Sequence[Line], widths: Sequence[int], right: Set[int] = frozenset()) -> Line:
    """Columns whose numbers are in `right` are aligned to the right."""
    line: Line = []
    owed = 0
    for at, (content, width) in enumerate(zip(cells, widths, strict=True)):
        spare = width - length(content)
        line += [Segment(" " * (owed + (spare if at in right else 0))), *content]
        owed = GAP + (0 if at in right else spare)
    return line


def shortened(text: str, width: int) -> str:
    """Loses the middle, since generated names differ at the end."""
    if len(text) <= width:
        return text
    tail = (width - 2) // 2
    return f"{text[: width - 2 - tail]}..{text[-tail:]}"


def paragraph(label: str, text: str, width: int, style: str = "") -> Iterator[Line]:
    """`text`, wrapped beside `label`. Words stay whole, so that names and flags can be copied."""
    room = max(20, (min(width, _WIDEST_PROSE) if width < 1000 else width) - len(label))
    lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    for at, words in enumerate(lines):
        yield [piece(" " * len(label)) if at else piece(label, style), piece(words)]


def unseen_lines(unseen: Sequence[str], width: int) -> Iterator[Line]:
    return paragraph("Could not see: ", "; ".join(unseen), width, "yellow")


def renderable(lines: Iterable[Line]) -> Segments:
    return Segments([segment for line in lines for segment in (*line, Segment.line())])
