"""How much of its fraction each container uses: sampled regularly for the peak, and served to Prometheus."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from dra_driver.errors import GpufracError
from dra_driver.names import IDLE, Enforcement, Mode
from dra_driver.usage_series import share_label
from kubelet_plugin.claims.store import ClaimStore, Holding
from kubelet_plugin.devices.discovery import Gpu, Hardware
from kubelet_plugin.host import cgroups
from kubelet_plugin.limits.enforcer import Enforcer
from kubelet_plugin.monitoring.idle import IdleClocks, who_computed
from kubelet_plugin.publish.health import Health
from kubelet_plugin.publish.reconciler import SliceReconciler
from kubelet_plugin.records import Record

log = logging.getLogger(__name__)

T = TypeVar("T")
_Families = dict[str, GaugeMetricFamily]

# `gpu` and `UUID` are spelled as in DCGM's exporter, the rest as in kube-state-metrics.
_GPU_LABELS = ("node", "gpu", "UUID")
_CONTAINER_LABELS = (*_GPU_LABELS, "namespace", "pod", "uid", "container")
_CONTAINER_GAUGES = {
    "memory_request_bytes": "GPU memory that the container is guaranteed.",
    "memory_limit_bytes": "GPU memory that the container may grow to.",
    "memory_used_bytes": "GPU memory in use, CUDA contexts included.",
    "memory_peak_bytes": "The highest reading since the container or the plugin started.",
    "memory_borrowed_bytes": "GPU memory in use above the request, which a neighbour may take back.",
    "sm_utilization_ratio": "The container's use of the whole GPU's SMs, from 0 to 1.",
    "sm_fraction_utilization_ratio": "Its SM use over its computePercent, or over its portion of the memory.",
    "idle_seconds": "For how long the container has used no compute. Absent while that is unknown.",
}
_GPU_GAUGES = {
    "memory_capacity_bytes": "Memory that the GPU offers to claims.",
    "memory_allocated_bytes": "Memory guaranteed to the claims prepared on the GPU.",
    "memory_used_bytes": "Memory in use on the GPU, less what the driver reserves.",
    "shares": "Shares prepared on the GPU.",
    "healthy": "0 while the GPU is unhealthy and takes no new shares.",
    "whole_idle_seconds": "For how long a claim of the whole GPU has used no compute.",
}
_SHARE_GAUGES = {
    "memory_used_ratio": "A share's memory in use over its request. 0 while no container runs on it.",
    "memory_peak_ratio": "A share's highest memory reading over its request.",
}


@dataclass(frozen=True)
class Sample:
    used: int | None
    peak: int | None
    sm_percent: int | None


_UNREAD = Sample(None, None, None)


@dataclass(eq=False)
class Usage(Collector):
    node: str
    hardware: Hardware
    inventory: SliceReconciler
    bookings: ClaimStore
    enforcer: Enforcer
    health: Health
    idle: IdleClocks = field(default_factory=lambda: IdleClocks(None))

    def __post_init__(self) -> None:
        self._samples: dict[str, dict[str, Sample]] = {}
        self._used: dict[str, int] = {}
        # Each container's processes at the last reading, since one may have ended by the next.
        self._pids: dict[str, dict[str, set[int]]] = {}

    def sample(self, gpu: str, charged: Mapping[str, int | None] | None = None) -> None:
        """Reads one GPU. What cannot be read becomes unknown. `charged` is what `verify_all` returns."""
        charged = self.enforcer.verify_all(gpu) if charged is None else charged
        device = self.hardware.device(gpu)
        holdings = [each for each in self.bookings.holdings(gpu) if each.is_running()]
        whole = self._whole_claim(gpu)
        since, now = int(self.idle.read_at(gpu) * 1e6), time.time()
        memory = _known(device.memory)
        if memory:
            self._used[gpu] = memory.used
        else:
            self._used.pop(gpu, None)
        by_process = {
            each.container.id for each in holdings if each.on(gpu)[0].enforcement is not Enforcement.CGROUP
        }
        processes = _known(device.processes) if by_process else None
        busy = _known(lambda: device.sm_percent_by_process(since)) if holdings or whole else None
        # Under MPS the driver may name no process, so only the GPU's own samples show that nobody computed.
        in_use = None if busy is None else bool(busy) or _known(lambda: device.was_busy(since))

        earlier, samples, found = self._samples.get(gpu, {}), {}, {}
        for holding in holdings:
            container = holding.container
            found[container.id] = pids = cgroups.processes(container.cgroup) if busy or processes else set()
            used = _memory_of(pids, processes) if container.id in by_process else charged.get(container.id)
            peaks = (used, earlier[container.id].peak if container.id in earlier else None)
            samples[container.id] = Sample(
                used=used,
                peak=max((peak for peak in peaks if peak is not None), default=None),
                sm_percent=None if busy is None else min(100, sum(busy.get(pid, 0) for pid in pids)),
            )
        if whole and memory:
            peak = max(memory.used, earlier.get(whole, _UNREAD).peak or 0)
            samples[whole] = Sample(memory.used, peak, None)
        self._samples[gpu] = samples

        before, self._pids[gpu] = self._pids.get(gpu, {}), found
        if in_use is None:
            computed = {}
        elif whole or not in_use:
            computed = dict.fromkeys([whole] if whole else found, in_use)
        else:
            known = {name: found.get(name, set()) | before.get(name, set()) for name in found | before}
            apart = self.bookings.mode_of(gpu) is not Mode.SM_SHARING
            verdicts = who_computed(busy or (), known, can_tell_apart=apart)
            computed = {name: did for name, did in verdicts.items() if name in found}
        self.idle.note(gpu, now, computed)

    def _whole_claim(self, gpu: str) -> str:
        """The UID of the claim that has the whole GPU, if one does."""
        if self.bookings.mode_of(gpu) is not Mode.WHOLE:
            return ""
        holders = (r.uid for r in self.bookings.records_on(gpu) for s in r.shares if s.gpu == gpu and s.mode)
        return next(holders, "")

    def of_container(self, gpu: str, holding: Holding) -> Sample:
        return self._samples.get(gpu, {}).get(holding.container.id, _UNREAD)

    def of_gpu(self, gpu: str) -> Sample:
        return Sample(self._used.get(gpu), self._used.get(gpu), None)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        of_containers, of_gpus, modes, info, of_shares = _all_families()
        offers, faults = self.inventory.offers, self.health.faults
        for name in faults.keys() - offers.keys():
            index = "" if faults[name].index is None else str(faults[name].index)
            _add(of_gpus, [self.node, index, faults[name].uuid], {"healthy": 0})
        for name, offer in offers.items():
            labels = [self.node, str(offer.gpu.description.index), offer.gpu.uuid]
            shares = self.bookings.shares_on(name)
            values = {
                "memory_capacity_bytes": offer.capacity,
                "memory_allocated_bytes": sum(share.memory for share in shares),
                "memory_used_bytes": self._used.get(name),
                "shares": len(shares),
                "healthy": int(name not in faults),
                "whole_idle_seconds": self.idle.seconds(name, self._whole_claim(name)),
            }
            _add(of_gpus, labels, values)
            current = self.inventory.mode_of(name) or IDLE
            for mode in (IDLE, *Mode):
                modes.add_metric([*labels, mode], mode == current)
            described = [name, offer.gpu.description.product, offer.shape.sharing.tier, offer.enforcement]
            info.add_metric([*labels, *described], 1)
            for holding in self.bookings.holdings(name):
                container, pod = holding.container, holding.container.pod
                if holding.is_running():
                    owner = [pod.namespace, pod.name, pod.uid, container.name]
                    _add(of_containers, [*labels, *owner], self._values(holding, offer.gpu, offer.capacity))
        self._add_shares(of_shares)
        yield from (*of_containers.values(), *of_gpus.values(), modes, info, *of_shares.values())

    def _add_shares(self, families: _Families) -> None:
        for record in self.bookings.records():
            for index, share in enumerate(record.shares):
                if share.mode:
                    label = share_label(record.uid, share.device, share.share_id)
                    _add(families, [label], dict(zip(families, self._ratios(record, index), strict=True)))

    def _ratios(self, record: Record, index: int) -> tuple[float | None, float | None]:
        share, holder = record.shares[index], record.holders.get(index)
        holding = self.bookings.holding(holder.id) if holder else None
        if share.mode is Mode.WHOLE:
            tenant, request = record.uid, share.memory
        elif holding and holding.is_running():
            tenant, request = holding.container.id, holding.request_on(share.gpu)
        else:
            return 0, None
        sample = self._samples.get(share.gpu, {}).get(tenant, _UNREAD)
        used, peak = (None if each is None else each / request for each in (sample.used, sample.peak))
        return used, peak

    def _values(self, holding: Holding, gpu: Gpu, capacity: int) -> dict[str, float | None]:
        shares = holding.on(gpu.name)
        request = holding.request_on(gpu.name)
        sample = self.of_container(gpu.name, holding)
        percent = shares[0].mps.compute_percent if shares[0].mps else None
        entitled = percent / 100 if percent else request / capacity
        sm_ratio = None if sample.sm_percent is None else sample.sm_percent / 100
        return {
            "memory_request_bytes": request,
            "memory_limit_bytes": holding.limit_on(gpu.name, capacity),
            "memory_used_bytes": sample.used,
            "memory_peak_bytes": sample.peak,
            "memory_borrowed_bytes": None if sample.used is None else max(0, sample.used - request),
            "sm_utilization_ratio": sm_ratio,
            "sm_fraction_utilization_ratio": None if sm_ratio is None else sm_ratio / entitled,
            "idle_seconds": self.idle.seconds(gpu.name, holding.container.id),
        }


def _memory_of(pids: set[int], processes: dict[int, int | None] | None) -> int | None:
    if processes is None:
        return None
    amounts = [processes[pid] for pid in pids & processes.keys()]
    return None if None in amounts else sum(filter(None, amounts))


def _known(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except GpufracError as error:
        log.debug("no reading: %s", error)
        return None


def _all_families() -> tuple[_Families, _Families, GaugeMetricFamily, GaugeMetricFamily, _Families]:
    modes, info = (*_GPU_LABELS, "mode"), (*_GPU_LABELS, "device", "product", "tier", "enforcement")
    return (
        _families("container", _CONTAINER_GAUGES, _CONTAINER_LABELS),
        _families("gpu", _GPU_GAUGES, _GPU_LABELS),
        GaugeMetricFamily("gpufrac_gpu_mode", "1 for the mode that the GPU runs now.", labels=modes),
        GaugeMetricFamily("gpufrac_gpu_info", "Always 1. Its labels describe the GPU.", labels=info),
        _families("share", _SHARE_GAUGES, ("share",)),
    )


def described() -> list[GaugeMetricFamily]:
    """Every gauge that `Usage` serves, without samples."""
    of_containers, of_gpus, modes, info, of_shares = _all_families()
    return [*of_containers.values(), *of_gpus.values(), modes, info, *of_shares.values()]


def _families(subject: str, gauges: dict[str, str], labels: tuple[str, ...]) -> _Families:
    return {
        name: GaugeMetricFamily(f"gpufrac_{subject}_{name}", text, labels=labels)
        for name, text in gauges.items()
    }


def _add(families: _Families, labels: list[str], values: Mapping[str, float | None]) -> None:
    for name, value in values.items():
        if value is not None:
            families[name].add_metric(labels, value)
