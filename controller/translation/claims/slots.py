"""Covers a fraction with enough equal slots of one GPU, where no GPU hands out memory in any amount."""

import math
from collections.abc import Iterable
from fractions import Fraction

from controller.translation.model import Portion, Size
from dra_driver.devices import GpuKind
from dra_driver.names import DRIVER, IDLE, MEMORY
from dra_driver.sizes import MIB, format_size

_SLOTS = f'device.attributes["{DRIVER}"].slots'
_SLOT_MEMORY = f'device.capacity["{DRIVER}"].{MEMORY}'
IS_NO_SLOT = f"!has({_SLOTS})"


def slot_counts(amount: Size | Portion, gpus: Iterable[GpuKind]) -> list[int]:
    """How many slots it takes on each GPU that can hold it, the least memory first."""
    covers = []
    for gpu in gpus:
        assert gpu.slots
        slot = gpu.memory // gpu.slots
        count = math.ceil(
            Fraction(amount.request, slot) if isinstance(amount, Size) else amount.request * gpu.slots
        )
        if count <= gpu.slots:
            covers.append((count * slot, count))
    return list(dict.fromkeys(count for _, count in sorted(covers)))


def covered_by(amount: Size | Portion, count: int) -> str:
    """CEL for the slots of which `count` cover `amount` and fewer do not, whatever GPUs join later."""
    # A `count` above 1 that reached a shareable device could crash the scheduler.
    terms = [f"has({_SLOTS})"]
    if isinstance(amount, Size):
        terms.append(f"{_compared(amount.request, count)} >= 0")
        terms += [f"{_compared(amount.request, count - 1)} < 0"] if count > 1 else []
    else:
        most, too_few = (min(math.floor(each / amount.request), 1 << 16) for each in (count, count - 1))
        terms += [f"{_SLOTS} > {too_few}", f"{_SLOTS} <= {most}"]
    return " && ".join(terms)


def could_be_free(count: int) -> str:
    """CEL that passes over a GPU in use if all of its slots are needed: the costliest search to fail."""
    return f'{_SLOTS} > {count} || device.attributes["{DRIVER}"].computeMode == "{IDLE}"'


def _compared(size: int, count: int) -> str:
    """A slot's memory, which is whole MiB, against its part of `size`."""
    part = math.ceil(Fraction(size, count * MIB)) * MIB
    return f'{_SLOT_MEMORY}.compareTo(quantity("{format_size(part)}"))'
