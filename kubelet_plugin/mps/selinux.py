"""Lets confined containers use MPS's directories. A runtime does not relabel what a CDI spec mounts."""

import logging
import os
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

# Without categories, so that every container may use it.
CONTAINER_FILE = b"system_u:object_r:container_file_t:s0"


def is_enabled() -> bool:
    return Path("/sys/fs/selinux").exists()


def label_for_containers(directory: Path) -> None:
    """What is made in it later inherits the label. Links are not followed, since containers write here."""
    try:
        _label(str(directory))
        for _, directories, files, parent in os.fwalk(directory):
            for name in (*directories, *files):
                with suppress(FileNotFoundError):
                    _label(f"/proc/self/fd/{parent}/{name}")
    except OSError as error:
        # A policy that has no such type does not confine containers either.
        log.error(
            "cannot give %s the SELinux label %s, so confined containers cannot reach MPS: %s",
            directory,
            CONTAINER_FILE.decode(),
            error.strerror,
        )


def _label(path: str) -> None:
    os.setxattr(path, "security.selinux", CONTAINER_FILE, follow_symlinks=False)
