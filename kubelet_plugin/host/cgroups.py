"""The cgroup v2 hierarchy, which holds both a container's processes and its GPU memory limit."""

import errno
import io
import os
import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import GpufracError

BACKENDS = ("misc", "dmem")

_POD_CGROUP = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})(?:\.slice)?$")


@dataclass(frozen=True)
class Hierarchy:
    mount: Path
    # Where the NVIDIA kernel module keeps limits; None if the kernel offers neither of BACKENDS.
    backend: str | None
    # A backend that the administrator named is taken on trust.
    trusted: bool
    # For those who only look: `require_controller` then enables nothing.
    read_only: bool = False

    @classmethod
    def find(cls, backend: str | None = None, read_only: bool = False) -> "Hierarchy":
        mount = cgroup2_mount(Path("/proc/self/mountinfo").read_text())
        if mount is None:
            raise GpufracError("no cgroup v2 hierarchy is mounted: gpufrac needs the host's /sys/fs/cgroup")
        return cls(mount, backend or detect_backend(mount), trusted=backend is not None, read_only=read_only)

    def of_process(self, pid: int) -> Path:
        if not (lines := _read(f"/proc/{pid}/cgroup").splitlines()):
            raise GpufracError(f"cannot see process {pid}: the plugin needs hostPID")
        relative = next((line[len("0::/") :] for line in lines if line.startswith("0::/")), None)
        if relative is None or ".." in relative.split("/"):
            raise GpufracError(f"process {pid} is outside the plugin's cgroup namespace: run it privileged")
        return self.mount / relative

    def own_container(self) -> Path | None:
        """This process's cgroup, if it runs in a pod."""
        own = self.of_process(os.getpid())
        return own if any(_POD_CGROUP.search(step) for step in own.parts) else None

    def running_pods(self) -> dict[str, Path]:
        """The cgroup of each pod that has a process, by UID, under the cgroupfs or the systemd driver."""
        pods = {}
        for directory, children, _ in os.walk(self.mount):
            if found := _POD_CGROUP.search(directory):
                children.clear()
                if is_populated(Path(directory)):
                    pods[found[1].replace("_", "-")] = Path(directory)
        return pods

    def require_controller(self, cgroup: Path) -> None:
        """Enables the backend's controller for `cgroup` where the runtime has not, or raises GpufracError.

        crun never enables dmem, nor misc before 1.18. A read-only hierarchy tells whether this would work.
        """
        if self.has_controller(cgroup):
            return
        if self.backend not in _words(self.mount / "cgroup.controllers"):
            raise self._lacking(cgroup, "the root cgroup does not have it either")
        for step in reversed(cgroup.relative_to(self.mount).parents):
            if self.backend not in _words(self.mount / step / "cgroup.subtree_control"):
                try:
                    self._hand_down(self.mount / step)
                except OSError as error:
                    cause = f"it cannot be enabled in {self.mount / step} ({error.strerror})"
                    raise self._lacking(cgroup, cause) from error
        if not self.read_only and not self.has_controller(cgroup):
            raise self._lacking(cgroup, "enabling it had no effect")

    def has_controller(self, cgroup: Path) -> bool:
        """The driver would accept a limit on a cgroup without its controller, and never consult it."""
        return self.trusted or self.backend in _words(cgroup / "cgroup.controllers")

    def _hand_down(self, parent: Path) -> None:
        with (parent / "cgroup.subtree_control").open("r+b", buffering=0) as switch:
            if not self.read_only:
                switch.write(f"+{self.backend}".encode())
            elif parent != self.mount and _words(parent / "cgroup.procs"):
                # The kernel's answer: below the root, a cgroup has either processes or controllers to give.
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    def _lacking(self, cgroup: Path, cause: str) -> GpufracError:
        other = ', or use misc with NVreg_RegistryDwords="RmMemacctMode=1"' if self.backend == "dmem" else ""
        return GpufracError(
            f"the container's cgroup lacks the {self.backend} controller, so a limit would not hold, and "
            f"{cause}: enable it in cgroup.subtree_control down to {cgroup.parent}{other}"
        )


def cgroup2_mount(mountinfo: str) -> Path | None:
    """The last mount of the whole hierarchy; earlier ones may lie hidden beneath it.

    One in the usual place comes first: others arrive with a driver container's root, and go with it.
    """
    found = []
    for line in reversed(mountinfo.splitlines()):
        fields, _, filesystem = line.partition(" - ")
        root, mount_point = fields.split()[3:5]
        if filesystem.startswith("cgroup2 ") and root == "/":
            found.append(Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount_point)))
    return min(found, key=lambda mount: not mount.is_relative_to("/sys/fs/cgroup"), default=None)


def detect_backend(mount: Path) -> str | None:
    # The dmem controller may be there and unused: only a GPU in dmem.capacity shows that the driver chose it.
    if any(word.startswith("nvidia/") for word in _words(mount / "dmem.capacity")):
        return "dmem"
    return "misc" if "misc" in _words(mount / "cgroup.controllers") else None


def is_populated(cgroup: Path) -> bool:
    return "populated 1" in _read(f"{cgroup}/cgroup.events")


def processes(cgroup: Path) -> set[int]:
    """Those of the cgroup and of any below it."""
    try:
        is_leaf = cgroup.stat().st_nlink == 2
    except OSError:
        return set()
    directories = [str(cgroup)] if is_leaf else [directory for directory, _, _ in os.walk(cgroup)]
    return {int(pid) for directory in directories for pid in _read(f"{directory}/cgroup.procs").split()} - {0}


def kill(cgroup: Path) -> None:
    try:
        with (cgroup / "cgroup.kill").open("r+b", buffering=0) as switch:
            switch.write(b"1")
    except OSError:  # Linux before 5.14
        for pid in processes(cgroup):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _words(path: Path) -> list[str]:
    return _read(str(path)).split()


def _read(path: str) -> str:
    """Empty if it cannot be read. Without pathlib's buffers, since every container's are polled."""
    try:
        with io.FileIO(path) as file:
            return file.readall().decode()
    except OSError:
        return ""
