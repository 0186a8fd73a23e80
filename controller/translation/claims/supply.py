"""Chooses what a fraction's claim may be met with: a share of any size, slots, or either."""

from collections.abc import Sequence
from dataclasses import replace

from controller.translation.claims.fleet import Fleet
from controller.translation.claims.slots import slot_counts
from controller.translation.model import (
    MOST_SLOTS,
    MOST_SLOTS_APART,
    GpuFraction,
    Portion,
    Size,
    Slots,
    Supply,
    TranslationError,
    UnknownSizeError,
)
from dra_driver.devices import GpuKind
from dra_driver.names import Mode
from dra_driver.sizes import format_size
from dra_driver.wording import comparable

_WHY_SLOTS = "this cluster has no consumable capacity, so its GPUs are split into slots"
_GATE = "turn on the feature gate DRAConsumableCapacity"


def supply_for(
    fraction: GpuFraction, recorded: Supply | None, reachable: Fleet, fleet: Fleet, *, queued: bool
) -> Supply:
    """Raises TranslationError."""
    if isinstance(fraction.amount, Slots):
        return Supply()
    # A pod that matches no node today waits for one, whose GPUs are likely of a kind that is known.
    found = _supply(fraction, reachable, queued) or recorded or _supply(fraction, fleet, queued)
    if found is None and not fleet.consumable_capacity and fraction.mode is not Mode.WHOLE:
        raise UnknownSizeError(
            f"{_WHY_SLOTS}, and none is known to offer {fraction.mode}: "
            "give gpufrac the GPUs' size with --gpu-memory"
        )
    found = found or Supply()
    # Only where there are slots to avoid, so that other clusters' requests stay free of selectors.
    has_slots = fleet.expects_slots or bool(fleet.slotted[fraction.mode])
    if has_slots and not found.slots and fraction.mode is not Mode.WHOLE:
        return replace(found, avoids_slots=True)
    return found


def why_not_apart(count: int, fleet: Fleet, *, queued: bool, scheduler: str) -> str:
    """What keeps a resource name's slots from preferring distinct GPUs, if anything does."""
    obstacles = {
        f"the scheduler takes too long to spread more than {MOST_SLOTS_APART}": count > MOST_SLOTS_APART,
        "Kueue refuses a claim with preferences": queued,
        f"{scheduler:.64} may not read a claim's preferences": scheduler not in ("", "default-scheduler"),
        "the controller has --plain-claims": fleet.plain_claims,
    }
    return next((text for text, applies in obstacles.items() if applies), "")


def slot_warnings(container: str, fraction: GpuFraction, supply: Supply) -> list[str]:
    amount = fraction.amount
    if supply.slots and not isinstance(amount, Slots) and amount.limit != amount.request:
        return [f"container {container} cannot burst to its limit on a GPU in slots: it gets only its slots"]
    return []


def _supply(fraction: GpuFraction, pool: Fleet, queued: bool) -> Supply | None:
    """None if the pool has no GPU to go by."""
    if fraction.mode is Mode.WHOLE:
        if pool.consumable_capacity or pool.slotted[Mode.WHOLE]:
            return Supply() if pool.nodes else None
        # A GPU in several slots is never offered whole, but all of its slots come to the same.
        fraction = replace(fraction, mode=Mode.TIME_SLICING)
    slotted = pool.slotted[fraction.mode]
    if not pool.consumable_capacity:
        return _only_slots(fraction, slotted, queued) if slotted else None

    # These stop being slots as they fall idle, so a claim for slots alone could wait for ever.
    changing = [gpu for gpu in slotted if gpu.fallback]
    sizes = tuple(sorted({*pool.sizes[fraction.mode], *(gpu.memory for gpu in changing)}))
    counts = _counts(fraction, changing if sizes else slotted)
    usable = tuple(count for count in counts if count <= MOST_SLOTS and fraction.devices == 1)
    if sizes:
        return Supply(sizes if isinstance(fraction.amount, Portion) else (), () if queued else usable)
    return Supply(slots=usable[:1] if queued else usable, shares=False) if usable else None


def _counts(fraction: GpuFraction, gpus: Sequence[GpuKind]) -> list[int]:
    assert not isinstance(fraction.amount, Slots)
    return slot_counts(fraction.amount, gpus)


def _only_slots(fraction: GpuFraction, gpus: Sequence[GpuKind], queued: bool) -> Supply:
    if fraction.devices > 1:
        raise TranslationError(
            f"a container asks for {fraction.devices} distinct GPUs, but {_WHY_SLOTS}, and a claim cannot "
            f"keep slots on distinct GPUs: ask for one GPU, or {_GATE}"
        )
    counts = _counts(fraction, gpus)
    if not counts:
        assert isinstance(fraction.amount, Size)
        raise UnknownSizeError(
            comparable(
                f"{_WHY_SLOTS}, and the slots of none add up to {format_size(fraction.amount.request)}: "
                f"ask for {format_size(max(gpu.memory for gpu in gpus))} at most"
            )
        )
    usable = tuple(count for count in counts if count <= MOST_SLOTS)
    if not usable:
        raise TranslationError(
            f"{_WHY_SLOTS}. A container needs {min(counts)} of them, and the scheduler takes too long to "
            f"search for more than {MOST_SLOTS}: ask for less, or lower the plugin's --fallback-slots"
        )
    if queued and len(usable) > 1:
        raise TranslationError(
            f"{_WHY_SLOTS}. A container needs {' or '.join(map(str, sorted(usable)))} of them, depending on "
            "the GPU, and Kueue admits only one count: keep the pod to one size with a nodeSelector"
        )
    return Supply(slots=usable, shares=False)
