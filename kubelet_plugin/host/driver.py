"""Where the NVIDIA driver's files are, for this process and on the host, and how to run its programs."""

import os
import re
import stat
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dra_driver.errors import GpufracError

NVML_LIBRARY = "libnvidia-ml.so.1"

# The GPU Operator, GKE, and a driver installed on the host.
USUAL_ROOTS = (Path("/run/nvidia/driver"), Path("/home/kubernetes/bin/nvidia"), Path("/"))
# The host's own view of its files, for a process with hostPID.
HOST_OF_PID_1 = Path("/proc/1/root")

_LIBRARY_DIRS = [
    f"{prefix}{directory}"
    for prefix in ("usr/", "")
    for directory in ("lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")
] + ["usr/lib"]  # Last, since on some hosts it has the 32-bit libraries.
_PROGRAM_DIRS = ("usr/bin", "bin", "usr/sbin", "sbin", "usr/local/bin")
_PROGRAM_SECONDS = 20
_MOST_LINKS = 16


class DriverNotReadyError(GpufracError):
    pass


class DriverReplacedError(GpufracError):
    def __init__(self) -> None:
        super().__init__("the NVIDIA driver was replaced: exiting, to load the new one")


class ProgramRefusedError(GpufracError):
    """A program ran, and chose to exit with an error."""


@dataclass(frozen=True)
class DriverRoot:
    path: Path
    host_path: Path
    # The NVML library itself, not the link to it, so it changes with the driver's version.
    library: Path
    # Where this process sees the host's `/`. A pod's own /dev is only a copy, made when the pod started.
    host_root: Path = Path("/")

    @classmethod
    def find(
        cls, path: Path | None = None, host_path: Path | None = None, host_root: Path | None = None
    ) -> "DriverRoot":
        """Looks under `path`, or else in the usual places. Raises DriverNotReadyError."""
        roots = (path.absolute(),) if path else USUAL_ROOTS
        for root in roots:
            for directory in _LIBRARY_DIRS:
                if library := _file_within(root, root / directory / NVML_LIBRARY):
                    return cls(root, host_path or root, library, host_root or Path("/"))
        raise DriverNotReadyError(
            f"no {NVML_LIBRARY} under {' or '.join(map(str, roots))}: "
            "install the NVIDIA driver, or name its root with --driver-root"
        )

    @property
    def dev_root(self) -> Path:
        return self.path if (self.path / "dev").is_dir() else self.host_root

    @property
    def is_mounted_host(self) -> bool:
        """Whether the root is the host's whole system, seen from a pod."""
        return self.host_path == Path("/") != self.path

    @property
    def version(self) -> str:
        """From the library's file name; empty if that has none."""
        return self.library.name.removeprefix("libnvidia-ml.so.") if self.library.name != NVML_LIBRARY else ""

    def host_lacks(self, path: str) -> bool:
        """Whether the host has nothing at that path. False if this process cannot tell."""
        host = (visible_host() or self.host_root) if self.host_root == Path("/") else self.host_root
        if host == Path("/") and self.host_path != self.path:  # This is a pod, and `/` is its own.
            return False
        seen = host / path.lstrip("/")
        return not seen.exists() and not _follow(host, seen).exists()

    def copy_device_files(self, into: Path = Path("/dev")) -> None:
        """Gives a pod the NVIDIA device files that the host has gained since the pod started."""
        for source in (self.dev_root / "dev").glob("nvidia*") if self.host_root != Path("/") else ():
            with suppress(OSError):  # Usually it is there already.
                if stat.S_ISCHR((found := source.stat()).st_mode):
                    os.mknod(into / source.name, found.st_mode, found.st_rdev)

    def is_current(self) -> bool:
        """False once the driver has been replaced or removed."""
        try:
            return DriverRoot.find(self.path, self.host_path, self.host_root) == self
        except DriverNotReadyError:
            return False

    def on_host(self, path: str) -> str:
        """A path of this process as the host names it. One outside both roots is the same on both."""
        for here, there in ((self.path, self.host_path), (self.host_root, Path("/"))):
            if Path(path).is_relative_to(here):
                return str(there / Path(path).relative_to(here))
        return path

    def program(self, name: str) -> Path | None:
        candidates = (_file_within(self.path, self.path / directory / name) for directory in _PROGRAM_DIRS)
        return next(filter(None, candidates), None)

    def require(self, name: str) -> Path:
        if program := self.program(name):
            return program
        raise GpufracError(f"the driver under {self.host_path} has no {name}: install its compute utilities")

    def environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        programs = [str(self.path / directory) for directory in _PROGRAM_DIRS]
        return {
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), *programs]),
            # The root's own C library lies beside NVIDIA's, and would crash under this system's loader.
            "LD_LIBRARY_PATH": os.pathsep.join([*_own_libc_dir(), str(self.library.parent)]),
            **(extra or {}),
        }

    def run(
        self, command: Sequence[str | Path], *, stdin: str = "", environment: Mapping[str, str] | None = None
    ) -> str:
        """The program's output. Raises GpufracError with its own words if it fails."""
        done = self.attempt(command, stdin=stdin, environment=environment)
        if done.returncode:
            output = done.stderr or done.stdout
            # The toolkit logs much else, and stamps each line with the time.
            errors = re.findall(r'level=error msg="(.*)"', output)
            said = " ".join((errors[-1] if errors else output).split())[-400:]
            # A signal is negative, and the loader exits with 127.
            kind = ProgramRefusedError if 0 < done.returncode < 126 else GpufracError
            raise kind(f"`{_shown(command)}` failed with status {done.returncode}: {said}")
        return done.stdout

    def attempt(
        self, command: Sequence[str | Path], *, stdin: str = "", environment: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """With any status. Raises GpufracError only if the program does not start, or does not finish."""
        try:
            return subprocess.run(
                command,
                input=stdin,
                capture_output=True,
                text=True,
                errors="replace",
                env=self.environment(environment),
                timeout=_PROGRAM_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise GpufracError(f"`{_shown(command)}` gave no answer in {_PROGRAM_SECONDS} s") from None
        except OSError as error:
            raise GpufracError(f"cannot run {command[0]}: {error.strerror}") from error


def _shown(command: Sequence[str | Path]) -> str:
    words = command[2:] if command[0] == "chroot" else command
    return " ".join([Path(words[0]).name, *map(str, words[1:3])])


def visible_host() -> Path | None:
    """The host's own `/`, if this process may look there."""
    return HOST_OF_PID_1 if os.access(HOST_OF_PID_1, os.X_OK) else None


def through_host_mounts(path: Path) -> Path:
    """The same file as the host reaches it, where this process can. A pod's mount has flags of its own."""
    host = visible_host()
    return (host and _file_within(host, host / path.absolute().relative_to("/"))) or path


@cache
def _own_libc_dir() -> tuple[str, ...]:
    with suppress(OSError):
        return tuple(
            re.findall(r" (/\S+)/libc(?:\.so\.6|-[\d.]+\.so)\b", Path("/proc/self/maps").read_text())[:1]
        )
    return ()


def _file_within(root: Path, path: Path) -> Path | None:
    return found if (found := _follow(root, path)).is_file() else None


def _follow(root: Path, path: Path) -> Path:
    """Follows links as the host would: an absolute target starts again at `root`."""
    reached, steps, links = root, list(path.relative_to(root).parts), 0
    while steps:
        step = steps.pop(0)
        if step == "/" or (step == ".." and reached == root):
            reached = root
        elif step == "..":
            reached = reached.parent
        elif (reached / step).is_symlink() and (links := links + 1) <= _MOST_LINKS:
            steps[:0] = (reached / step).readlink().parts
        else:
            reached /= step
    return reached
