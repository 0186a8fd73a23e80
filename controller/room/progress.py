"""Takes a hold one step on: close the GPUs, check the plan again, evict, allocate, and let go.

All that matters is in the hold and in the cluster, so a new leader goes on from wherever the last stopped.
"""

from collections.abc import Callable
from dataclasses import replace

from controller.room.allocations import allocate, allocations_for, rehearse, release_unused
from controller.room.hold_store import HoldStore
from controller.room.reports import Reports
from controller.room.setbacks import Setbacks
from controller.room.steps import Handover, apart_from, called_off, confirmed, handover, remainder
from controller.room.webhook import is_closed
from dra_driver.cluster.disruption_budgets import DISRUPTION_BUDGETS, read_disruption_budget
from dra_driver.cluster.holds import Booking, Hold, Reason
from dra_driver.cluster.node_filters import Volumes, read_volumes
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.errors import GpufracError
from dra_driver.kube import ApiError, Kube
from dra_driver.pod_actions import evict
from dra_driver.room.outlook import Outlook
from dra_driver.room.settings import RoomSettings

# By then the scheduler and every replica know of a hold, and allocations that were under way have shown.
SETTLE_SECONDS = 0.5
# Before evictions that were refused, or an allocation that the scheduler has cleared, are tried again.
_AGAIN_SECONDS = 1.0


class Progress:
    """For the leader's one thread. Its methods raise GpufracError, and can then simply be called again."""

    def __init__(
        self,
        kube: Kube,
        store: HoldStore,
        settings: RoomSettings,
        setbacks: Setbacks,
        look: Callable[[], Snapshot],
        leading: Callable[[], bool],
    ) -> None:
        """`look` gives the cluster as it is at that moment, with the holds in force."""
        self._kube, self._store, self._settings, self._setbacks = kube, store, settings, setbacks
        self._look, self._leading = look, leading
        self._reports = Reports(kube)
        # By the hold's name: since when which GPUs have been closed.
        self._closed: dict[str, tuple[float, tuple[str, ...]]] = {}
        # By the hold's name: the pods that were evicted, which the watch may not show yet.
        self._evicted: dict[str, set[str]] = {}
        # By the hold's name for its evictions, and by the pod's UID for its allocation.
        self._tried_at: dict[str, float] = {}

    def advance(self, stored: Hold, now: float) -> None:
        if now >= stored.deadline:
            self._expire(stored, now)
            return
        hold = self._keep(stored, remainder(stored, self._look()))
        if not hold.bookings:
            return
        if hold.reason is not Reason.WAITING:
            for booking in hold.bookings:
                if booking.replaces or not hold.victims:
                    hold = self._hand_over(hold, booking, now)
        if hold.bookings and self._close(hold, now) and hold.victims:
            self._make_way(hold, now)

    def forget_all_but(self, names: set[str], now: float) -> None:
        self._closed = {name: each for name, each in self._closed.items() if name in names}
        self._evicted = {name: each for name, each in self._evicted.items() if name in names}
        recent = now - _AGAIN_SECONDS
        self._tried_at = {uid: at for uid, at in self._tried_at.items() if at > recent}

    def _keep(self, old: Hold, new: Hold) -> Hold:
        """Stores `new`, or drops the hold if it books nothing any more."""
        booked = {each.uid for each in new.bookings}
        for booking in old.bookings:
            if booking.uid not in booked and old.reason is not Reason.WAITING:
                self._release_unused(booking)
        if new.bookings:
            self._store.save(new)
        else:
            self._store.drop(new.name)
        return new

    def _release_unused(self, booking: Booking) -> None:
        snapshot, pools = self._look(), {each.pool for each in booking.places}
        for name in booking.claims:
            claim = snapshot.claims.get(f"{booking.namespace}/{name}")
            if claim and any(share.pool in pools and not share.pods for share in claim.shares):
                release_unused(self._kube, booking.namespace, name)

    def _expire(self, hold: Hold, now: float) -> None:
        left = remainder(hold, self._look())
        self._keep(hold, hold.model_copy(update={"bookings": ()}))
        if left.bookings and hold.reason is not Reason.WAITING:
            self._reports.abandoned(left, "its deadline passed before the pod had been placed")
            if left.waiter:
                self._setbacks.pause(left.waiter.uid, now, after_evictions=hold.reason is not Reason.FREED)

    def _abandon(self, hold: Hold, now: float, why: str, detail: object = "") -> Hold:
        left = self._keep(hold, called_off(hold))
        self._reports.abandoned(hold, why, detail)
        if hold.waiter:
            self._setbacks.pause(hold.waiter.uid, now, after_evictions=False)
        return left

    def _close(self, hold: Hold, now: float) -> bool:
        """Whether its GPUs have been closed for long enough."""
        since, pools = self._closed.get(hold.name, (now, ()))
        since = since if set(hold.pools) <= set(pools) else now
        is_settled = now - since >= SETTLE_SECONDS
        gpus = [gpu for gpu in self._look().gpus if gpu.pool in hold.pools]
        self._store.book(hold.name, gpus, with_slots=is_settled)
        self._closed[hold.name] = since, hold.pools
        return is_settled

    def _make_way(self, hold: Hold, now: float) -> None:
        evicted = self._evicted.setdefault(hold.name, set())
        if hold.name in self._tried_at or any(each.uid in evicted for each in hold.victims):
            return
        if not all(is_closed(self._kube, claim) for claim in hold.closed_claims):
            return
        snapshot = self._with_fresh_budgets(hold)
        if remainder(hold, snapshot) != hold:
            return
        pod = snapshot.pods[hold.waiter.uid] if hold.waiter else None
        volumes = read_volumes(pod, self._kube.find) if pod else Volumes()
        again = confirmed(hold, Outlook(apart_from(hold, snapshot), self._settings, now), volumes)
        if again and not (self._keep(hold, again).victims and self._close(again, now)):
            return
        self._tried_at[hold.name] = now
        refusal = again and self._rehearse(again, snapshot, now)
        if again and not refusal:
            # The dry runs took time, in which the pod may have gone or the scheduler preempted for it.
            if not pod or self._look().pods.get(pod.uid) == pod:
                self._evict(again, snapshot)
        elif evicted:  # To give up now would waste those evictions, and the rest may yet be allowed.
            raise GpufracError(f"some of the pods in its way cannot be evicted yet. {refusal or ''}")
        elif again:
            self._abandon(again, now, "the API server would refuse a part of the plan", refusal)
        else:
            self._abandon(hold, now, "the plan no longer works in the cluster as it is now")

    def _with_fresh_budgets(self, hold: Hold) -> Snapshot:
        """The watch may not show yet what the last eviction took from a disruption budget."""
        namespaces = {each.namespace for each in hold.victims}
        fresh = [each for name in namespaces for each in self._kube.items(DISRUPTION_BUDGETS.path(name))]
        return replace(self._look(), disruption_budgets=tuple(map(read_disruption_budget, fresh)))

    def _rehearse(self, hold: Hold, snapshot: Snapshot, now: float) -> ApiError | None:
        """Nothing evicts several pods at one stroke, so each write is first tried as a dry run."""
        waiter, victim = hold.waiter, None
        try:
            if waiter and not isinstance(later := handover(waiter, snapshot, now, rehearsal=True), Handover):
                for name, each in allocations_for(snapshot.pods[waiter.uid], later, snapshot).items():
                    rehearse(self._kube, waiter.namespace, name, each)
            for victim in hold.victims:
                evict(self._kube, victim.namespace, victim.name, victim.uid, dry_run=True)
        except ApiError as error:
            if victim:
                self._setbacks.spare(victim.uid, now)
            return error
        return None

    def _evict(self, hold: Hold, snapshot: Snapshot) -> None:
        for victim in hold.victims:
            if self._leading():
                with self._reports.evicting(victim, hold, snapshot):
                    evict(self._kube, victim.namespace, victim.name, victim.uid)
                self._evicted[hold.name].add(victim.uid)

    def _hand_over(self, hold: Hold, booking: Booking, now: float) -> Hold:
        snapshot = self._look()
        placement = handover(booking, snapshot, now)
        if placement is Handover.NEVER:
            if not booking.replaces:
                return self._abandon(hold, now, "the pod no longer fits the room that was made")
            others = tuple(each for each in hold.bookings if each != booking)
            return self._keep(hold, hold.model_copy(update={"bookings": others}))
        if placement is Handover.NOT_YET or booking.uid in self._tried_at:
            return hold
        for name, allocation in allocations_for(snapshot.pods[booking.uid], placement, snapshot).items():
            slots = {
                (each["pool"], each["device"])
                for each in allocation["devices"]["results"]
                if "shareID" not in each
            }
            for claim in self._store.claims():
                if claim.devices & slots:
                    self._store.unbook(claim.name)
            self._store.await_watch(allocate(self._kube, booking.namespace, name, allocation))
        self._tried_at[booking.uid] = now
        return hold
