"""The built file's `__main__`: unpacks the check into a private directory, runs it, and removes that.

Python 3.6 must be able to run this module, since it is what tells the user that a newer one is needed.
"""

import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

PYTHONS = ("3.11", "3.12", "3.13")
MACHINES = ("x86_64", "aarch64")
LIBRARY = "lib"
# As `gpufrac nodecheck` exits when it cannot tell whether gpufrac would work.
UNKNOWN = 3

_RUN = "from gpufrac.commands.nodecheck import command; command(prog_name='gpufrac-node-check')"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class CannotRunError(Exception):
    pass


def find_python() -> str:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise CannotRunError(f"it needs Linux on {' or '.join(MACHINES)}")
    if "{}.{}".format(*sys.version_info) in PYTHONS and sys.executable:
        return sys.executable
    for version in PYTHONS:
        # A version manager's shim is there even for a Python that is not.
        found = shutil.which(f"python{version}")
        if found and _failure([found, "-I", "-c", ""]) is None:
            return found
    raise CannotRunError(
        f"it needs Python {PYTHONS[0]} to {PYTHONS[-1]}, and none is on PATH. "
        "Name one, as in `sudo /path/to/python3.12 gpufrac-node-check`"
    )


def unpack(archive: str) -> str:
    """Into the first place that has room, and from which a native module can be loaded."""
    refusals = []
    usual = (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm", ".", os.environ.get("HOME"))
    for place in filter(None, usual):
        directory = None
        try:
            if os.statvfs(place).f_flag & os.ST_NOEXEC:
                refusals.append(f"{place} is mounted noexec")
                continue
            directory = tempfile.mkdtemp(prefix="gpufrac-node-check-", dir=Path(place).resolve())
            with zipfile.ZipFile(archive) as members:
                members.extractall(directory)
            return directory
        except BaseException as error:
            if directory:
                shutil.rmtree(directory, ignore_errors=True)
            if not isinstance(error, OSError):
                raise
            refusals.append(f"{place}: {error.strerror}")
    raise CannotRunError(
        f"it cannot be unpacked ({'; '.join(refusals)}). "
        "Set TMPDIR to a directory with 100 MB free that is not mounted noexec"
    )


def why_it_does_not_load(python: str, library: Path) -> "str | None":
    command = [python, "-B", "-S", "-P", "-c", "import gpufrac.commands.nodecheck, gpufrac.nodecheck.report"]
    return _failure(command, _environment(library))


def run(python: str, library: Path) -> int:
    """In a child, so that there is a report and nothing is left even if the driver crashes it."""
    child = subprocess.Popen([python, "-S", "-P", "-c", _RUN, *sys.argv[1:]], env=_environment(library))
    for number in _SIGNALS:
        signal.signal(number, lambda received, _: child.send_signal(received))
    if child.wait() < 0:
        if -child.returncode in _SIGNALS:
            raise KeyboardInterrupt
        raise CannotRunError(f"signal {-child.returncode} ended it, perhaps from inside the NVIDIA driver")
    return child.returncode


def report(problem: str) -> None:
    """What little can be said of the machine without the check."""
    lines = [f"gpufrac's node check could not run: {problem}.", ""]
    lines.append(f"Python {platform.python_version()} on {platform.platform()}")
    with suppress(OSError):
        lines.append(Path("/proc/driver/nvidia/version").read_text(errors="replace").partition("  (")[0])
    text = "\n".join(lines) + "\n"
    print(text, end="")
    path = Path(time.strftime("gpufrac-node-check-%Y%m%dT%H%M%SZ.txt", time.gmtime()))
    with suppress(OSError), path.open("x", encoding="utf-8", errors="replace") as file:
        file.write(text)
        print(f"\nThe report is in {path.resolve()}")


def _environment(library: Path) -> "dict[str, str]":
    """The check's probes are Pythons too, and inherit it."""
    return dict(os.environ, PYTHONPATH=str(library), PYTHONNOUSERSITE="1")


def _failure(command: "list[str]", environment: "dict[str, str] | None" = None) -> "str | None":
    """The last line that it printed, if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment)
    return done.stdout.decode(errors="replace").strip().rpartition("\n")[2] if done.returncode else None


def main() -> int:
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        python = find_python()
        directory = unpack(str(Path(__file__).parent))
        try:
            library = Path(directory, LIBRARY)
            failure = why_it_does_not_load(python, library)
            if failure is not None:
                needs = "It needs CPython, on glibc 2.17 or later"
                raise CannotRunError(f"this Python cannot load it ({failure}). {needs}")
            return run(python, library)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    except (CannotRunError, OSError, zipfile.BadZipFile) as error:
        report(str(error))
        return UNKNOWN
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
