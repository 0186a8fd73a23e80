"""Files that a reader, or a crash, never sees half-written.

A claim's files are named by plain text: pathlib is slow for a pod's path, and interns each name that it sees.
"""

import fcntl
import logging
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from dra_driver.errors import GpufracError

log = logging.getLogger(__name__)


def write_atomically(path: Path | str, content: bytes, mode: int = 0o600) -> None:
    # In the same directory, or the container runtime's watch on CDI specs would miss the rename.
    directory, name = os.path.split(path)
    temporary = f"{directory}/.{name}.{threading.get_native_id()}.tmp"
    try:
        try:
            _write(temporary, content, mode)
        except FileNotFoundError:
            Path(directory).mkdir(parents=True, exist_ok=True)
            _write(temporary, content, mode)
        os.replace(temporary, path)
    except OSError as error:
        with suppress(OSError):
            Path(temporary).unlink()
        raise GpufracError(f"cannot write {path}: {error.strerror}") from error


def _write(path: str, content: bytes, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        os.fchmod(descriptor, mode)
        while content:
            content = content[os.write(descriptor, content) :]
    finally:
        os.close(descriptor)


def write_if_changed(path: Path | str, content: bytes, mode: int = 0o600) -> None:
    with suppress(OSError), open(path, "rb") as file:
        if file.read() == content:
            return
    write_atomically(path, content, mode)


def exists(path: str) -> bool:
    return os.path.exists(path)


def remove(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.lstat(path)  # A read-only directory refuses to unlink even what is not there.
        os.unlink(path)


def try_to_lock(descriptor: int) -> bool:
    """The lock lasts until the file is closed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove_leftovers(directory: Path, prefix: str = "") -> None:
    """Removes the temporary files of writes that a crash cut short."""
    for leftover in directory.glob(f".{prefix}*.tmp"):
        leftover.unlink(missing_ok=True)


class NewerFormatError(GpufracError):
    pass


class _Header(BaseModel):
    format: int


class Stored(BaseModel):
    """A versioned JSON file. Unknown fields are ignored, so that a release can be rolled back."""

    model_config = ConfigDict(frozen=True)
    FORMAT: ClassVar[int] = 1

    format: int = 1

    def save(self, path: Path | str) -> None:
        write_atomically(path, self.model_dump_json().encode())

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged. Raises NewerFormatError, and leaves that file alone."""
        try:
            content = path.read_bytes()
            if (found := _Header.model_validate_json(content).format) > cls.FORMAT:
                raise NewerFormatError(
                    f"{path} has format {found} and this gpufrac reads up to {cls.FORMAT}: "
                    "run the newer release again, or drain the node and delete this file"
                )
            return cls.model_validate_json(content)
        except FileNotFoundError:
            return None
        except (OSError, ValidationError) as error:
            log.error("ignoring %s, which is damaged: %s", path, " ".join(str(error).split())[:200])
            return None
