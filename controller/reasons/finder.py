"""Keeps the reason of each pod that waits. A new pod gets its own at once, and the rest take turns."""

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from dra_driver.cluster.node_filters import Volumes
from dra_driver.cluster.pods import Pod
from dra_driver.cluster.snapshot import Snapshot
from dra_driver.room.outlook import Outlook
from dra_driver.room.settings import RoomSettings
from dra_driver.waiting.making_room import RoomFacts, own_hold
from dra_driver.waiting.reasons import Finding
from dra_driver.waiting.unschedulable import undecided
from dra_driver.waiting.verdict import missing_classes, waiter_of, why_waiting

log = logging.getLogger(__name__)

# No further kind of pod is begun after this much of a turn.
_TURN_SECONDS = 0.1
# So looking again at pods that have a reason takes under 3% of a core, however fast the cluster changes.
_REST_FACTOR = 35


@dataclass(frozen=True, slots=True)
class Found:
    pod: Pod
    # Empty for a pod that does not wait for anything of ours.
    findings: tuple[Finding, ...]
    # The cluster's version that they were worked out from, and when.
    version: object
    at: float
    # Since when it has had these reasons, in whatever words.
    since: float


def same_reasons(one: Collection[Finding], other: Collection[Finding]) -> bool:
    return [each.reason for each in one] == [each.reason for each in other]


class Finder:
    """For one thread."""

    def __init__(
        self,
        settings: RoomSettings,
        look: Callable[[], Snapshot],
        volumes_of: Callable[[Pod], Volumes],
        clock: Callable[[], float] = time.monotonic,
        effort: Callable[[], float] = time.thread_time,
    ) -> None:
        # By the pod's UID.
        self.found: dict[str, Found] = {}
        self._settings, self._look, self._volumes_of = settings, look, volumes_of
        self._clock, self._effort = clock, effort
        self._rests_until = -math.inf

    def update(self, waiting: Collection[str], version: object) -> None:
        """`waiting` has the pods' UIDs, and `version` changes with the cluster."""
        self.found = found = {uid: each for uid, each in self.found.items() if uid in waiting}
        due = [uid for uid in waiting if uid not in found]
        if is_rested := self._clock() >= self._rests_until:
            outdated = (uid for uid, each in found.items() if each.version != version)
            due += sorted(outdated, key=lambda uid: found[uid].at)
        if not due:
            return
        began = self._effort()
        try:
            self._find(due, version, began + _TURN_SECONDS)
        finally:
            if is_rested:
                self._rests_until = self._clock() + (self._effort() - began) * _REST_FACTOR

    def _find(self, due: list[str], version: object, deadline: float) -> None:
        snapshot, now = self._look(), self._clock()
        outlook = Outlook(snapshot, self._settings, time.time())
        of_kind: dict[object, tuple[Finding, ...]] = {}
        for pod in filter(None, map(snapshot.pods.get, due)):
            kind = outlook.likeness(pod), pod.replaced_by, own_hold(pod.uid, snapshot)
            if kind not in of_kind:
                if of_kind and self._effort() > deadline:
                    continue
                try:
                    of_kind[kind] = self._why(pod, snapshot, outlook.now)
                except Exception:  # One pod's trouble must not leave the others without a reason.
                    log.exception("cannot work out why %s waits", pod.title)
                    of_kind[kind] = (undecided("the controller failed to work it out, and its log says why"),)
            old, findings = self.found.get(pod.uid), of_kind[kind]
            since = old.since if old and same_reasons(old.findings, findings) else now
            self.found[pod.uid] = Found(pod, findings, version, now, since)

    def _why(self, pod: Pod, snapshot: Snapshot, now: float) -> tuple[Finding, ...]:
        if not (waiter := waiter_of(pod, snapshot)):
            return ()
        room = RoomFacts(self._settings, self._volumes_of(pod), now)
        return tuple(missing_classes(waiter.needs, snapshot.classes)) or tuple(
            why_waiting(waiter, snapshot, room)
        )
