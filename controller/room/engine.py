"""The leader's loop: moves the holds on, and then plans for the pods that wait, highest priority first."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from controller.cluster.view import ClusterView
from controller.room.hold_store import HoldStore
from controller.room.idle_notices import IdleNotices
from controller.room.progress import Progress
from controller.room.reports import HOLDS, PLANNING, Reports
from controller.room.setbacks import Setbacks
from controller.room.steps import apart_from
from dra_driver.cluster.holds import Hold, HoldClaim, Reason, hold_name
from dra_driver.cluster.node_filters import Volumes, read_volumes
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.errors import GpufracError
from dra_driver.kube import Kube
from dra_driver.room.outlook import Outlook
from dra_driver.room.planner import WAITING_SECONDS, Planner
from dra_driver.room.settings import Preemption, RoomSettings

log = logging.getLogger(__name__)

MOST_HOLDS = 64
# Each of these leaves what is free on a GPU unused, for as long as its pod waits.
MOST_WAITING_HOLDS = 8
# No new plan is begun after this much of a turn, so that room that has come free is handed over promptly.
_PLANNING_SECONDS = 0.2
# Pods for which there was no plan are looked at again after a change, but only for a fifth of the time.
_REST_FACTOR, _LEAST_REST_SECONDS = 4, 0.25
_LOOK_ANYWAY_SECONDS = 30.0
_DRY_RUN_AGAIN_SECONDS = 600.0


class Engine:
    """`turn` is for one thread."""

    def __init__(
        self,
        kube: Kube,
        namespace: str,
        own_pod: tuple[str, str],
        settings: RoomSettings,
        leading: Callable[[], bool],
        clock: Callable[[], float] = time.time,
        view: ClusterView | None = None,
    ) -> None:
        self.wake = threading.Event()
        self.planning_seconds = 0.0
        self.store = HoldStore(kube, namespace, own_pod, self.wake.set)
        self.view = view or ClusterView(kube)
        self.view.listeners.append(self._cluster_changed)
        self._kube, self._settings, self._leading, self._clock = kube, settings, leading, clock
        self._setbacks, self._reports = Setbacks(), Reports(kube)
        self._progress = Progress(kube, self.store, settings, self._setbacks, self._look, leading)
        self._notices = IdleNotices(self._reports, settings)
        self._has_holds = False
        # Since the last fresh start: the likenesses of the pods without a plan, the holds that a dry run
        # would have stored, and the time that all that took.
        self._hopeless: set[object] = set()
        self._pretended: list[Hold] = []
        self._spent = 0.0
        self._started = self.view.revision, clock()
        # The cluster's revision and the paused pods, if the last turn got through all the waiting pods.
        self._finished_with: tuple[int, frozenset[str]] | None = None
        # In a dry run, by the waiting pod's UID: when its events were written.
        self._told_at: dict[str, float] = {}

    def turn(self) -> None:
        """Raises GpufracError, after it has done all that it can."""
        claims, leading = self.store.claims(), self._leading()
        self._has_holds = leading and bool(claims)
        HOLDS.set(len(claims) if leading else 0)
        if not leading:
            return
        if self._settings.preemption is not Preemption.ON:
            self.drop_holds()
        if self._settings.preemption is Preemption.OFF:
            return
        is_current = False
        try:
            self.view.start()
            is_current = self.view.is_current()
        finally:
            if not is_current:
                self._tend_blindly()
        if not is_current:
            return
        failure = None
        for claim in sorted(self.store.claims(), key=_awaits_handover, reverse=True):
            try:
                if claim.hold and self._leading():
                    self._progress.advance(claim.hold, self._clock())
                elif not claim.hold:
                    self.store.drop(claim.name)
            except GpufracError as error:  # One hold's trouble must not keep the others waiting.
                failure = GpufracError(f"{claim.name}: {error}")
        self._progress.forget_all_but({each.name for each in self.store.claims()}, self._clock())
        self._notices.tick(self.view.snapshot, self._clock())
        if self.view.waiting:
            self._plan()
        if failure:
            raise failure

    def drop_holds(self) -> None:
        for claim in self.store.claims():
            self.store.drop(claim.name)

    def _tend_blindly(self) -> None:
        """Without a view, holds still end on time, and are taken over before the last leader's pod goes."""
        now = self._clock()
        for claim in self.store.claims():
            if claim.hold and now < claim.hold.deadline:
                self.store.save(claim.hold)
            else:
                self.store.drop(claim.name)

    def _cluster_changed(self) -> None:
        # A hold's pod waits for this. Planning can wait for the next turn.
        if self._has_holds:
            self.wake.set()

    def _look(self) -> Snapshot:
        return replace(self.view.snapshot(), holds=self._holds(self._clock()))

    def _holds(self, now: float) -> tuple[Hold, ...]:
        return (*self.store.in_force(now), *self._pretended)

    def _plan(self) -> None:
        now, (revision, since) = self._clock(), self._started
        rest = max(_LEAST_REST_SECONDS, self._spent * (1 + _REST_FACTOR))
        rest = rest if revision != self.view.revision else max(rest, _LOOK_ANYWAY_SECONDS)
        # A fresh start from the top, half-way through, would never get to the pods of low priority.
        if self._finished_with and now - since >= rest:
            self._hopeless, self._pretended = set(), []
            self._spent, self._started = 0.0, (self.view.revision, now)
        elif self._finished_with == (self.view.revision, self._setbacks.paused(now)):
            return
        began, state = time.monotonic(), (self.view.revision, self._setbacks.paused(now))
        outlook = Outlook(self._look(), self._settings, now, self._setbacks.spared(now))
        self._setbacks.keep_only(outlook.snapshot.pods.keys())
        self._told_at = {uid: at for uid, at in self._told_at.items() if now - at < _DRY_RUN_AGAIN_SECONDS}
        self._finished_with, failure = None, None
        for pod in outlook.waiting():
            try:
                is_planned = pod.uid not in state[1] and self._leading() and self._consider(pod, outlook)
            except GpufracError as error:  # One pod's trouble must not keep the others waiting.
                is_planned, failure = True, GpufracError(f"no room is made for {pod.title}: {error}")
                self._setbacks.pause(pod.uid, now, after_evictions=False)
            if is_planned and time.monotonic() - began > _PLANNING_SECONDS:
                self.wake.set()
                break
        else:
            self._finished_with = state
        self._spent += (took := time.monotonic() - began)
        self.planning_seconds += took
        if failure:
            raise failure

    def _consider(self, pod: Pod, outlook: Outlook) -> bool:
        """Whether it had to plan."""
        holds = self._holds(outlook.now)
        own = next((each for each in holds if each.waiter and each.waiter.uid == pod.uid), None)
        # Its last plan was called off, and a new one would replace what that still owes to moved pods.
        if not own and any(each.name == hold_name(pod.uid) for each in holds):
            return False
        outranks = pod.priority > outlook.lowest_priority or any(
            pod.priority >= p for p in outlook.kept_from.values()
        )
        is_owed = (outlook.left_of_guarantee(pod.namespace) or 0) > 0
        if not (outranks or is_owed or outlook.idle or self._settings.defragment):
            return False
        like = outlook.likeness(pod), own and own.name
        if like in self._hopeless or (len(holds) >= MOST_HOLDS and not own):
            return False
        volumes = read_volumes(pod, self._kube.find)
        with PLANNING.time():
            planner = Planner(outlook, pod, volumes)
            hold = planner.cheapest(moves=self._settings.defragment)
        if hold and not hold.victims and (outlook.is_free_now(hold) or not (outranks or is_owed)):
            outlook.book(hold)  # The scheduler needs no help, but the next pod must not count on this room.
            self._hopeless.add(like)
        elif hold and self._settings.preemption is Preemption.ON and outlook.rests_on_another_plan(hold):
            outlook.book(hold)  # Its turn comes when those evictions show, within a second or so.
            self._hopeless.add(like)
        elif hold:
            self._begin(hold, outlook)
        elif not (pod.priority > outlook.lowest_priority and self._wait(pod, own, planner, outlook, volumes)):
            self._hopeless.add(like)
        return True

    def _begin(self, hold: Hold, outlook: Outlook) -> None:
        assert hold.waiter
        if idle := {each.uid for each in hold.victims if each.reason is Reason.IDLE}:
            self._notices.warn(idle, outlook.snapshot, outlook.now)
        if self._settings.preemption is Preemption.ON:
            self.store.save(hold)
            self._reports.held(hold)
        else:
            self._pretended.append(hold)
            if hold.victims and hold.waiter.uid not in self._told_at:
                self._told_at[hold.waiter.uid] = outlook.now
                self._reports.would_hold(hold, outlook.snapshot)
        outlook.honour(hold)

    def _wait(self, pod: Pod, own: Hold | None, planner: Planner, outlook: Outlook, volumes: Volumes) -> bool:
        """Holds room for a pod that may evict nobody. Whether it has a hold that it did not have before."""
        if self._settings.preemption is not Preemption.ON:
            return False
        if own:
            if outlook.shuts_out_an_equal(own):
                self.store.drop(own.name)
            elif own.deadline - outlook.now < WAITING_SECONDS / 2:
                self._renew(pod, own, outlook, volumes)
            return False
        waiters = [each for each in self.store.in_force(outlook.now) if each.reason is Reason.WAITING]
        last = (
            min(waiters, key=lambda each: each.bookings[0].priority)
            if len(waiters) >= MOST_WAITING_HOLDS
            else None
        )
        if (last and last.bookings[0].priority >= pod.priority) or not (hold := planner.place_to_wait()):
            return False
        if outlook.shuts_out_an_equal(hold):
            return False
        if last:
            self.store.drop(last.name)
        self._begin(hold, outlook)
        return True

    def _renew(self, pod: Pod, own: Hold, outlook: Outlook, volumes: Volumes) -> None:
        """In the same place if it can, since some of the tenants there may have gone already."""
        alone = Outlook(apart_from(own, outlook.snapshot), self._settings, outlook.now)
        if renewed := Planner(alone, pod, volumes, within=own).place_to_wait():
            self.store.save(renewed)
        else:
            self.store.drop(own.name)


def _awaits_handover(claim: HoldClaim) -> bool:
    return bool(claim.hold and claim.hold.reason is not Reason.WAITING and not claim.hold.victims)
