"""Who is calling, and how the machine looks to them: callers live in other mount and pid namespaces."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_NS_GET_PARENT = 0xB702
_MAX_SYMLINKS = 40


@dataclass(frozen=True)
class Caller:
    """Socket credentials. The pid is 0 for a process outside the kernel process's own pid namespace."""

    pid: int
    uid: int
    gid: int

    @property
    def proc(self) -> Path:
        return Path(f"/proc/{self.pid}")

    @property
    def command(self) -> str:
        try:
            return os.fsdecode((self.proc / "cmdline").read_bytes()).replace("\0", " ").strip()
        except OSError:
            return ""

    @property
    def pid_namespace(self) -> int:
        try:
            return (self.proc / "ns/pid").stat().st_ino
        except OSError:
            return 0

    def pid_of(self, other: "Caller") -> int:
        """The pid that `other` has in this caller's namespace, or 0 if it has none there."""
        try:
            depth, pids = len(self._pids()), other._pids()
            if depth == 1 or (
                depth <= len(pids) and other._ancestor(len(pids) - depth) == self.pid_namespace
            ):
                return pids[depth - 1]
        except OSError:
            pass  # one of the two has just exited
        return 0

    def path(self, name: str | Path, inside: Path | None = None) -> Path:
        """Where the kernel process finds the caller's file `name`; `inside` stands for a chroot."""
        if not inside and not Path(name).is_absolute():
            name = (self.proc / "cwd").readlink() / name
        return _resolve(inside or self.proc / "root", Path(name))

    @contextmanager
    def permissions(self) -> Iterator[None]:
        """Work on a caller's files gets that caller's rights, and what it creates is theirs."""
        if os.geteuid() != 0 or self.uid == 0:
            yield
            return
        own_group = os.getegid()
        os.setegid(self.gid)
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(own_group)

    def read(self, name: str | Path) -> str:
        with self.permissions():
            return self.path(name).read_text()

    def exists(self, name: str | Path) -> bool:
        with self.permissions():
            return self.path(name).exists()

    def _pids(self) -> list[int]:
        """One pid for each namespace, from the kernel process's inwards."""
        status = (self.proc / "status").read_text(errors="replace")
        return [int(pid) for pid in status.partition("\nNSpid:")[2].partition("\n")[0].split()]

    def _ancestor(self, levels: int) -> int:
        namespace = os.open(self.proc / "ns/pid", os.O_RDONLY)
        try:
            for _ in range(levels):
                parent = fcntl.ioctl(namespace, _NS_GET_PARENT)
                os.close(namespace)
                namespace = parent
            return os.fstat(namespace).st_ino
        finally:
            os.close(namespace)


def _resolve(root: Path, name: Path) -> Path:
    """Follows links by hand, since Linux would start an absolute one at our root instead of `root`."""
    current, remaining, links = root, list(name.parts), 0
    while remaining:
        part = remaining.pop(0)
        if part.startswith("/"):
            current = root
        elif part == "..":
            current = root if current == root else current.parent
        elif (current / part).is_symlink():
            if (links := links + 1) > _MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            remaining[:0] = (current / part).readlink().parts
        else:
            current /= part
    return current
