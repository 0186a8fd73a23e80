"""What the sandbox needs of Linux and Python 3.11 lacks: namespaces, mounts and deep sockets."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

# By their names in /proc/PID/ns. Mount comes last: entering it changes what /proc means.
NAMESPACES = {
    "cgroup": 0x02000000,
    "ipc": 0x08000000,
    "uts": 0x04000000,
    "net": 0x40000000,
    "pid": 0x20000000,
    "mnt": 0x00020000,
}

MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
MS_SHARED = 1 << 20
_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Mount:
    root: str
    point: Path
    type: str
    options: frozenset[str]


def parse_mounts(mountinfo: str) -> list[Mount]:
    found = []
    for line in mountinfo.splitlines():
        fields = line.split(" ")
        kind, _, options = fields[fields.index("-", 6) + 1 :]
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        found.append(Mount(fields[3], Path(point), kind, frozenset(options.split(","))))
    return found


def mounts() -> list[Mount]:
    return parse_mounts(Path("/proc/self/mountinfo").read_text(errors="surrogateescape"))


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _libc.mount(
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode() or None,
    )
    _check(result, f"mount {target}")


def unmount(target: str | Path) -> None:
    """Detaches `target` and everything mounted below it."""
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def enter_namespaces(pid: int, *names: str) -> None:
    """Moves the calling thread into these namespaces of `pid`."""
    for name in names:
        with Path(f"/proc/{pid}/ns/{name}").open("rb") as namespace:
            _check(_libc.setns(namespace.fileno(), NAMESPACES[name]), f"enter the {name} namespace")


def on_own_thread(move: Callable[[], None], action: Callable[[], Result]) -> Result:
    """Namespaces belong to a thread, so a throwaway one makes the `move` to others and acts there."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(move).result()
        return thread.submit(action).result()


def signal_on_parent_death(number: int) -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0), "prctl")


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A name for a socket that fits `sockaddr_un`, however deep its directory lies."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def _check(result: int, action: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{action}: {os.strerror(number)}")
