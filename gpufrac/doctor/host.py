"""The machine's own files and processes, as seen from the machine or from a pod with hostPID."""

import os
import subprocess
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dra_driver.errors import GpufracError
from kubelet_plugin.host.driver import visible_host

_LARGEST_FILE = 1 << 20
_VERSION_SECONDS = 10


@dataclass(frozen=True)
class Process:
    directory: Path
    arguments: Sequence[str]

    @property
    def name(self) -> str:
        return Path(self.arguments[0]).name.strip()

    def option(self, *names: str) -> str | None:
        """The last value given, as `--name=value` or `--name value`."""
        found = None
        for word, following in zip(self.arguments, [*self.arguments[1:], None], strict=True):
            name, equals, value = word.partition("=")
            if name in names:
                found = value if equals else following
        return found

    def shares_our_files(self) -> bool:
        try:
            return (self.directory / "ns/mnt").samefile("/proc/self/ns/mnt")
        except OSError:
            return False

    def version_text(self) -> str:
        """What its program prints for --version; empty if that cannot be run from here."""
        command = [self.name, "--version"]
        try:
            return subprocess.run(
                command,
                executable=self.directory / "exe",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_VERSION_SECONDS,
            ).stdout
        except (OSError, subprocess.TimeoutExpired):
            return ""


@dataclass(frozen=True)
class Host:
    root: Path

    @classmethod
    def find(cls, root: Path | None = None) -> "Host":
        return cls(root or visible_host() or Path("/"))

    def path(self, name: str | Path) -> Path:
        return self.root / str(name).lstrip("/")

    def glob(self, pattern: str | Path) -> list[Path]:
        """As the host names them."""
        return sorted("/" / each.relative_to(self.root) for each in self.root.glob(str(pattern).lstrip("/")))

    def processes(self) -> Iterator[Process]:
        for directory in self.path("/proc").glob("[0-9]*"):
            try:
                line = (directory / "cmdline").read_bytes()
            except OSError:
                continue
            if line:
                yield Process(directory, os.fsdecode(line).rstrip("\0").split("\0"))

    def toml(self, name: str | Path) -> dict[str, Any] | None:
        """None if there is no such file. Raises GpufracError."""
        try:
            with self.path(name).open("rb") as file:
                data = file.read(_LARGEST_FILE + 1)
            if len(data) > _LARGEST_FILE:
                raise ValueError("it is over 1 MiB")
            return tomllib.loads(data.decode("utf-8-sig"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            raise GpufracError(f"cannot read {name}: {error}") from error
