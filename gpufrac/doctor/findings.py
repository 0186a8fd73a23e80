"""What `doctor` and `selftest` report, and its two forms: for a person, and as JSON to send on."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from enum import StrEnum
from importlib import metadata

from pydantic.alias_generators import to_camel
from rich.console import Console
from rich.text import Text

from dra_driver.names import CONFIG_API_VERSION

_NARROWEST_TEXT = 40


class Status(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    # It could not be checked or tried.
    SKIP = "skip"
    # An observation on which gpufrac does not depend.
    NOTE = "note"


_STYLES = {
    Status.PASS: "green",
    Status.WARN: "bold yellow",
    Status.FAIL: "bold red",
    Status.SKIP: "cyan",
    Status.NOTE: "dim",
}
_TOTALS = {
    Status.PASS: "passed",
    Status.WARN: "warned",
    Status.FAIL: "failed",
    Status.SKIP: "not checked",
    Status.NOTE: "noted",
}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    fix: str | None = None
    # The readings behind it, as a dataclass or plain data. Only the JSON shows them.
    observed: object = None

    def __post_init__(self) -> None:
        if self.status in (Status.WARN, Status.FAIL) and not self.fix:
            raise ValueError(f"the finding {self.check} needs a fix")


def passed(check: str, message: str, observed: object = None) -> Finding:
    return Finding(check, Status.PASS, message, None, observed)


def warned(check: str, message: str, fix: str, observed: object = None) -> Finding:
    return Finding(check, Status.WARN, message, fix, observed)


def failed(check: str, message: str, fix: str, observed: object = None) -> Finding:
    return Finding(check, Status.FAIL, message, fix, observed)


def skipped(check: str, message: str, fix: str | None = None, observed: object = None) -> Finding:
    return Finding(check, Status.SKIP, message, fix, observed)


def noted(check: str, message: str, observed: object = None) -> Finding:
    return Finding(check, Status.NOTE, message, None, observed)


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a fact that could not be had."""

    reason: str

    def skips(self, check: str) -> Finding:
        """For a fact about a cluster."""
        return skipped(check, f"Cannot tell: {self.reason}", "Run this as a cluster administrator.")


@dataclass(frozen=True)
class Report:
    kind: str
    title: str
    findings: tuple[Finding, ...]
    subject: Mapping[str, object] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return any(finding.status is Status.FAIL for finding in self.findings)


def as_json(report: Report) -> dict[str, object]:
    totals = Counter(finding.status for finding in report.findings)
    return {
        "apiVersion": CONFIG_API_VERSION,
        "kind": report.kind,
        "gpufracVersion": metadata.version("gpufrac"),
        "subject": _plain(report.subject),
        "failed": report.failed,
        "totals": {status: totals[status] for status in Status},
        "findings": _plain(report.findings),
    }


def print_report(console: Console, report: Report) -> None:
    console.print(textwrap.fill(_one_line(report.title), console.width), style="bold", end="\n\n")
    column = len("PASS  ") + max(len(finding.check) for finding in report.findings) + 2
    room = max(console.width - column, _NARROWEST_TEXT)
    for finding in report.findings:
        paragraphs = [finding.message, *([f"Fix: {finding.fix}"] if finding.fix else [])]
        lines = [
            line
            for paragraph in paragraphs
            for line in textwrap.wrap(_one_line(paragraph), room, break_on_hyphens=False)
        ]
        head = Text.assemble((finding.status.upper(), _STYLES[finding.status]), f"  {finding.check}")
        head.pad_right(column - len(head))
        console.print(head.append(f"\n{' ' * column}".join(lines)), soft_wrap=True)
    totals = Counter(finding.status for finding in report.findings)
    console.print("\n" + ", ".join(f"{totals[each]} {_TOTALS[each]}" for each in Status if totals[each]))


def _one_line(text: str) -> str:
    """Messages quote pods and programs, whose output must not steer the terminal."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _plain(value: object) -> object:
    if is_dataclass(value):
        return {to_camel(each.name): _plain(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
