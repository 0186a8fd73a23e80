"""Turns one fraction, and the sizes of the GPUs that it could land on, into a ResourceClaim's spec."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from fractions import Fraction

from controller.translation import keys
from controller.translation.claims.slots import IS_NO_SLOT, could_be_free, covered_by
from controller.translation.model import (
    GpuFraction,
    Portion,
    Size,
    Slots,
    Supply,
    TranslationError,
    UnknownSizeError,
)
from dra_driver import mig
from dra_driver.cel import cel_literal
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, CONFIG_API_VERSION, CONFIG_KIND, DRIVER, MEMORY, SLOT_NUMBER, Mode
from dra_driver.policy import resource_class_name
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
    """Disjoint bands that cover `sizes`, smallest first.

    That is the order of preference: it keeps large GPUs for the requests that only they can hold.
    """
    bands: list[Band] = []
    for size in sorted(sizes):
        if not bands or size > bands[-1].largest:
            bands.append(Band(size, max(size, portion_of(SAME_SIZE, size))))
    while len(bands) > MOST_BANDS:
        at = min(range(len(bands) - 1), key=lambda i: Fraction(bands[i + 1].largest, bands[i].smallest))
        bands[at : at + 2] = [Band(bands[at].smallest, bands[at + 1].largest)]
    return bands


def plan_claim(fraction: GpuFraction, supply: Supply, *, queued: bool = False) -> Json:
    """Under Kueue (`queued`) a portion's sizes must be one. Raises TranslationError."""
    amount = fraction.amount
    if isinstance(amount, Slots) and amount.profile:
        of_profile = _selector(f'device.attributes["{DRIVER}"].profile == {cel_literal(amount.profile)}')
        instances = _devices(mig.DEVICE_CLASS, amount.count) | {"selectors": [of_profile]}
        return {"devices": {"requests": [{"name": "gpu", "exactly": instances}]}}
    if isinstance(amount, Slots) and supply.apart:
        return {"devices": _apart(resource_class_name(amount.resource), amount.count)}
    if isinstance(amount, Slots):
        slots = _devices(resource_class_name(amount.resource), amount.count)
        return {"devices": {"requests": [{"name": "gpu", "exactly": slots}]}}
    shares = _shares(fraction, supply.sizes, queued) if supply.shares else {}
    if supply.slots and fraction.devices == 1:
        return {"devices": _with_slots(fraction, amount, shares, supply.slots)}
    shares = shares or _shares(fraction, supply.sizes, queued)
    request = _one_of(_off_slots(shares) if supply.avoids_slots else shares)

    # A `count` above 1 can land twice on one GPU before Kubernetes 1.36, and crashes 1.34's scheduler.
    names = [f"gpu-{index}" for index in range(fraction.devices)] if fraction.devices > 1 else ["gpu"]
    devices: Json = {"requests": [{"name": name, **request} for name in names]}
    # A whole device takes all of its GPU, which keeps the next request off it.
    if fraction.devices > 1 and fraction.mode is not Mode.WHOLE:
        devices["constraints"] = [{"distinctAttribute": f"{DRIVER}/uuid"}]
    if fields := _config(fraction):
        devices["config"] = [_opaque(fields)]
    return {"devices": devices}


def _apart(device_class: str, count: int) -> Json:
    """Slots on distinct GPUs, as under the device plugin, or else any.

    Slots with one number are on distinct GPUs. `distinctAttribute` would say so directly, but it needs a
    feature gate, and Kubernetes 1.34 takes two slots of one GPU for distinct.
    """
    slots = _devices(device_class, count)
    return {
        "requests": [{"name": "gpu", **_one_of({"apart": slots, "any": slots})}],
        "constraints": [{"requests": ["gpu/apart"], "matchAttribute": f"{DRIVER}/{SLOT_NUMBER}"}],
    }


def _with_slots(
    fraction: GpuFraction, amount: Size | Portion, shares: dict[str, Json], counts: Sequence[int]
) -> Json:
    """One GPU: a share if there is one, or else slots. With no `shares`, it needs no feature gate."""
    mode = Mode.TIME_SLICING if fraction.mode is Mode.WHOLE else fraction.mode
    shares = _off_slots(shares)
    slots = {
        f"slots-{count}": _devices(CLASS_OF_MODE[mode], count)
        | {"selectors": [_selector(covered_by(amount, count)), _selector(could_be_free(count))]}
        for count in counts[: MOST_BANDS - len(shares)]
    }
    devices: Json = {"requests": [{"name": "gpu", **_one_of(shares | slots)}]}
    if max(counts) > 1:
        devices["constraints"] = [{"matchAttribute": f"{DRIVER}/uuid"}]
    # A memory limit would apply to each slot, so slots get none.
    fields = _config(fraction)
    for_slots = {name: value for name, value in fields.items() if name == "computePercent"}
    config = [
        _opaque(own) | ({"requests": [f"gpu/{name}" for name in choices]} if shares and slots else {})
        for choices, own in ((shares, fields), (slots, for_slots))
        if choices and own
    ]
    return devices | ({"config": config} if config else {})


def _off_slots(shares: dict[str, Json]) -> dict[str, Json]:
    # By attribute, since Kueue's selectors cannot read allowMultipleAllocations.
    return {
        name: share | {"selectors": [_selector(IS_NO_SLOT), *share.get("selectors", ())]}
        for name, share in shares.items()
    }


def _one_of(choices: dict[str, Json]) -> Json:
    if len(choices) == 1:
        return {"exactly": next(iter(choices.values()))}
    return {"firstAvailable": [{"name": name, **choice} for name, choice in choices.items()]}


def _opaque(fields: Json) -> Json:
    parameters = {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, **fields}
    return {"opaque": {"driver": DRIVER, "parameters": parameters}}


def _selector(expression: str) -> Json:
    return {"cel": {"expression": expression}}


def _devices(device_class: str, count: int = 1) -> Json:
    # With the API server's defaults written out, so that the stored spec equals this one.
    return {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": count}


def _one_device(mode: Mode, memory: int) -> Json:
    return _devices(CLASS_OF_MODE[mode]) | {"capacity": {"requests": {MEMORY: format_size(memory)}}}


def _shares(fraction: GpuFraction, sizes: Sequence[int], queued: bool) -> dict[str, Json]:
    """The choices among GPUs with consumable capacity, by name."""
    mode, amount = fraction.mode, fraction.amount
    if isinstance(amount, Size):
        return {"share": _one_device(mode, amount.request)}
    if mode is Mode.WHOLE:
        return {"whole": _devices(CLASS_OF_MODE[mode])}
    assert isinstance(amount, Portion)
    portion = amount.request
    asked = fraction.origin or f"annotation {keys.PORTION}: {_decimal(portion)[:64]!r}"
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
    return {
        f"size-{band.smallest // MIB}mi": _one_device(mode, portion_of(portion, band.smallest))
        | {"selectors": [_selector(_selects(band))]}
        for band in bands
    }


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
