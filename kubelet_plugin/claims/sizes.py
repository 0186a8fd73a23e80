"""A prepared claim at the size that a top-up states, or back at its first. Nothing here touches the node."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from dra_driver.approvals import Approval
from dra_driver.errors import GpufracError
from dra_driver.names import Enforcement
from dra_driver.top_ups import Cause, TopUp
from kubelet_plugin.devices.offers import Offer
from kubelet_plugin.records import Record, Resize, Share


class ResizeRefusedError(GpufracError):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def top_ups_of(record: Record, approvals: Mapping[str, Approval]) -> list[tuple[str, str, TopUp]]:
    """Each after its claim's UID and name, the oldest first."""
    found = [(uid, each.name, each.top_up) for uid, each in approvals.items() if each.top_up]
    return sorted((each for each in found if each[2].claim_uid == record.uid), key=lambda e: e[2].generation)


def resized(record: Record, uid: str, name: str, top_up: TopUp, offers: Mapping[str, Offer]) -> Record:
    """Raises ResizeRefusedError. The controller has checked the same, but on what may have changed since."""

    def change(share: Share) -> Share:
        if (size := top_up.size_of(share.share_id)) is None:
            return share
        offer = offers.get(share.gpu)
        if not (offer and share.mode and share.enforcement is Enforcement.CGROUP):
            raise ResizeRefusedError(Cause.NOT_RESIZABLE, f"{share.gpu} cannot change a container's limit")
        if size.limit > size.memory and not (offer.burst.covers(share.mode) and share.mps):
            raise ResizeRefusedError(Cause.FORBIDDEN, f"{share.gpu} allows it no limit above its request")
        # A release that knows no resize keeps a share's size, but forgets which it had first.
        first_limit = share.limit if share.memory == size.first_memory else size.first_memory
        resize = Resize(
            top_up_uid=uid,
            top_up_name=name,
            pod_uid=top_up.pod_uid,
            first_memory=size.first_memory,
            first_limit=share.resize.first_limit if share.resize else first_limit,
        )
        limit = max(size.memory, min(size.limit, offer.capacity))
        return share.model_copy(update={"memory": size.memory, "limit": limit, "resize": resize})

    return record.model_copy(update={"shares": tuple(map(change, record.shares))})


def as_last_resized(record: Record, approvals: Mapping[str, Approval], offers: Mapping[str, Offer]) -> Record:
    """For a claim that has just been planned afresh, after a reboot or the loss of its record.

    Of two top-ups, either may be the one in force. The higher limit harms no container that runs.
    """
    pods = {pod.uid for pod in record.pods}
    for uid, name, top_up in sorted(top_ups_of(record, approvals), key=lambda each: each[2].sizes[0].limit):
        with suppress(ResizeRefusedError):
            record = resized(record, uid, name, top_up, offers) if top_up.pod_uid in pods else record
    return record


def at_first_size(record: Record, is_over: Callable[[Resize], bool]) -> Record:
    def change(share: Share) -> Share:
        if not (share.resize and is_over(share.resize)):
            return share
        first = {"memory": share.resize.first_memory, "limit": share.resize.first_limit, "resize": None}
        return share.model_copy(update=first)

    return record.model_copy(update={"shares": tuple(map(change, record.shares))})
