"""Plans one mode's pods on one GPU, and runs them.

A tenant overreaches and then holds its memory. A neighbour takes its own share, and bursts if it may. Last an
owner claims all that is left of the GPU, so that nobody else can be there, and takes back what was borrowed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dra_driver.devices import PublishedGpu
from dra_driver.event_reasons import EventReason
from dra_driver.names import Enforcement, Mode
from dra_driver.sizes import GIB, MIB, format_size
from gpufrac.selftest.pods import HOLD, Pods, Step, Tenant

SHARE = 2 * GIB
PERCENT = 50

_CONTEXT = GIB
# With less, a borrower and an owner could fit side by side.
_SMALLEST_FOR_RECLAIM = 12 * GIB
_NOTICE_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    mode: Mode
    gpu: PublishedGpu
    enforcement: Enforcement
    share: int
    # The neighbour's ceiling on SMs.
    percent: int | None
    # Why each is left out; None if it is tried.
    no_neighbour: str | None
    no_burst: str | None
    no_reclaim: str | None


@dataclass(frozen=True)
class Run:
    tenant: Mapping[str, Step]
    neighbour: Mapping[str, Step] | None = None
    tenant_survived: bool | None = None
    owner: Mapping[str, Step] | None = None
    borrower_was_told: bool | None = None


def plan_mode(
    mode: Mode, gpus: Sequence[PublishedGpu], taken: Mapping[str, Sequence[int]], avoid: PublishedGpu | None
) -> Plan | None:
    """On the GPU where the most can be tried. `taken` has the size of each share in each pool."""
    plans = [plan for gpu in gpus if (plan := _plan(mode, gpu, taken.get(gpu.pool, ())))]

    def merit(plan: Plan) -> tuple[bool, ...]:
        tried = (not plan.no_neighbour, not plan.no_burst, not plan.no_reclaim)
        return plan.enforcement is Enforcement.CGROUP, *tried, plan.gpu.mode is None, plan.gpu != avoid

    return max(plans, key=merit, default=None)


def _plan(mode: Mode, gpu: PublishedGpu, taken: Sequence[int]) -> Plan | None:
    share = gpu.slot_memory if gpu.slots else SHARE
    spare = gpu.memory - sum(taken)
    fitting = min(spare // share, gpu.max_shares - len(taken))
    # A tenant that a broken limit lets through must find its excess unpromised too.
    lacks_room = fitting < 1 or share < SHARE or (taken and spare < share + 2 * _CONTEXT)
    if (
        mode not in gpu.offers
        or gpu.mode not in (None, mode)
        or gpu.fault
        or gpu.closed
        or gpu.resource_name
        or lacks_room
    ):
        return None
    enforcement = gpu.enforcement
    if enforcement is Enforcement.NONE and mode is Mode.SM_SHARING:
        enforcement = Enforcement.MPS

    no_neighbour = None if fitting >= 2 else "the GPU has room for only one share"
    no_burst = no_neighbour
    if not gpu.burst.covers(mode):
        no_burst = f"burst is off for {mode} on this GPU"
    elif gpu.slots:
        no_burst = "the GPU is split into slots"
    elif spare < 4 * SHARE:
        no_burst = "the GPU has too little to spare"
    no_reclaim = no_burst
    if not no_reclaim and (taken or gpu.mode):
        no_reclaim = "it could disturb the other work on the GPU"
    elif not no_reclaim and (gpu.memory < _SMALLEST_FOR_RECLAIM or gpu.max_shares < 3):
        no_reclaim = "the GPU is too small, or takes too few shares"
    percent = PERCENT if mode is Mode.SM_SHARING and not gpu.slots else None
    return Plan(mode, gpu, enforcement, share, percent, no_neighbour, no_burst, no_reclaim)


def within(size: int) -> int:
    """What surely fits in `size` beside a context."""
    return size - _CONTEXT


def beyond(size: int) -> int:
    return size + 16 * MIB


def borrowed(plan: Plan) -> int:
    """What the neighbour holds in the end."""
    if plan.no_burst:
        return within(plan.share)
    return beyond(plan.share) if plan.no_reclaim else within(plan.gpu.memory - plan.share)


def owned(plan: Plan) -> int:
    return within(plan.gpu.memory - 2 * plan.share)


def run_plan(plan: Plan, pods: Pods) -> Run:
    request = None if plan.gpu.slots else plan.share
    steps = {
        "info": "gpu-alloc --info",
        "smi": "nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits",
        "beyond": f"gpu-alloc {format_size(beyond(plan.share))}",
    }
    tenant = pods.run(Tenant("tenant", request, {}, steps, within(plan.share)))
    if plan.no_neighbour or tenant[HOLD].status:
        return Run(tenant)

    config: dict[str, object] = {"computePercent": plan.percent} if plan.percent else {}
    if not plan.no_burst:
        config["memoryLimit"] = format_size(2 * plan.share if plan.no_reclaim else plan.gpu.memory)
    steps = {"info": "gpu-alloc --info", "within": f"gpu-alloc {format_size(within(plan.share))}"}
    neighbour = pods.run(Tenant("neighbour", request, config, steps, borrowed(plan)))
    survived = pods.is_running("tenant")
    if plan.no_reclaim or neighbour[HOLD].status:
        return Run(tenant, neighbour, survived)

    owner = pods.run(Tenant("owner", plan.gpu.memory - 2 * plan.share, {}, {}, owned(plan)))
    told = not owner[HOLD].status and pods.wait_for_warning(
        "neighbour", EventReason.MEMORY_RECLAIMED, _NOTICE_SECONDS
    )
    return Run(tenant, neighbour, survived and pods.is_running("tenant"), owner, told)
