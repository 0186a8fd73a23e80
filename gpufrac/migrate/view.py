"""The report as text, with what is blocked last and so in sight, and as JSON."""

from collections import Counter
from collections.abc import Iterator

from controller.translation.model import Blocker
from dra_driver.kube import Json
from gpufrac.migrate.survey import Item, Verdict
from gpufrac.migrate.verdicts import Report
from gpufrac.output.layout import Line, paragraph, piece, unseen_lines

_STYLES = {Verdict.UNCHANGED: "green", Verdict.CHANGED: "yellow", Verdict.BLOCKED: "bold red"}
_INDENT = len(Verdict.UNCHANGED) + 2


def draw_report(report: Report, width: int) -> Iterator[Line]:
    for verdict, style in _STYLES.items():
        for item in (each for each in report.items if each.verdict is verdict):
            name = "/".join(filter(None, [item.namespace, item.name]))
            source = piece(f"  {item.source}" if item.source else "", "dim")
            yield [piece(f"{verdict:<{_INDENT}}", style), piece(f"{item.kind} {name}", "bold"), source]
            for label, text in _details(item):
                yield from paragraph(f"{label:>{_INDENT + 5}}", text, width)
    yield from [[]] if report.items else ()
    summary = ", ".join(f"{count} {verdict}" for verdict, count in _counts(report).items())
    yield [
        piece(f"{summary}." if report.items else "Nothing there asks for a GPU, limits one or shares one.")
    ]
    for text in report.assumed:
        yield from paragraph("Assumed: ", text, width, "yellow")
    yield from unseen_lines(report.unseen, width)


def report_json(report: Report) -> Json:
    items = [
        {
            "category": item.category,
            "kind": item.kind,
            "namespace": item.namespace or None,
            "name": item.name,
            "source": item.source or None,
            "verdict": item.verdict,
            "gets": item.gets,
            "blockers": [each for each in item.findings if isinstance(each, Blocker)],
            "changes": [each for each in item.findings if not isinstance(each, Blocker)],
        }
        for item in report.items
    ]
    return {"summary": _counts(report), "items": items, "assumed": report.assumed, "unseen": report.unseen}


def _counts(report: Report) -> dict[Verdict, int]:
    counts = Counter(item.verdict for item in report.items)
    return {verdict: counts[verdict] for verdict in Verdict}


def _details(item: Item) -> Iterator[tuple[str, str]]:
    yield from (("by   ", each) for each in item.findings if isinstance(each, Blocker))
    yield from (("gets ", each) for each in item.gets)
    yield from (("note ", each) for each in item.findings if not isinstance(each, Blocker))
