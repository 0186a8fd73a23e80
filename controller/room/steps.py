"""What is left to do of a hold, as pure functions of the cluster. Any leader comes to the same answer."""

from collections.abc import Container, Iterable
from dataclasses import replace
from enum import Enum, auto

from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.cluster.fitting import Placement
from dra_driver.cluster.holds import Booking, Hold, Reason
from dra_driver.cluster.node_filters import Volumes, lacking
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.room.bookings import find_booked
from dra_driver.room.defragmenting import empty_again
from dra_driver.room.outlook import Outlook, claims_of, needs_from, once_ended
from dra_driver.room.planner import Planner


class Handover(Enum):
    NOT_YET = auto()
    # The pod would not fit its booking even once the pods that are ending have gone.
    NEVER = auto()


def remainder(hold: Hold, snapshot: Snapshot) -> Hold:
    """Without the victims that are ending and the bookings that are over, and with new replacements named."""
    pods = snapshot.pods
    victims = tuple(each for each in hold.victims if each.uid in pods and not pods[each.uid].ends_by)
    running = {each.uid for each in victims}
    taken = {
        booking.uid
        for each in snapshot.holds
        if each.reason is not Reason.WAITING
        for booking in each.bookings
    }
    bookings = []
    for booking in hold.bookings:
        if booking.replaces and booking.replaces not in running:
            booking = _with_replacement(booking, snapshot, taken)
            taken.add(booking.uid)
        pod = pods.get(booking.uid)
        if not booking.uid or (pod and not (pod.node or pod.ends_by)):
            bookings.append(booking)
    left = hold.model_copy(update={"victims": victims, "bookings": tuple(bookings)})
    return left if left.waiter or left.empties else called_off(left)


def called_off(hold: Hold) -> Hold:
    """Nobody else is evicted, but the pods that have been moved out keep the room that they were promised."""
    staying = {each.uid for each in hold.victims}
    owed = tuple(each for each in hold.bookings if each.replaces and each.replaces not in staying)
    return hold.model_copy(update={"victims": (), "bookings": owed, "closed_claims": ()})


def _with_replacement(booking: Booking, snapshot: Snapshot, taken: Container[str]) -> Booking:
    """Any waiting pod of the same owner will do."""
    siblings = (
        pod
        for pod in snapshot.pods.values()
        # Anybody can name any owner, but only in its namespace does that make a replica.
        if (pod.namespace, pod.replaced_by) == (booking.namespace, booking.owner)
        if not (pod.node or pod.ends_by) and pod.uid not in taken
    )
    if pod := snapshot.pods.get(booking.uid) if booking.uid else next(siblings, None):
        claims = tuple(each.claim for each in pod.claims if each.claim)
        return booking.model_copy(update={"uid": pod.uid, "name": pod.name, "claims": claims})
    return booking


def apart_from(hold: Hold, snapshot: Snapshot) -> Snapshot:
    """For planning `hold` again: only what it owes to pods that have been moved out still counts."""
    others = [each for each in snapshot.holds if each.name != hold.name]
    owed = called_off(hold)
    return replace(snapshot, holds=(*others, owed) if owed.bookings else tuple(others))


def confirmed(hold: Hold, outlook: Outlook, volumes: Volumes) -> Hold | None:
    """`hold` as it should be now, with no more victims and perhaps fewer, or None if it would not work.

    `outlook` is of the cluster `apart_from` the hold.
    """
    tempting: Iterable[str] = ()
    if waiter := hold.waiter:
        pod, moves = outlook.snapshot.pods[waiter.uid], hold.reason is Reason.DEFRAGMENT
        anywhere = Planner(outlook, pod, volumes)
        if not (again := anywhere.cheapest(losses=False)):
            again = Planner(outlook, pod, volumes, within=hold).cheapest(losses=not moves, moves=moves)
            tempting = anywhere.tempting_pools()
    else:
        again = empty_again(outlook, hold)
    if again is None:
        return None
    owed = called_off(hold).bookings
    pools = {*again.pools, *(place.pool for each in owed for place in each.places)}
    others = [pool for pool in tempting if pool not in pools]
    changes = {
        "name": hold.name,
        "deadline": hold.deadline,
        "bookings": (*again.bookings, *owed),
        "pools": tuple(sorted((*pools, *others[: max(0, MOST_DEVICES - len(pools))]))),
        "closed_claims": hold.closed_claims,
    }
    return again.model_copy(update=changes)


def handover(
    booking: Booking, snapshot: Snapshot, now: float, *, rehearsal: bool = False
) -> Placement | Handover:
    """Where to allocate the booked pod's claims now or, for a rehearsal, once the victims have gone."""
    if not (pod := snapshot.pods.get(booking.uid)):
        return Handover.NOT_YET
    if (claims := claims_of(pod, snapshot)) is None:
        return Handover.NOT_YET if booking.replaces else Handover.NEVER
    if not (unallocated := {name: claim for name, claim in claims.items() if not claim.is_allocated}):
        return Handover.NOT_YET  # It is the scheduler's turn.
    needs = needs_from(unallocated, snapshot)
    node = next((each for each in snapshot.nodes if each.name == booking.node), None)
    if not (needs and node):
        return Handover.NEVER
    later = once_ended(node, snapshot, now, (each.uid for hold in snapshot.holds for each in hold.victims))
    if not (then := find_booked(pod, needs, booking, later)):
        return Handover.NEVER
    if rehearsal:
        return then
    # If others have taken the victims' CPU, an allocated claim lets the scheduler preempt them for it.
    if lacking(node, pod.spec.requests) and not lacking(later, pod.spec.requests):
        return Handover.NOT_YET
    return find_booked(pod, needs, booking, node) or Handover.NOT_YET
