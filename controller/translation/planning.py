"""Turns one fraction, and the sizes of the GPUs that it could land on, into a ResourceClaim's spec."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from fractions import Fraction

from controller.translation import keys
from controller.translation.model import GpuFraction, Portion, Size, TranslationError, UnknownSizeError
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, CONFIG_API_VERSION, CONFIG_KIND, DRIVER, MEMORY, Mode
from dra_driver.sizes import MIB, format_size, portion_of

# One GPU model reserves varying amounts, so sizes this close count as one.
SAME_SIZE = Fraction(102, 100)
# A request takes no more subrequests.
MOST_BANDS = 8


@dataclass(frozen=True)
class Band:
    """GPU sizes that all give a portion of the smallest. Both ends belong to it."""

    smallest: int
    largest: int


def bands_of(sizes: Iterable[int]) -> list[Band]:
    """Disjoint bands that cover `sizes`, smallest first."""
    bands: list[Band] = []
    for size in sorted(sizes):
        if not bands or size > bands[-1].largest:
            bands.append(Band(size, max(size, portion_of(SAME_SIZE, size))))
    while len(bands) > MOST_BANDS:
        at = min(range(len(bands) - 1), key=lambda i: Fraction(bands[i + 1].largest, bands[i].smallest))
        bands[at : at + 2] = [Band(bands[at].smallest, bands[at + 1].largest)]
    return bands


def plan_claim(fraction: GpuFraction, sizes: Sequence[int], *, queued: bool = False) -> Json:
    """`sizes` matter only to a portion. Under Kueue (`queued`) they must be one. Raises TranslationError."""
    if isinstance(fraction.amount, Size):
        request = {"exactly": _one_device(fraction.mode, fraction.amount.request)}
    else:
        request = _portion_request(fraction.mode, fraction.amount.request, sizes, queued)

    # A `count` above 1 can land twice on one GPU before Kubernetes 1.36, and crashes 1.34's scheduler.
    names = [f"gpu-{index}" for index in range(fraction.devices)] if fraction.devices > 1 else ["gpu"]
    devices: Json = {"requests": [{"name": name, **request} for name in names]}
    if fraction.devices > 1:
        devices["constraints"] = [{"distinctAttribute": f"{DRIVER}/uuid"}]
    if fields := _config(fraction):
        parameters = {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, **fields}
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": parameters}}]
    return {"devices": devices}


def _one_device(mode: Mode, memory: int) -> Json:
    # With the API server's defaults written out, so that the stored spec equals this one.
    return {
        "deviceClassName": CLASS_OF_MODE[mode],
        "allocationMode": "ExactCount",
        "count": 1,
        "capacity": {"requests": {MEMORY: format_size(memory)}},
    }


def _portion_request(mode: Mode, portion: Fraction, sizes: Sequence[int], queued: bool) -> Json:
    asked = f"annotation {keys.PORTION}: {_decimal(portion)[:64]!r}"
    if not sizes:
        raise UnknownSizeError(
            f"{asked} is a portion of a GPU, and no GPU is known to offer {mode}: ask for a size with "
            f"{keys.SIZE}, or give gpufrac the GPUs' size with --gpu-memory"
        )
    bands = [band for band in bands_of(sizes) if portion_of(portion, band.smallest)]
    if not bands:
        raise TranslationError(f"{asked} is less than 1Mi of every GPU: raise it")
    if queued and len(bands) > 1:
        raise TranslationError(
            f"{asked} is a different amount on each GPU size that the pod could land on "
            f"({', '.join(format_size(band.smallest) for band in bands)}), and Kueue admits only one: "
            f"keep the pod to one size with a nodeSelector, or ask for a size with {keys.SIZE}"
        )
    # Even a lone band selects: its amount would be the wrong portion of a size that joins later.
    choices = {
        f"size-{band.smallest // MIB}mi": _one_device(mode, portion_of(portion, band.smallest))
        | {"selectors": [{"cel": {"expression": _selects(band)}}]}
        for band in bands
    }
    if len(choices) == 1:
        return {"exactly": choices.popitem()[1]}
    return {"firstAvailable": [{"name": name, **choice} for name, choice in choices.items()]}


def _selects(band: Band) -> str:
    # The class's selectors run first, so other drivers' devices never get here.
    memory = f'device.capacity["{DRIVER}"].{MEMORY}'
    return (
        f'{memory}.compareTo(quantity("{format_size(band.smallest)}")) >= 0 && '
        f'{memory}.compareTo(quantity("{format_size(band.largest)}")) <= 0'
    )


def _config(fraction: GpuFraction) -> Json:
    amount, percent = fraction.amount, fraction.compute_percent
    fields: Json = {}
    if isinstance(amount, Size) and amount.limit != amount.request:
        fields["memoryLimit"] = format_size(amount.limit)
    if isinstance(amount, Portion) and amount.limit != amount.request:
        fields["portionLimit"] = _decimal(amount.limit)
    if isinstance(amount, Portion) and fraction.mode is Mode.SM_SHARING:
        percent = percent or max(1, math.floor(amount.limit * 100))
    if percent:
        fields["computePercent"] = percent
    return fields


def _decimal(portion: Fraction) -> str:
    return format(Context(prec=40, rounding=ROUND_DOWN).divide(portion.numerator, portion.denominator), "f")
