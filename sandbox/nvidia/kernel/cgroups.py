"""Identifies cgroups by inode, as the kernel does: a path differs between namespaces, and can be reused."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sandbox import linux

_ROOT = PurePosixPath("/")


@dataclass(frozen=True)
class Cgroup:
    """`path` is as in /proc/PID/cgroup. `lineage` holds its inode, then its ancestors' but the root's."""

    path: PurePosixPath
    lineage: tuple[int, ...]


ROOT_CGROUP = Cgroup(_ROOT, ())


class Hierarchy:
    """The cgroup v2 tree, wherever it is mounted. On a machine without one, everything is in the root.

    Paths are plain text in here: every hook waits for two look-ups, and pathlib would be most of their time.
    """

    def __init__(self) -> None:
        self._mount: str | None = None
        self._top = _ROOT
        for each in linux.mounts():
            top, mount = PurePosixPath(each.root), each.point
            if each.type != "cgroup2" or ".." in top.parts or not (mount / "cgroup.controllers").exists():
                continue  # another filesystem, another cgroup namespace's view, or covered by a later mount
            if self._mount is None or len(top.parts) <= len(self._top.parts):
                self._mount, self._top = str(mount), top

    def of_process(self, proc: Path) -> Cgroup:
        """The cgroup of the process whose /proc directory is `proc`."""
        try:
            lines = (proc / "cgroup").read_text().splitlines()
        except OSError:
            return ROOT_CGROUP
        path = next((line.removeprefix("0::") for line in lines if line.startswith("0::")), "/")
        return self._at(PurePosixPath(path)) or ROOT_CGROUP

    def find(self, name: str, device: int, inode: int) -> Cgroup | None:
        """The cgroup that a caller opened as `name`, or None if that is no cgroup."""
        if self._mount is None or _identity(self._mount)[0] != device:
            return None
        for steps in _candidates(self._mount, name):
            if _identity("/".join([self._mount, *steps])) == (device, inode):
                return self._below_top(steps)
        return None

    def exists(self, cgroup: Cgroup) -> bool:
        below_top = str(cgroup.path).removeprefix(str(self._top))
        return _identity(f"{self._mount}/{below_top}")[1] == cgroup.lineage[0]

    def _at(self, path: PurePosixPath) -> Cgroup | None:
        if self._mount is None or not path.is_relative_to(self._top):
            return None
        return self._below_top(path.parts[len(self._top.parts) :])

    def _below_top(self, steps: Sequence[str]) -> Cgroup | None:
        depths = range(len(steps), 0 if self._top == _ROOT else -1, -1)
        lineage = tuple(_identity(f"{self._mount}/{'/'.join(steps[:depth])}")[1] for depth in depths)
        return Cgroup(self._top / "/".join(steps), lineage) if all(lineage) else None


class Addresses:
    """Where the kernel keeps each cgroup in memory, which is all that the misc backend knows of one.

    The worst case is the rule here: a cgroup takes the place of any older one that had a limit and is gone.
    """

    def __init__(self, hierarchy: Hierarchy) -> None:
        self._hierarchy = hierarchy
        self._by_inode: dict[int, int] = {}
        self._limited: dict[int, Cgroup] = {}

    def of(self, cgroup: Cgroup) -> list[int]:
        """Its own, then its ancestors'."""
        for depth, inode in enumerate(cgroup.lineage):
            if inode not in self._by_inode:
                path = (cgroup.path, *cgroup.path.parents)[depth]
                self._by_inode[inode] = self._allocate(Cgroup(path, cgroup.lineage[depth:]))
        return [self._by_inode[inode] for inode in cgroup.lineage]

    def of_limited(self, cgroup: Cgroup) -> int:
        address = self.of(cgroup)[0]
        self._limited.pop(address, None)
        self._limited[address] = cgroup
        return address

    def _allocate(self, cgroup: Cgroup) -> int:
        inode = cgroup.lineage[0]
        for address, owner in reversed(self._limited.items()):
            if owner.lineage[0] < inode and not self._hierarchy.exists(owner):
                self._limited[address] = cgroup
                return address
        return inode


def _candidates(mount: str, name: str) -> Iterator[list[str]]:
    # The caller's path usually ends in ours. From a private cgroup namespace only a search finds it.
    steps = _steps(name.removeprefix(f"{mount}/"))
    for start in range(len(steps) + 1):
        yield steps[start:]
    for directory, _, _ in os.walk(mount):
        yield _steps(directory.removeprefix(mount))


def _steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step not in ("", ".")]


def _identity(path: str) -> tuple[int, int]:
    """The device and the inode, or zeros."""
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0, 0
    return found.st_dev, found.st_ino
