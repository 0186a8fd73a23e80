"""Each container's use of its fraction, from the plugins' metrics or, failing those, from claims."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from prometheus_client.parser import text_string_to_metric_families

from dra_driver.cluster.snapshot import Share
from dra_driver.names import Mode, gpu_of_pool
from dra_driver.sizes import round_up_to_mib
from dra_driver.use_reports import UseReport

MARGIN = Fraction(115, 100)

# A node confirms one of its idle claims a minute, in turn, and a tenant sees only its own.
_OWN_REPORT_SECONDS = 3600

# By the namespace and name of a claim, and a GPU's pool.
Reports = Mapping[tuple[str, str, str], Sequence[UseReport]]

_OF_CONTAINER, _OF_GPU = "gpufrac_container_", "gpufrac_gpu_"


@dataclass(frozen=True)
class Use:
    """Of one container on one GPU. None is unknown."""

    namespace: str
    pod: str
    container: str | None
    node: str
    gpu: str
    index: int | None
    request: int | None
    limit: int | None
    used: int | None = None
    peak: int | None = None
    sm_ratio: float | None = None
    capacity: int | None = None
    # When its claim's status was written, if the figures are from there.
    reported_at: str | None = None
    # For how many seconds it has used no compute: 0 while it does.
    idle: float | None = None

    @property
    def suggested(self) -> int | None:
        """None too for a container that has not touched the GPU yet."""
        if not self.peak:
            return None
        size = round_up_to_mib(math.ceil(self.peak * MARGIN))
        return min(size, self.capacity or size)


@dataclass(frozen=True)
class NodeMetrics:
    uses: tuple[Use, ...] = ()
    # Index and memory in use, by the GPU's name.
    gpus: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    # For how long the claim that has a whole GPU has been idle, by the GPU's name.
    whole_idle: Mapping[str, float | None] = field(default_factory=dict)


def read_metrics(node: str, text: str) -> NodeMetrics:
    """Raises ValueError or KeyError for text that is not a plugin's."""
    ours = "\n".join(line for line in text.splitlines() if line.startswith((_OF_CONTAINER, _OF_GPU)))
    names: dict[tuple[str, str], str] = {}
    gpus: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    containers: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for sample in (sample for family in text_string_to_metric_families(ours) for sample in family.samples):
        labels = sample.labels
        if not math.isfinite(sample.value):
            continue
        gpu = labels["gpu"], labels.get("UUID", "")  # MIG instances have their GPU's index.
        if sample.name.startswith(_OF_CONTAINER):
            key = (*(labels[name] for name in ("namespace", "pod", "container")), *gpu)
            containers[key][sample.name.removeprefix(_OF_CONTAINER)] = sample.value
        elif sample.name == f"{_OF_GPU}info":
            names[gpu] = labels["device"]
        else:
            gpus[gpu][sample.name.removeprefix(_OF_GPU)] = sample.value
    uses = tuple(
        Use(
            namespace,
            pod,
            container,
            node,
            names[index, uuid],
            int(index),
            request=_size(values, "request"),
            limit=_size(values, "limit"),
            used=_size(values, "used"),
            peak=_size(values, "peak"),
            sm_ratio=values.get("sm_utilization_ratio"),
            capacity=_size(gpus[index, uuid], "capacity"),
            idle=values.get("idle_seconds"),
        )
        for (namespace, pod, container, index, uuid), values in containers.items()
    )
    return NodeMetrics(
        uses,
        {name: (int(gpu[0]), _size(gpus[gpu], "used")) for gpu, name in names.items()},
        {name: gpus[gpu].get("whole_idle_seconds") for gpu, name in names.items()},
    )


def _size(values: Mapping[str, float], what: str) -> int | None:
    value = values.get(f"memory_{what}_bytes")
    return None if value is None else int(value)


def combine(
    shares: Iterable[Share], metrics: Mapping[str, NodeMetrics], reports: Reports | None = None
) -> list[Use]:
    """A row for each container of the pods that hold `shares`, or for the share where none is measured.

    `reports` stand in for the nodes that have no `metrics`.
    """
    held: dict[tuple[str, str, str, str], list[Share]] = defaultdict(list)
    for share in shares:
        for pod in share.pods:
            held[share.namespace, pod, share.node, gpu_of_pool(share.pool)].append(share)
    measured: dict[tuple[str, str, str, str], list[Use]] = defaultdict(list)
    for use in (use for node in metrics.values() for use in node.uses):
        measured[use.namespace, use.pod, use.node, use.gpu].append(use)
    for key, each in held.items():
        if key[2] not in metrics:
            measured[key] = list(_reported(key, each, reports or {}))
    uses = [use for key, each in held.items() for use in measured.get(key) or _unmeasured(key, each, metrics)]
    return sorted(
        uses, key=lambda use: (use.namespace, use.pod, use.container or "", use.index or 0, use.gpu)
    )


def _reported(key: tuple[str, str, str, str], shares: list[Share], reports: Reports) -> Iterator[Use]:
    namespace, pod, node, gpu = key
    by_container = {
        report.container: (share, report)
        for share in shares
        for report in reports.get((namespace, share.claim, share.pool), ())
        if report.pod in (None, pod)
    }
    for container, (share, report) in by_container.items():
        yield Use(
            *(namespace, pod, container, node, gpu, share.index),
            request=report.request_bytes,
            limit=report.limit_bytes,
            used=report.used_bytes,
            peak=report.peak_bytes,
            sm_ratio=None if report.sm_percent is None else report.sm_percent / 100,
            capacity=report.capacity_bytes,
            reported_at=report.time,
            idle=_reported_idle(share),
        )


def _unmeasured(
    key: tuple[str, str, str, str], shares: list[Share], metrics: Mapping[str, NodeMetrics]
) -> Iterator[Use]:
    namespace, pod, node, gpu = key
    index, used = metrics.get(node, NodeMetrics()).gpus.get(gpu, (shares[0].index, None))
    for share in shares:
        whole = share.mode is Mode.WHOLE  # All that is used on such a GPU is this pod's.
        limit = share.memory if whole else share.limit
        idle = metrics[node].whole_idle.get(gpu) if node in metrics else _reported_idle(share)
        yield Use(
            namespace, pod, None, node, gpu, index, share.memory, limit, used if whole else None, idle=idle
        )


def _reported_idle(share: Share) -> float | None:
    """Only as far as it was confirmed, since its plugin may have died after that."""
    report = share.idleness
    is_recent = report and report.holds_at(time.time(), within=_OWN_REPORT_SECONDS)
    return report.confirmed_at - report.since if report and is_recent else None
