"""A pod's room on a node: booking it, and finding it again when the pod is to get it."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from dra_driver.cluster.fitting import BrokenSelectorError, Fitter, Placement, UndecidedError, amount_on
from dra_driver.cluster.holds import Booking, Place
from dra_driver.cluster.needs import Need
from dra_driver.cluster.node_filters import lacking
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Gpu, Node, Share


def fitter_for(pod: Pod, needs: Sequence[Need]) -> Fitter:
    return Fitter(pod.spec.for_fitter, needs, (), sees_nodes=True)


def places_of(placement: Placement) -> tuple[Place, ...]:
    return tuple(
        Place(pool=each.gpu.pool, mode=each.ask.mode, memory=amount_on(each.ask, each.gpu))
        for each in placement
        if each.ask.mode
    )


def booking_for(pod: Pod, placement: Placement) -> Booking:
    names = {each.need.claim for each in placement}
    return Booking(
        namespace=pod.namespace,
        name=pod.name,
        uid=pod.uid,
        priority=pod.priority,
        node=placement[0].gpu.node,
        places=places_of(placement),
        requests=dict(pod.spec.requests),
        claims=tuple(each.claim for each in pod.claims if each.claim and each.name in names),
    )


def find_booked(pod: Pod, needs: Sequence[Need], booking: Booking, node: Node) -> Placement | None:
    """How `needs` fit into the booked places on `node` as it is given, if they do."""
    booked, pools = Counter(booking.places), {each.pool for each in booking.places}
    # A slice goes on showing the mode of tenants that have just left.
    gpus = tuple(gpu.holding(gpu.shares) for gpu in node.gpus if gpu.pool in pools)
    fitter = fitter_for(pod, needs)
    found = fitter.placements(replace(node, gpus=gpus), lambda placed: Counter(places_of(placed)) <= booked)
    try:
        return next(found, None) if fitter.is_open(node) else None
    except (UndecidedError, BrokenSelectorError):
        return None


def has_room(node: Node, booking: Booking) -> bool:
    for gpu in node.gpus:
        if places := [each for each in booking.places if each.pool == gpu.pool]:
            most_shares = gpu.published.max_shares if gpu.published else 0
            if gpu.mode not in (None, places[0].mode) or len(gpu.shares) + len(places) > most_shares:
                return False
            if sum(each.memory for each in places) > gpu.free:
                return False
    return not lacking(node, booking.requests)


def without(node: Node, gone: Container[str]) -> Node:
    """`node` once the pods with those UIDs have ended, and the claims that only they used are released."""

    def after(gpu: Gpu) -> Gpu:
        if not any(uid in gone for share in gpu.shares for uid in share.pod_uids):
            return gpu
        return gpu.holding(_staying(gpu.shares, gone))

    pods = tuple(pod for pod in node.pods if pod.uid not in gone)
    return replace(node, gpus=tuple(map(after, node.gpus)), pods=pods)


def _staying(shares: Iterable[Share], gone: Container[str]) -> Iterable[Share]:
    for share in shares:
        users = tuple(uid for uid in share.pod_uids if uid not in gone)
        if users == share.pod_uids:
            yield share
        elif users:
            yield replace(share, pod_uids=users)


def with_booking(node: Node, booking: Booking, pod: Pod) -> Node:
    """`node` once `pod` has its room. No pod keeps those shares allocated, so no plan can free them."""

    def after(gpu: Gpu) -> Gpu:
        new = [
            Share(booking.namespace, "", "", (booking.name,), node.name, gpu.pool, each.mode, each.memory)
            for each in booking.places
            if each.pool == gpu.pool
        ]
        # Some of its claims may be allocated already.
        others = (s for s in gpu.shares if s.namespace != booking.namespace or s.claim not in booking.claims)
        return gpu.holding((*others, *new)) if new else gpu

    return replace(node, gpus=tuple(map(after, node.gpus)), pods=(*node.pods, pod))
