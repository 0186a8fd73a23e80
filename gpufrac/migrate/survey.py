"""What was read, from files or a cluster, and what is said of each thing in it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from controller.translation.claims.fleet import Fleet
from controller.translation.files.manifests import Document
from controller.translation.model import Blocker
from dra_driver.kube import Json
from dra_driver.policy.values import Value


class Verdict(StrEnum):
    UNCHANGED = "unchanged"
    CHANGED = "changed"
    BLOCKED = "blocked"


@dataclass(frozen=True)
class Item:
    # "workload", "quota", "config", or "file" for one that was not read as it is written.
    category: str
    kind: str
    namespace: str
    name: str
    # Its file and line. Empty in a cluster.
    source: str = ""
    # What it gets after the move.
    gets: tuple[str, ...] = ()
    findings: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        if any(isinstance(each, Blocker) for each in self.findings):
            return Verdict.BLOCKED
        return Verdict.CHANGED if self.findings else Verdict.UNCHANGED


def distinct(texts: Iterable[str]) -> tuple[str, ...]:
    """Blockers first."""
    return tuple(dict.fromkeys(sorted(texts, key=lambda text: not isinstance(text, Blocker))))


@dataclass
class Survey:
    documents: list[Document] = field(default_factory=list)
    # Whatever may hold the configuration of a device plugin or of HAMi.
    settings: list[Value] = field(default_factory=list)
    files: list[Item] = field(default_factory=list)
    nodes: list[Json] = field(default_factory=list)
    # The GPUs of nodes that have moved already.
    published: Fleet = field(default_factory=Fleet)
    unseen: list[str] = field(default_factory=list)
