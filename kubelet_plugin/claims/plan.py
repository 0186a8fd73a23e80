"""Decides, without touching the node, what an allocated claim gets and whether it fits.

Amounts come from the allocation or the slot, never from the user's word, and the node checks them again:
schedulers have been known to over-allocate and to record negative amounts.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dra_driver.claims import Claim
from dra_driver.errors import GpufracError
from dra_driver.fraction_config import RequestConfig
from dra_driver.kube import Json
from dra_driver.names import Burst, Enforcement, Mode
from dra_driver.shares import Grant, allocation_of, read_grants, top_up_parameters
from dra_driver.sharing import DEFAULT_TIER
from dra_driver.sizes import format_size
from dra_driver.wording import comparable
from kubelet_plugin.devices.discovery import Machine
from kubelet_plugin.devices.offers import Offer, why_no_reclaim
from kubelet_plugin.records import MpsAccess, PodRef, Record, Share

# A driver upgrade can move a GPU's capacity a little under a claim for all of it.
_WHOLE_WITHIN = 0.98


@dataclass(frozen=True)
class Plan:
    record: Record
    # One message for each reason that a share runs at its request although it has a higher limit.
    capped: tuple[str, ...]


@dataclass(frozen=True)
class Conflict:
    gpu: str
    reason: str


def plan_claim(claim: Json | Claim, machine: Machine, offers: Mapping[str, Offer]) -> Plan:
    """Raises GpufracError for a claim that this node must not run."""
    if isinstance(claim, Claim):  # As it was released.
        claim = claim.model_dump(by_alias=True)
    if not (allocation := allocation_of(claim)):
        raise GpufracError("the claim is not allocated")
    if top_up_parameters(allocation):
        raise GpufracError("the claim only books the extra memory of a resized pod, and no pod may name it")
    uid, namespace, name = (claim["metadata"][key] for key in ("uid", "namespace", "name"))
    grants = read_grants(allocation, admin_access=True)
    if missing := [grant.gpu for grant in grants if grant.gpu not in offers]:
        raise GpufracError(f"this node no longer offers {missing[0]}: delete the pod to have it placed again")

    shares, capped = [], []
    for grant in grants:
        offer = offers[grant.gpu]
        if grant.admin_access:
            shares.append(_share(grant, offer, None, 0, 0))
            continue
        config = grant.config()
        memory = _amount(grant, offer, config.mode)
        limit = _limit(grant, offer, config, memory)
        if limit > memory and not offer.burst.covers(config.mode):
            capped.append(_why_capped(grant, machine, offer, memory))
            limit = memory
        mps = _mps_access(uid, grants, machine, offers, grant, config)
        shares.append(_share(grant, offer, config.mode, memory, limit, mps))

    pods = tuple(
        PodRef(namespace=namespace, name=consumer["name"], uid=consumer["uid"])
        for consumer in claim["status"].get("reservedFor") or ()
        if consumer["resource"] == "pods"
    )
    record = Record(uid=uid, namespace=namespace, name=name, pods=pods, shares=tuple(shares))
    if conflict := find_conflict(record, offers, {}):
        raise GpufracError(f"the claim's own requests do not go together: {conflict.reason}")
    if len({share.mps for share in record.indivisible_shares}) > 1:
        raise GpufracError(
            "under memoryEnforcement: mps a claim has one computePercent: use a claim for each"
        )
    return Plan(record, tuple(dict.fromkeys(capped)))


def find_conflict(
    record: Record, offers: Mapping[str, Offer], prepared: Mapping[str, Iterable[Share]]
) -> Conflict | None:
    """What keeps `record` from joining the shares that are `prepared` on each GPU."""
    for gpu in record.gpus:
        offer = offers[gpu]
        present = [share for share in prepared.get(gpu, ()) if share.mode]
        for share in record.shares:
            if share.gpu == gpu and share.mode:
                if reason := _why_not_beside(share, present, offer):
                    return Conflict(gpu, reason)
                present.append(share)
    return None


def _why_not_beside(share: Share, present: list[Share], offer: Offer) -> str | None:
    if present and (present[0].mode is not share.mode or share.mode is Mode.WHOLE):
        return f"{share.gpu} already runs in {present[0].mode} mode, so it cannot take a {share.mode} share"
    if len(present) >= offer.max_shares:
        return f"{share.gpu} already has its {offer.max_shares} shares"
    free = offer.capacity - sum(other.memory for other in present)
    if share.memory > free:
        return comparable(
            f"{share.gpu} has {format_size(max(free, 0))} free, less than {format_size(share.memory)}"
        )
    return None


def _share(
    grant: Grant, offer: Offer, mode: Mode | None, memory: int, limit: int, mps: MpsAccess | None = None
) -> Share:
    return Share(
        request=grant.top_request,
        pool=grant.pool,
        device=grant.device,
        share_id=grant.share_id,
        gpu=offer.gpu.name,
        uuid=offer.gpu.uuid,
        mode=mode,
        memory=memory,
        limit=limit,
        enforcement=offer.enforcement_of(mode) if mode and mode is not Mode.WHOLE else Enforcement.NONE,
        mps=mps,
    )


def _amount(grant: Grant, offer: Offer, mode: Mode) -> int:
    where = f"request {grant.request}"
    if grant.device not in offer.device_names:
        raise GpufracError(f"{where}: {grant.device} is no longer offered: delete the pod to place it again")
    if mode not in offer.modes:
        raise GpufracError(
            f"{where}: {offer.gpu.name} does not offer {mode}"
            f" (memoryEnforcement: {offer.enforcement}): use one of gpufrac's own classes"
        )
    if offer.slots:
        return offer.device_memory
    if grant.amount is None:
        if mode is Mode.WHOLE:
            return offer.capacity
        raise GpufracError(
            f"{where}: the allocation records no amount of memory: "
            "turn on the DRAConsumableCapacity gate in the scheduler that placed this pod, "
            "which if it is KAI must be newer than v0.17, then delete the pod"
        )
    text, memory = grant.amount, grant.memory or 0
    if mode is Mode.WHOLE:
        if memory < offer.capacity * _WHOLE_WITHIN:
            raise GpufracError(f"{where}: a whole device cannot be {text}: remove its capacity request")
        return offer.capacity
    if not 0 < memory <= offer.capacity:
        raise GpufracError(f"{where}: {text} is not between 1Mi and the GPU's {format_size(offer.capacity)}")
    return memory


def _limit(grant: Grant, offer: Offer, config: RequestConfig, memory: int) -> int:
    limit = config.limit_on(offer.capacity)
    # Slots round a request up, perhaps past its limit, and several of them make one fraction.
    if limit is None or offer.shape.fallback_slots or (offer.slots and limit < memory):
        return memory
    if limit < memory:
        raise GpufracError(
            comparable(
                f"request {grant.request}: its limit, {format_size(limit)} on this GPU, is below its "
                f"{format_size(memory)}: raise memoryLimit or portionLimit, or remove it"
            )
        )
    return min(limit, offer.capacity)


def _why_capped(grant: Grant, machine: Machine, offer: Offer, memory: int) -> str:
    reason = why_no_reclaim(machine, offer.gpu) or (
        "the node's policy turns burst off"
        if offer.burst is Burst.NONE
        else "the administrator has not turned on time-sliced burst"
    )
    return f"Request {grant.top_request} is limited to its guaranteed {format_size(memory)}, because {reason}"


def _mps_access(
    claim_uid: str,
    grants: Sequence[Grant],
    machine: Machine,
    offers: Mapping[str, Offer],
    grant: Grant,
    config: RequestConfig,
) -> MpsAccess | None:
    offer = offers[grant.gpu]
    if config.mode is not Mode.SM_SHARING:
        # Even a share that never bursts must reach the daemon, to get its own memory back from one that does.
        accounted = config.mode is Mode.TIME_SLICING and offer.burst is Burst.ALL
        return MpsAccess(directory="") if accounted else None

    percent = config.compute_percent
    if replicas := offer.shape.sharing.replicas:
        slots = Counter(other.gpu for other in grants if other.request == grant.request)
        percent = min(percent or 100, max(1, 100 * min(slots.values()) // replicas))
    if machine.mps_protocol != 3:
        return MpsAccess(directory="", compute_percent=percent)
    # A process reaches one server, so a claim that spans tiers goes with its first GPU.
    server = server_name(offers[grants[0].gpu])
    namespace = f"c{hashlib.sha256(claim_uid.encode()).hexdigest()[:20]}_{percent or 100}"
    return MpsAccess(directory=f"{server}/{namespace}", compute_percent=percent)


def server_name(offer: Offer) -> str:
    """A server is a fault domain, so each tier has its own. Under `mps` enforcement a GPU admits only one."""
    tier = offer.shape.sharing.tier
    if tier == DEFAULT_TIER or offer.gpu.limits_problem:
        return "shared"
    return f"tier_{hashlib.sha256(tier.encode()).hexdigest()[:8]}"
