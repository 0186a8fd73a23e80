import re
from collections.abc import Iterable, Sequence


def code(text: object) -> str:
    return f"`{text}`"


def prose(text: str) -> str:
    """On one line. Markdown would take `<`, `*` and `[` for its own, outside backticks."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(
        part if part.startswith("`") else re.sub(r"[*\[\]]", r"\\\g<0>", part).replace("<", "&lt;")
        for part in parts
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(_cell(each) for each in row)} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _cell(text: str) -> str:
    # An escaped bar inside backticks is drawn differently by GitHub and by the site.
    with_bars = re.sub(r"`[^`]*`", lambda span: span[0].replace("|", "` or `"), text)
    return prose(with_bars).replace("|", "\\|")
