"""Repairs what prepare left on the node when it is lost, damaged or forgotten.

Running containers keep their limits whatever happens to the plugin's files, since those are in the kernel.
What can be lost is knowing about them, and that is rebuilt from the guard's ledger, the claims themselves,
and the marker that each share mounts in its container.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

from dra_driver.errors import GpufracError
from kubelet_plugin.prepare.holders import Search
from kubelet_plugin.prepare.preparer import Call, Preparer
from kubelet_plugin.records import Container, Record

log = logging.getLogger(__name__)

_ADOPTION_SECONDS = 10


class Recovery:
    def __init__(self, preparer: Preparer) -> None:
        # Set after the first search for claims in use that have no record.
        self.adopted = threading.Event()
        self._preparer = preparer
        self._undecided: set[str] = set()
        self._stopped: set[str] = set()

    def adopt_running_claims(self) -> None:
        """Looks once at each claim that was allocated here before the plugin started."""
        preparer = self._preparer
        approved = preparer.inventory.approved_claims()
        unknown = {uid for uid in approved if preparer.bookings.get(uid) is None}
        unknown = unknown & self._undecided if self.adopted.is_set() else unknown
        running = preparer.hardware.hierarchy.running_pods() if unknown else {}
        search = Search(preparer.hardware, running)
        self._undecided = set()
        for uid in unknown if running else ():
            deadline = time.monotonic() + _ADOPTION_SECONDS
            call = Call(uid, approved[uid].namespace, approved[uid].name, partial(_until, deadline))
            try:
                self._adopt(call, search)
            except GpufracError as error:
                self._undecided.add(uid)
                log.warning("cannot tell whether claim %s/%s is in use: %s", call.namespace, call.name, error)
        self.adopted.set()

    def rewrite_specs(self, *, only_missing: bool = False) -> None:
        """All of them at start, because a driver upgrade changes what they name."""
        preparer = self._preparer
        uids = [record.uid for record in preparer.bookings.records()]
        _each(preparer.repair, (uid for uid in uids if not (only_missing and preparer.cdi.has_claim(uid))))

    def release_abandoned(self) -> None:
        """Asks the API server only about claims whose pods were not running at the last look either."""
        approved = self._preparer.inventory.approved_claims()
        records = [each for each in self._preparer.bookings.records() if each.uid not in approved]
        running = self._preparer.hardware.hierarchy.running_pods() if records else {}
        stopped = {each.uid for each in records if not any(pod.uid in running for pod in each.known_pods)}
        _each(self._preparer.release_if_abandoned, stopped & self._stopped)
        self._stopped = stopped

    def _adopt(self, call: Call, search: Search) -> None:
        if record := self._preparer.adopt(call, partial(self._find_holders, search)):
            for pod in search.pods(record):
                self._preparer.bookings.add_pod(record.uid, pod)
            log.warning("claim %s was in use without a record, and has one again", record.title)

    def _find_holders(self, search: Search, record: Record) -> dict[int, Container] | None:
        """None unless a pod of the claim runs, which it only does once the claim has been prepared."""
        if not (pods := search.pods(record)):
            return None
        holders = search.holders(record, pods)
        for index, holder in holders.items():
            if (share := record.shares[index]).mps:
                instance = self._preparer.mps.restore(share)
                holders[index] = holder.model_copy(update={"mps_instance": instance})
        return holders


def _until(deadline: float) -> float:
    return deadline - time.monotonic()


def _each(repair: Callable[[str], None], uids: Iterable[str]) -> None:
    for uid in uids:
        try:
            repair(uid)
        except GpufracError as error:
            log.warning("cannot repair claim %s: %s", uid, error)
