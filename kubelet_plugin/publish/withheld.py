"""Says why a GPU is not on offer, in a node event and a metric. Its empty slice has the same note."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.event_reasons import EventReason
from dra_driver.names import NO_GPU
from kubelet_plugin import metrics
from kubelet_plugin.events import Reporter

# An unhealthy GPU and a missing feature gate have events of their own.
_TOLD_ELSEWHERE = (WithheldReason.UNHEALTHY, WithheldReason.FEATURE_GATE)


def needs_repair(why: Withheld) -> bool:
    return why.is_fault and why.reason not in _TOLD_ELSEWHERE


class Notices:
    def __init__(self, node: str, reporter: Reporter) -> None:
        self._node = node
        self._reporter = reporter
        self._told: dict[str, str] = {}

    def update(self, withheld: Mapping[str, Withheld]) -> None:
        """`withheld` is every GPU that is not on offer now, by name."""
        counts = Counter(why.reason for why in withheld.values())
        for reason in WithheldReason:
            metrics.WITHHELD.labels(self._node, reason).set(counts[reason])

        faulty = {gpu: why for gpu, why in withheld.items() if needs_repair(why)}
        new: defaultdict[Withheld, list[str]] = defaultdict(list)
        for gpu, why in faulty.items():
            if self._told.get(gpu) != why.reason:  # Not by its message, which may have the time in it.
                new[why].append(gpu)
        for why, gpus in new.items():
            event = (
                EventReason.CDI_UNAVAILABLE
                if why.reason == WithheldReason.TOOLKIT
                else EventReason.GPU_WITHHELD
            )
            subject = "any GPU" if NO_GPU in gpus else ", ".join(gpus)
            self._reporter.tell_node(event, why.sentence(subject))
        if back := sorted(self._told.keys() - withheld.keys() - {NO_GPU}):
            self._reporter.tell_node(
                EventReason.GPU_OFFERED, f"No longer withholding {', '.join(back)}", warning=False
            )
        self._told = {gpu: why.reason for gpu, why in faulty.items()}
