"""Trials of the driver's per-cgroup memory limit. They only observe: sizes are bytes, and codes the driver's.

Each allocates a bounded amount, whether or not the limit holds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dra_driver.errors import GpufracError
from dra_driver.sizes import GIB, MIB
from gpufrac.selftest.bench import Bench, Probe
from kubelet_plugin.host.nvml import UNLIMITED, Limits, Nvml, NvmlError

T = TypeVar("T")

LIMIT = 2 * GIB
STEP = 16 * MIB
LARGEST_CONTEXT = GIB
# Two probes that each overrun their limit.
ROOM = 2 * (LIMIT + STEP + LARGEST_CONTEXT)

_CAPPED = Limits(0, LIMIT)
_MANAGED = LIMIT + GIB
_RELEASE_SECONDS = 10


@dataclass(frozen=True)
class Fill:
    """A process under LIMIT asked for more than that."""

    allocated: int
    code: int


@dataclass(frozen=True)
class LimitTrial:
    first: Fill
    # By a second process in the same cgroup, while the first held all it could. Its context may be refused.
    second_opened: int
    second_allocated: int
    # By a process in a cgroup with a limit of its own, meanwhile.
    neighbour: Fill
    first_afterwards: int | str
    # By a new process, once the first two had ended.
    after_restart: Fill
    context_charged: int | None


@dataclass(frozen=True)
class ViewTrial:
    """The GPU's size as each interface shows it under LIMIT; None where the call failed."""

    cuda: int
    nvml_v1: int | None
    nvml_v2: int | None
    nvidia_smi: int | None
    reserved: int
    # From cuDeviceTotalMem, where `cuda` is from cuMemGetInfo.
    cuda_device: int | None = None


@dataclass(frozen=True)
class CallsTrial:
    """An int is an NVML code."""

    whole_mib_set: Limits
    whole_mib_read: Limits | int
    odd_bytes_set: Limits
    odd_bytes_read: Limits | int
    get_before_set: Limits | int
    get_after_clearing: Limits | int
    set_above_total: int
    set_below_use: int
    set_without_controller: int
    set_on_missing_cgroup: int


@dataclass(frozen=True)
class ManagedTrial:
    asked: int
    code: int
    # The code of a write from the GPU, which moves the memory there; None if there was none.
    written: int | None
    charged: int | None
    taken_from_gpu: int


@dataclass(frozen=True)
class SurvivalTrial:
    before: Limits
    after: Limits | int


def opened(probe: Probe) -> dict[str, Any]:
    """Gives it a context. A trial cannot go on without one."""
    reply = probe.call("open")
    if reply["code"]:
        raise GpufracError(f"CUDA error {reply['code']} while creating a context")
    return reply


def overfill(probe: Probe) -> Fill:
    return Fill(**probe.call("fill", LIMIT + STEP, STEP))


def try_limit(bench: Bench) -> LimitTrial:
    cgroup = bench.cgroup(_CAPPED)
    first, second, neighbour = bench.probe(cgroup), bench.probe(cgroup), bench.probe(bench.cgroup(_CAPPED))
    opened(first)
    context = bench.device.read_limits(cgroup).used
    filled = overfill(first)
    second_opened = second.call("open")["code"]
    second_allocated = 0 if second_opened else second.call("fill", LIMIT // 2, STEP)["allocated"]
    second.close()
    opened(neighbour)
    beside = overfill(neighbour)
    afterwards = first.state()
    first.close()
    bench.wait(lambda: not bench.device.read_limits(cgroup).used, _RELEASE_SECONDS)
    opened(restarted := bench.probe(cgroup))
    return LimitTrial(
        filled, second_opened, second_allocated, beside, afterwards, overfill(restarted), context
    )


def try_view(bench: Bench) -> ViewTrial:
    probe = bench.probe(bench.cgroup(_CAPPED))
    total = opened(probe)["total"]
    nvml = probe.call("nvml_totals", str(bench.root.library), bench.device.index)
    smi = probe.call("smi_total", str(bench.root.path), bench.gpu.uuid)
    reserved = bench.device.memory().reserved
    return ViewTrial(
        total, nvml["v1"], nvml["v2"], smi["total"], reserved, probe.call("device_total")["total"]
    )


def try_calls(bench: Bench) -> CallsTrial:
    # gpufrac sets no soft limit on dmem.
    soft = 0 if bench.machine.backend == "dmem" else GIB + MIB
    whole, odd = Limits(soft, LIMIT + MIB), Limits(soft and soft + 1, LIMIT + 12345)
    cgroup, busy = bench.cgroup(), bench.cgroup(_CAPPED)
    opened(probe := bench.probe(busy))
    probe.call("fill", LIMIT // 4, STEP)

    def set_(where: Path, limits: Limits) -> int:
        return or_code(lambda: bench.device.set_limits(where, limits)) or 0

    def read() -> Limits | int:
        return or_code(lambda: bench.device.read_limits(cgroup).limits)

    return CallsTrial(
        get_before_set=read(),
        whole_mib_set=whole,
        whole_mib_read=set_(cgroup, whole) or read(),
        odd_bytes_set=odd,
        odd_bytes_read=set_(cgroup, odd) or read(),
        set_above_total=set_(cgroup, Limits(0, bench.device.memory().total + GIB)),
        get_after_clearing=set_(cgroup, UNLIMITED) or read(),
        set_below_use=set_(busy, Limits(0, STEP)),
        # A new cgroup hands no controller down to its children.
        set_without_controller=set_(bench.cgroup(parent=bench.cgroup()), _CAPPED),
        set_on_missing_cgroup=set_(cgroup / "missing", _CAPPED),
    )


def try_managed(bench: Bench) -> ManagedTrial:
    cgroup = bench.cgroup(_CAPPED)
    opened(probe := bench.probe(cgroup))
    free, used = bench.device.memory().free, bench.device.read_limits(cgroup).used
    reply = probe.call("allocate_managed", _MANAGED)
    used_now = bench.device.read_limits(cgroup).used
    charged = None if used is None or used_now is None else used_now - used
    return ManagedTrial(_MANAGED, reply["code"], reply["written"], charged, free - bench.device.memory().free)


def try_survival(bench: Bench, nvml: Nvml) -> SurvivalTrial:
    """It closes `nvml`, so it comes last."""
    cgroup = bench.cgroup(_CAPPED)
    nvml.close()
    bench.device = Nvml(bench.root.library).device(bench.device.index)
    return SurvivalTrial(_CAPPED, or_code(lambda: bench.device.read_limits(cgroup).limits))


def or_code(call: Callable[[], T]) -> T | int:
    try:
        return call()
    except NvmlError as error:
        return error.code
