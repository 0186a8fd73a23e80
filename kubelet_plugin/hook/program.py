"""Puts the hook program on the host, where the container runtime runs it."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.host.driver import through_host_mounts
from kubelet_plugin.host.files import write_atomically, write_if_changed

SOURCE = Path(__file__).with_name("hook.c")
# A container image has this, built from SOURCE, in place of a compiler.
PREBUILT = Path(__file__).with_name("gpufrac-hook")

_PROGRAM_SECONDS = 60


def install_hook(destination: Path) -> None:
    """By rename, so that a hook that is running meanwhile comes to no harm."""
    if PREBUILT.exists():
        write_if_changed(destination, PREBUILT.read_bytes(), 0o755)
        return
    stamp = destination.with_suffix(".stamp")
    if not (destination.exists() and stamp.exists() and stamp.read_bytes() == _fingerprint(destination)):
        write_atomically(destination, compile_hook(), 0o755)
        write_atomically(stamp, _fingerprint(destination))


def check_hook(program: Path, *, run: bool) -> None:
    """Raises GpufracError if the container runtime could not run it either."""
    on_host = through_host_mounts(program)  # runc drops noexec from what it mounts into a pod.
    try:
        if run or not os.access(on_host, os.X_OK):
            subprocess.run([on_host], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROGRAM_SECONDS)
    except subprocess.TimeoutExpired:
        raise GpufracError(f"the hook {program} does not finish: check the disk that it is on") from None
    except OSError as error:
        raise GpufracError(
            f"the hook {program} cannot be run ({error.strerror}), so no container would start: "
            "give --hook-dir, in the chart nodes.hookDir, a directory that is not mounted noexec"
        ) from error


def compile_hook() -> bytes:
    compiler = shutil.which("cc") or shutil.which("gcc")
    if compiler is None:
        raise GpufracError("the hook is not built and there is no `cc`: install gcc, or run gpufrac's image")
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "hook")
        command = [compiler, "-static", "-Os", "-s", "-Wall", "-Wextra", "-o", str(output), str(SOURCE)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_PROGRAM_SECONDS)
        except subprocess.TimeoutExpired:
            raise GpufracError(f"{compiler} did not build the hook within {_PROGRAM_SECONDS} s") from None
        if done.returncode:
            raise GpufracError(f"cannot build the hook, which needs a static libc: {done.stderr.strip()}")
        return output.read_bytes()


def _fingerprint(program: Path) -> bytes:
    return hashlib.sha256(SOURCE.read_bytes() + program.read_bytes()).hexdigest().encode()
