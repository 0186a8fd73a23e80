"""Finds the running containers that have a claim's shares, by the marker that each share mounts in them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dra_driver.names import Enforcement
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.host import cgroups
from kubelet_plugin.host.driver import HOST_OF_PID_1
from kubelet_plugin.host.nvml import NO_LIMIT, NvmlError
from kubelet_plugin.prepare.cdi import marker_path
from kubelet_plugin.records import Container, PodRef, Record, Share

_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
# The kubelet names a folder in here <namespace>_<name>_<uid> for each pod. The plugin may not read pods.
_POD_LOGS = HOST_OF_PID_1 / "var/log/pods"


@dataclass(frozen=True)
class _Seen:
    """A child of a pod's cgroup, which is where runtimes put a container."""

    cgroup: Path
    name: str
    mount_points: frozenset[str]


class Search:
    """One look at the node, for any number of claims. `running` is each pod's cgroup, by UID."""

    def __init__(self, hardware: Hardware, running: Mapping[str, Path]) -> None:
        self._hardware = hardware
        self._running = running
        self._seen: dict[str, list[_Seen]] = {}

    def pods(self, record: Record) -> list[PodRef]:
        """The claim's running pods. One that is reserved for a PodGroup names none of them."""
        if named := [pod for pod in record.pods if pod.uid in self._running]:
            return named
        marked = (uid for uid in self._running if any(_shares_in(s, record) for s in self._containers(uid)))
        pods = (_pod(uid, record.namespace) for uid in marked)
        return [pod for pod in pods if pod.namespace == record.namespace]

    def holders(self, record: Record, pods: Iterable[PodRef]) -> dict[int, Container]:
        """The container that has each fraction, by its index. Raises if the driver cannot be asked."""
        found: dict[int, Container] = {}
        for pod in pods:
            for seen in self._containers(pod.uid):
                fractions = {i: share for i, share in _shares_in(seen, record).items() if share.is_fraction}
                identifier = _CONTAINER_ID.search(seen.cgroup.name)
                container = Container(
                    id=identifier[0] if identifier else seen.cgroup.name,
                    name=seen.name,
                    pod=pod,
                    cgroup=self._limited_cgroup(seen.cgroup, list(fractions.values())),
                )
                found |= dict.fromkeys(fractions, container)
        return found

    def _containers(self, uid: str) -> list[_Seen]:
        if uid not in self._seen:
            _, children, _ = next(os.walk(self._running[uid]), ("", [], []))  # The pod may have ended.
            self._seen[uid] = [_look_at(self._running[uid] / child, uid) for child in children]
        return self._seen[uid]

    def _limited_cgroup(self, top: Path, shares: Sequence[Share]) -> Path:
        """Where the hook set the limit. With no limit to be found, `top`, which covers every process.

        Under systemd, crun starts a container in <scope>/container. Under any runtime, a container may move
        its processes to cgroups of its own. The two look alike, so the driver is asked.
        """
        limited = [share for share in shares if share.enforcement is Enforcement.CGROUP]
        below = [Path(directory) for directory, _, _ in os.walk(top)][1:] if limited else []
        if not below:
            return top
        # Of equals the first wins, which is the highest: on misc a cgroup reads as having its parent's limit.
        return max([top, *below], key=lambda cgroup: max(self._evidence(cgroup, share) for share in limited))

    def _evidence(self, cgroup: Path, share: Share) -> tuple[bool, ...]:
        """Nothing without a limit. A limit may be a dead container's, so: is it in use, and does it fit?"""
        if not self._hardware.hierarchy.has_controller(cgroup):
            return ()
        try:
            reading = self._hardware.device(share.gpu).read_limits(cgroup)
        except NvmlError as error:
            if error.means_no_limit or not cgroup.exists():
                return ()
            raise
        if reading.limits.hard == NO_LIMIT:
            return ()
        return bool(reading.used), reading.limits.hard == share.limit


def _shares_in(seen: _Seen, record: Record) -> dict[int, Share]:
    shares = enumerate(record.shares)
    return {index: share for index, share in shares if marker_path(record, index) in seen.mount_points}


def _look_at(cgroup: Path, pod_uid: str) -> _Seen:
    # Of every process, since some may have mounts of their own.
    mounts: set[str] = set()
    for pid in cgroups.processes(cgroup):
        with suppress(OSError):
            mounts.update(Path(f"/proc/{pid}/mountinfo").read_text(errors="replace").split("\n")[:-1])
    # The kubelet mounts each container's termination log from a directory named after the container.
    name = re.search(rf"/{re.escape(pod_uid)}/containers/([a-z0-9-]+)/", "\n".join(mounts))
    points = (line.split(" ")[4] for line in mounts)
    return _Seen(
        cgroup, name[1] if name else "", frozenset(each for each in points if each.startswith("/dev/"))
    )


def _pod(uid: str, namespace: str) -> PodRef:
    """Its name stays empty where the kubelet keeps its logs elsewhere."""
    with suppress(OSError):
        for folder in _POD_LOGS.glob(f"*_*_{uid}"):
            namespace, name, _ = folder.name.split("_", 2)
            return PodRef(namespace=namespace, name=name, uid=uid)
    return PodRef(namespace=namespace, name="", uid=uid)
