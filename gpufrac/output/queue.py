"""The pods that wait, as `status` lists them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from dra_driver.kube import Json
from dra_driver.waiting.reasons import Finding
from dra_driver.wording import counted, some
from gpufrac.cluster.queue import WaitingPod
from gpufrac.output.layout import Line, paragraph, piece

_MOST_GROUPS = 20


def draw_queue(waiting: Sequence[WaitingPod], width: int) -> Iterator[Line]:
    """Pods with the same reason are listed together, the largest group first."""
    if not waiting:
        return
    groups: dict[Finding, list[str]] = defaultdict(list)
    for pod in waiting:
        groups[pod.findings[0]].append(f"{pod.namespace}/{pod.name}")
    yield []
    yield [
        piece(f"{counted(len(waiting), 'pod')} waiting. ", "bold"),
        piece("`gpufrac explain` gives the fix."),
    ]
    ordered = sorted(groups.items(), key=lambda item: -len(item[1]))
    for finding, names in ordered[:_MOST_GROUPS]:
        yield from paragraph("  ", some(names), width)
        yield from paragraph(f"    {finding.reason}  ", finding.message, width, "yellow")
    if rest := sum(len(names) for _, names in ordered[_MOST_GROUPS:]):
        yield [piece(f"  And {rest} more, which -o json lists.")]


def queue_json(waiting: Sequence[WaitingPod] | None) -> list[Json] | None:
    if waiting is None:
        return None
    return [
        {"namespace": pod.namespace, "pod": pod.name, "findings": [asdict(each) for each in pod.findings]}
        for pod in waiting
    ]
