"""Which MPS the driver came with."""

import re
import subprocess
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.host.driver import DriverRoot

PROGRAM = "nvidia-cuda-mps-control"

_HELP_SECONDS = 20
# The loader's, for a program that it cannot run.
_NOT_RUN = (126, 127)


def detect_protocol(root: DriverRoot) -> int | None:
    """3 if the program's help tells of protocols or namespaces, 2 if it does not, None without the program.

    Raises GpufracError if it cannot be run or does not finish, which says nothing of its age.
    """
    if (program := root.program(PROGRAM)) is None:
        return None
    helps = (_help(root, program, *arguments) for arguments in (["-h"], ["-p", "3", "-h"]))
    return 3 if any(re.search("--protocol|namespace", text) for text in helps) else 2


def _help(root: DriverRoot, program: Path, *arguments: str) -> str:
    """From both streams and with any status of its own, since programs differ in how they give it."""
    shown = " ".join([PROGRAM, *arguments])
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=root.environment(),
            timeout=_HELP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise GpufracError(f"`{shown}` gave no answer in {_HELP_SECONDS} s") from None
    except OSError as error:
        raise GpufracError(f"cannot run {program}: {error.strerror}") from error
    if done.returncode < 0 or done.returncode in _NOT_RUN:
        said = " ".join(done.stdout.split())[-400:]
        raise GpufracError(f"`{shown}` failed with status {done.returncode}: {said}")
    return done.stdout
