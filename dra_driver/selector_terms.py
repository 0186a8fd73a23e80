"""What a device selector says about a kind of GPU, which narrows the GPUs that a request could get.

A term is a selector, or any part of one. What `cel` cannot decide is taken to match, so budgets and
validation may count too many GPUs, but never too few.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from dra_driver.cel import may_select
from dra_driver.devices import GpuKind, PublishedGpu
from dra_driver.names import MEMORY, OFFER_ATTRIBUTE, Mode

# Only fixed slots and MIG instances have these attributes.
_NO_SLOTS: dict[str, Any] = dict.fromkeys(("slots", "fallback", "resourceName", "profile"))


def terms_of(selectors: Iterable[str]) -> list[str]:
    """What must all hold, each once."""
    return list(dict.fromkeys(selectors))


def allows(term: str, gpu: GpuKind | PublishedGpu) -> bool:
    return _may_select(
        term,
        gpu.slot_memory,
        not gpu.slots,
        gpu.offers,
        tier=gpu.tier,
        productName=gpu.product,
        resourceName=gpu.resource_name,
        reserved=gpu.reserved or None,
        profile=gpu.profile,
        slots=None if gpu.profile else gpu.slots,
        fallback=gpu.fallback if gpu.slots and not gpu.profile else None,
    )


def means_slots(term: str) -> bool:
    """Whether only fixed slots can meet it."""
    return _may_select(term, shareable=False) and not _may_select(term, shareable=True, **_NO_SLOTS)


def means_another_driver(term: str) -> bool:
    """Whether no device of this driver can meet it."""
    return not _may_select(term)


def leaves_out_reserved(term: str) -> bool:
    return not _may_select(term, reserved=True)


@lru_cache(maxsize=1024)  # Thousands of GPUs are a handful of kinds.
def _may_select(
    term: str,
    memory: int | None = None,
    shareable: bool | None = None,
    offers: frozenset[Mode] | None = None,
    **attributes: Any,
) -> bool:
    if offers is not None:
        attributes |= {name: mode in offers for mode, name in OFFER_ATTRIBUTE.items()}
    return may_select(term, attributes, {} if memory is None else {MEMORY: memory}, shareable)
