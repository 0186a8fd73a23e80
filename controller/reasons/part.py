"""The reasons for waiting as a part of the controller. Only the leader works them out."""

import time
from dataclasses import replace
from functools import cache

from controller.component import Chore, Part, Shared
from controller.reasons.finder import Finder
from controller.reasons.writer import Writer
from dra_driver.cluster.holds import Hold, read_hold
from dra_driver.cluster.node_filters import read_volumes
from dra_driver.kube import CLAIMS
from dra_driver.watching import Watcher

_TURN_SECONDS = 0.5
# Time alone changes some answers, as when a pod outlasts its grace period.
_LOOK_ANYWAY_SECONDS = 120


def waiting_reasons(shared: Shared) -> Part:
    kube, view = shared.kube, shared.view
    hold_claims = Watcher(kube, CLAIMS.path(), read_hold)

    def holds() -> tuple[Hold, ...]:
        booked = (each.hold for each in hold_claims.snapshot().values() if each.is_booked)
        return tuple(hold for hold in booked if hold and hold.deadline > time.time())

    finder = Finder(
        shared.settings.room,
        lambda: replace(view.snapshot(), holds=holds()),
        lambda pod: read_volumes(pod, kube.find),
    )
    writer = Writer(kube)
    start_writer = cache(writer.watcher.start)

    def turn() -> None:
        if not shared.leader.leading():
            finder.found.clear()
            return
        view.start()
        start_writer()
        if view.is_current() and writer.watcher.synced.is_set():
            version = hash((view.revision, repr(holds()), time.time() // _LOOK_ANYWAY_SECONDS))
            try:
                finder.update(view.unschedulable.copy(), version)
            finally:
                writer.write(finder.found)

    return Part(watchers=[hold_claims], chores=[Chore(turn, _TURN_SECONDS)])
