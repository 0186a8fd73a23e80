"""What one GPU offers: its hardware and what the driver can enforce, cut to the administrator's shape."""

from collections.abc import Collection
from dataclasses import dataclass

from dra_driver.names import Burst, Enforcement, Mode
from dra_driver.sharing import Sharing
from dra_driver.sizes import MIB
from kubelet_plugin.devices.discovery import Gpu, Machine

_CAPACITY_STEP = 100 * MIB
# Before it, MPS refuses every client but root's, and does not keep clients' memory apart.
_VOLTA = (7, 0)


@dataclass(frozen=True)
class Shape:
    """The part of an offer that allocations depend on, which therefore changes only while a GPU is idle."""

    sharing: Sharing
    # Slots that stand in for consumable capacity, where the cluster has none.
    fallback_slots: int | None = None


@dataclass(frozen=True)
class Offer:
    gpu: Gpu
    shape: Shape
    modes: frozenset[Mode]
    # The weakest that any offered fraction gets.
    enforcement: Enforcement
    burst: Burst
    capacity: int
    max_shares: int
    slots: int | None

    @property
    def device_names(self) -> list[str]:
        if self.slots is None or self.gpu.mig:
            return [self.gpu.name]
        return [f"{self.gpu.name}-slot-{number}-of-{self.slots}" for number in range(1, self.slots + 1)]

    @property
    def device_memory(self) -> int:
        return self.capacity // (self.slots or 1) // MIB * MIB

    def enforcement_of(self, mode: Mode) -> Enforcement:
        return _enforcement(self.gpu, mode)


def make_offer(
    machine: Machine, gpu: Gpu, shape: Shape, *, allow_unenforced: bool, withheld: Collection[Mode] = ()
) -> Offer | None:
    """None for a GPU that is excluded, or that headroom leaves nothing of.

    `withheld` modes are left out, and nothing changes that allocations depend on. Such an offer is only for
    publishing: claims that are already allocated are planned with the full one.
    """
    sharing = shape.sharing
    if gpu.mig and not sharing.exclude:  # One plain device, which needs no feature gate.
        return Offer(
            gpu, shape, frozenset({Mode.WHOLE}), Enforcement.NONE, Burst.NONE, gpu.usable_memory, 1, 1
        )
    capacity = (gpu.usable_memory - sharing.headroom) // _CAPACITY_STEP * _CAPACITY_STEP
    if sharing.exclude or capacity <= 0:
        return None

    modes = set(sharing.modes)
    if machine.mps_protocol is None or gpu.description.compute_capability < _VOLTA:
        modes.discard(Mode.SM_SHARING)
    if gpu.limits_problem and not allow_unenforced:
        modes.discard(Mode.TIME_SLICING)
    max_shares = sharing.max_shares
    slots = sharing.replicas
    if slots is None and shape.fallback_slots:
        slots = min(shape.fallback_slots, max_shares) if modes - {Mode.WHOLE} else 1
    if slots not in (None, 1):
        modes.discard(Mode.WHOLE)

    only_mps = modes - {Mode.WHOLE} == {Mode.SM_SHARING}
    burst = (sharing.burst or Burst.SM_SHARING) if why_no_reclaim(machine, gpu) is None else Burst.NONE
    if Mode.SM_SHARING in withheld and (burst is Burst.SM_SHARING or Mode.TIME_SLICING in withheld):
        burst = Burst.NONE
    return Offer(
        gpu=gpu,
        shape=shape,
        modes=frozenset(modes.difference(withheld)),
        enforcement=_enforcement(gpu, Mode.SM_SHARING if only_mps else Mode.TIME_SLICING),
        burst=burst,
        capacity=capacity,
        max_shares=slots or max_shares,
        slots=slots,
    )


def why_no_reclaim(machine: Machine, gpu: Gpu) -> str | None:
    """Why memory lent on this GPU could not be taken back; None if it can."""
    if gpu.limits_problem:
        return "the node has no per-container limits, which need driver r615 and cgroup v2"
    if machine.backend == "dmem":
        return "the node's driver uses the dmem backend, which leaks soft limits"
    if machine.mps_protocol != 3:
        return "the node has no MPS v3 to take memory back"
    return None


def _enforcement(gpu: Gpu, mode: Mode) -> Enforcement:
    if gpu.limits_problem is None:
        return Enforcement.CGROUP
    return Enforcement.MPS if mode is Mode.SM_SHARING else Enforcement.NONE
