"""Which MPS the driver came with."""

import re
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.host.driver import DriverRoot

PROGRAM = "nvidia-cuda-mps-control"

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
    done = root.attempt([program, *arguments])
    output = done.stdout + done.stderr
    if done.returncode < 0 or done.returncode in _NOT_RUN:
        shown, said = " ".join([PROGRAM, *arguments]), " ".join(output.split())[-400:]
        raise GpufracError(f"`{shown}` failed with status {done.returncode}: {said}")
    return output
