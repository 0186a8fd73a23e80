"""Keeps what MPS logs small: its files are in memory, and it never rotates them."""

import os
import re
from contextlib import suppress
from pathlib import Path

from dra_driver.sizes import MIB

LARGEST_FILE = MIB
# What a daemon says of each of our own questions, and its answers.
_ROUTINE = re.compile(
    r"\] (Accepting connection\.*|User did not send valid credentials|NEW UI|UI closed"
    r"|Cmd: ?get_.*|\d*|ACTIVE)$"
)


def is_routine(line: str) -> bool:
    return _ROUTINE.search(line) is not None


def cap_files(directory: Path) -> None:
    """Moves the end of each large file to `<name>.1`. It is emptied in place, since MPS keeps it open."""
    for path in directory.rglob("*.log"):
        with suppress(OSError), path.open("r+b") as file:
            status = os.fstat(file.fileno())
            # By the room that it takes: a writer that does not append carries on after a hole.
            if min(status.st_size, status.st_blocks * 512) > LARGEST_FILE:
                file.seek(-LARGEST_FILE, os.SEEK_END)
                end = file.read(LARGEST_FILE)
                file.truncate(0)
                path.with_name(f"{path.name}.1").write_bytes(end)
