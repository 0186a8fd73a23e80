"""Mends what prepare left on the node when it is lost, damaged or forgotten.

Running containers keep their limits whatever happens to the plugin's files, since those are in the kernel.
What can be lost is knowing about them, and that is rebuilt from the guard's ledger, the claims themselves,
and the marker that each share mounts in its container.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin import cgroups
from kubelet_plugin.cdi import marker_path
from kubelet_plugin.preparing import Call, Preparer
from kubelet_plugin.records import Container, PodRef, Record

log = logging.getLogger(__name__)

_ADOPTION_SECONDS = 10
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


class Repairs:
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
        self._undecided = set()
        for uid in unknown if running else ():
            deadline = time.monotonic() + _ADOPTION_SECONDS
            call = Call(uid, approved[uid].namespace, approved[uid].name, partial(_until, deadline))
            try:
                if record := preparer.adopt(call, partial(self._find_holders, running)):
                    log.warning("claim %s was in use without a record, and has one again", record.title)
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

    def _find_holders(self, running: Mapping[str, Path], record: Record) -> dict[int, Container] | None:
        """None unless a pod of the claim runs, which it only does once the claim has been prepared."""
        pods = [pod for pod in record.pods if pod.uid in running]
        holders = {}
        for pod in pods:
            for cgroup in filter(Path.is_dir, running[pod.uid].iterdir()):
                mounts = _mounts(cgroup)
                for index, share in enumerate(record.shares):
                    if share.is_fraction and f" {marker_path(record, index)} " in mounts:
                        instance = self._preparer.mps.provide(share, lambda: 0) if share.mps else None
                        holders[index] = _container(pod, cgroup, mounts, instance)
        return holders if pods else None


def _container(pod: PodRef, cgroup: Path, mounts: str, mps_instance: str | None) -> Container:
    identifier = _CONTAINER_ID.search(cgroup.name)
    # The kubelet mounts each container's termination log from a directory named after the container.
    name = re.search(rf"/{re.escape(pod.uid)}/containers/([a-z0-9-]+)/", mounts)
    return Container(
        id=identifier[0] if identifier else cgroup.name,
        name=name[1] if name else "",
        pod=pod,
        cgroup=cgroup,
        mps_instance=mps_instance,
    )


def _mounts(cgroup: Path) -> str:
    for pid in sorted(cgroups.processes(cgroup)):
        try:
            return Path(f"/proc/{pid}/mountinfo").read_text(errors="replace")
        except OSError:
            continue
    return ""


def _until(deadline: float) -> float:
    return deadline - time.monotonic()


def _each(repair: Callable[[str], None], uids: Iterable[str]) -> None:
    for uid in uids:
        try:
            repair(uid)
        except GpufracError as error:
            log.warning("cannot mend claim %s: %s", uid, error)
