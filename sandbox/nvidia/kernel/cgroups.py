"""Identifies cgroups by inode, as the kernel does: a path differs between namespaces, and can be reused."""

import os
from collections.abc import Iterator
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
    """The cgroup v2 tree, wherever it is mounted. On a machine without one, everything is in the root."""

    def __init__(self) -> None:
        self._mount: Path | None = None
        self._top = _ROOT
        for each in linux.mounts():
            top, mount = PurePosixPath(each.root), each.point
            if each.type != "cgroup2" or ".." in top.parts or not (mount / "cgroup.controllers").exists():
                continue  # another filesystem, another cgroup namespace's view, or covered by a later mount
            if self._mount is None or len(top.parts) <= len(self._top.parts):
                self._mount, self._top = mount, top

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
        if self._mount is None or self._mount.stat().st_dev != device:
            return None
        for relative in self._candidates(self._mount, PurePosixPath(name)):
            if _inode(self._mount / relative) == inode:
                return self._at(self._top / relative)
        return None

    def exists(self, cgroup: Cgroup) -> bool:
        return self._at(cgroup.path) == cgroup

    def _at(self, path: PurePosixPath) -> Cgroup | None:
        if self._mount is None or not path.is_relative_to(self._top):
            return None
        relative = path.relative_to(self._top)
        levels = [level for level in (relative, *relative.parents) if self._top / level != _ROOT]
        lineage = tuple(_inode(self._mount / level) for level in levels)
        return Cgroup(path, lineage) if all(lineage) else None

    @staticmethod
    def _candidates(mount: Path, name: PurePosixPath) -> Iterator[PurePosixPath]:
        # The caller's path usually ends in ours. From a private cgroup namespace only a search finds it.
        for start in range(1, len(name.parts) + 1):
            yield PurePosixPath(*name.parts[start:])
        for directory, _, _ in os.walk(mount):
            yield PurePosixPath(directory).relative_to(mount)


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        return 0
