"""A sandbox's own cgroups: they hold all its processes, so they are also how it is found and ended."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import GpufracError
from sandbox import linux

ROOT = Path("/sys/fs/cgroup")
_KUBELET_NEEDS = ("cpu", "memory", "pids")
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Hierarchy:
    controllers: str
    """As in /proc/self/cgroup: empty for cgroup v2."""
    top: Path
    current: Path


def find_hierarchies(memberships: str, mounts: Sequence[linux.Mount]) -> list[Hierarchy]:
    """The mounted hierarchies among the lines of /proc/self/cgroup."""
    found = []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        kind, options = ("cgroup", set(controllers.split(","))) if controllers else ("cgroup2", set())
        for mount in mounts:
            if mount.type == kind and options <= mount.options and Path(path).is_relative_to(mount.root):
                found.append(
                    Hierarchy(controllers, mount.point, mount.point / Path(path).relative_to(mount.root))
                )
                break
    return found


def own_hierarchies() -> list[Hierarchy]:
    return find_hierarchies(Path("/proc/self/cgroup").read_text(), linux.mounts())


def parents(hierarchies: Sequence[Hierarchy]) -> list[Path]:
    """Where a sandbox's cgroup goes in each hierarchy."""
    if all(hierarchy.controllers for hierarchy in hierarchies):
        raise GpufracError("cgroup v2 is not mounted. Boot with the unified or the hybrid cgroup layout.")
    if not _is_pure_v2(hierarchies):
        return [hierarchy.current for hierarchy in hierarchies]
    # A v2 cgroup that holds processes, as ours does, cannot hand controllers down; an ancestor has to.
    (unified,) = (hierarchy for hierarchy in hierarchies if not hierarchy.controllers)
    for candidate in (unified.current, *unified.current.parents):
        if not candidate.is_relative_to(unified.top):
            break
        if set(_KUBELET_NEEDS) <= set((candidate / "cgroup.subtree_control").read_text().split()):
            return [candidate]
    raise GpufracError(
        "No cgroup above this process hands down the cpu, memory and pids controllers. Enable them with: "
        f"echo +cpu +memory +pids > {unified.top}/cgroup.subtree_control "
        "(in a container, first move its processes to a child cgroup)."
    )


def _is_pure_v2(hierarchies: Sequence[Hierarchy]) -> bool:
    """A v1 hierarchy that the kubelet does not need, such as a VPN client's net_cls, changes nothing."""
    return not any(name in _KUBELET_NEEDS for each in hierarchies for name in each.controllers.split(","))


def find(names: Collection[str]) -> list[Path]:
    """Every cgroup with one of these names, in any hierarchy."""
    found = []
    for hierarchy in own_hierarchies():
        for folder, children, _ in os.walk(hierarchy.top):
            found += [Path(folder, child) for child in children if child in names]
    return found


def create(cgroup: Path) -> None:
    cgroup.mkdir()
    if not (cgroup / "cgroup.controllers").exists():
        # A v1 cpuset starts with no CPUs and takes no process.
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (cgroup / name).exists():
                (cgroup / name).write_text((cgroup.parent / name).read_text())


def join(cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_text("0")


def mount_private(hierarchies: Sequence[Hierarchy]) -> None:
    """Mounts each hierarchy afresh, so that a new cgroup namespace sees its own cgroup as the root."""
    if _is_pure_v2(hierarchies):
        linux.mount("cgroup2", ROOT, "cgroup2")
    else:
        linux.mount("tmpfs", ROOT, "tmpfs", options="mode=755")
        for controllers in (hierarchy.controllers for hierarchy in hierarchies):
            point = ROOT / (controllers.removeprefix("name=") or "unified")
            point.mkdir()
            options = f"none,{controllers}" if controllers.startswith("name=") else controllers
            kind = "cgroup" if controllers else "cgroup2"
            linux.mount(kind, point, kind, options=options)
            if "," in controllers:
                for alias in controllers.split(","):
                    (ROOT / alias).symlink_to(point.name)
    of_component("init").mkdir(parents=True)
    join(of_component("init"))
    root = unified_root()
    for controller in (root / "cgroup.controllers").read_text().split():
        (root / "cgroup.subtree_control").write_text(f"+{controller}")


def unified_root(filesystem: Path = Path("/")) -> Path:
    root = filesystem / ROOT.relative_to("/")
    return root if (root / "cgroup.controllers").exists() else root / "unified"


def of_component(name: str, filesystem: Path = Path("/")) -> Path:
    return unified_root(filesystem) / "system" / name


def destroy(cgroups: Iterable[Path]) -> None:
    """Kills every process in these cgroups and below them, and removes them."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    remaining = list(cgroups)
    while remaining := [cgroup for cgroup in remaining if cgroup.exists()]:
        if time.monotonic() > deadline:
            raise GpufracError(
                f"Processes in {remaining[0]} survive SIGKILL. Check the kernel's log, then retry."
            )
        tree = [Path(folder) for cgroup in remaining for folder, _, _ in os.walk(cgroup, topdown=False)]
        for cgroup in tree:
            _kill_members(cgroup)
        if not all([_remove(cgroup) for cgroup in tree]):  # noqa: C419 (every one must be tried)
            time.sleep(0.02)


def _kill_members(cgroup: Path) -> None:
    try:
        # A process outside the reader's PID namespace is listed as 0, which kill() takes for our own group.
        members = [pid for pid in map(int, (cgroup / "cgroup.procs").read_text().split()) if pid]
    except OSError:
        return
    for pid in members:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    # runc freezes a container for a moment at times, and under v1 a frozen process does not die.
    with contextlib.suppress(OSError):
        if members and (cgroup / "freezer.state").exists():
            (cgroup / "freezer.state").write_text("THAWED")


def _remove(cgroup: Path) -> bool:
    try:
        cgroup.rmdir()
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOENT):
            raise
        return error.errno == errno.ENOENT
    return True
