"""Which GPUs take no new share although they are well, and what a busy one has yet to change."""

from dataclasses import fields, replace

from pydantic.alias_generators import to_camel

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.sharing import Sharing
from kubelet_plugin.devices.offers import Offer, Shape


def closure(current: Shape, wanted: Shape | None, cordon: str | None) -> Withheld | None:
    """`cordon` is its reason, if there is one. Left open, a busy GPU might never come to be idle."""
    if cordon is not None:
        return Withheld(WithheldReason.CORDONED, "it is cordoned" + (f" ({cordon})" if cordon else ""))
    if wanted and wanted.sharing.exclude:
        message = "the node's policy excludes it, so it leaves gpufrac when its last pod ends"
        return Withheld(WithheldReason.LEAVING, message)
    if tier := _coming_tier(current, wanted):
        return Withheld(WithheldReason.RESERVING, f"it joins the reserved tier {tier} when its last pod ends")
    return None


def with_coming_tier(offer: Offer, wanted: Shape | None) -> Offer:
    """For describing a closed GPU, so that the tier's pods are told that it is what they wait for."""
    if not (tier := _coming_tier(offer.shape, wanted)):
        return offer
    return replace(offer, shape=replace(offer.shape, sharing=replace(offer.shape.sharing, tier=tier)))


def pending_change(current: Shape, wanted: Shape) -> str:
    """The settings that differ, as a policy file spells them."""
    names = [each.name for each in fields(Sharing) if each.name != "reserved"]
    changed = [to_camel(n) for n in names if getattr(current.sharing, n) != getattr(wanted.sharing, n)]
    if current.fallback_slots != wanted.fallback_slots and "replicas" not in changed:
        changed.append("the number of slots")
    return ", ".join(changed)


def _coming_tier(current: Shape, wanted: Shape | None) -> str | None:
    is_coming = wanted and wanted.sharing.reserved and wanted.sharing.tier != current.sharing.tier
    return wanted.sharing.tier if wanted and is_coming else None
