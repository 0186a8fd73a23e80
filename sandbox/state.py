"""The state directory: a sandbox's name, its logs, and the record that lets `down` clean up after any crash."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import GpufracError
from sandbox import cgroups

_SOCKET = "control.sock"


@dataclass(frozen=True)
class State:
    path: Path

    @property
    def record(self) -> Path:
        """Marks the directory as a sandbox's, and lists its cgroups."""
        return self.path / "gpufrac-sandbox.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def log(self, component: str) -> Path:
        return self.logs / f"{component}.log"

    def log_end(self, component: str, lines: int = 20) -> str:
        try:
            with self.log(component).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 64 * 1024))
                text = log.read().decode(errors="replace")
        except FileNotFoundError:
            return ""
        return "\n".join(line[:500] for line in text.splitlines()[-lines:])

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """The control socket by a name that fits a Unix address, however long the directory's is."""
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/{_SOCKET}"
        finally:
            os.close(folder)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def claim(self) -> None:
        """Makes an empty directory a sandbox's, with cgroups of its own."""
        if any(self.path.iterdir()):
            raise GpufracError(
                f"{self.path} holds files that are not a sandbox's. Name a new or empty directory."
            )
        planned = [parent / self.cgroup_name for parent in cgroups.parents(cgroups.own_hierarchies())]
        self.record.write_text(json.dumps({"cgroups": list(map(str, planned))}))
        self.logs.mkdir(mode=0o700)
        # They exist only if the directory was deleted under a running sandbox.
        cgroups.destroy(planned)
        for cgroup in planned:
            cgroups.create(cgroup)

    def cgroups(self) -> list[Path]:
        listed = map(Path, json.loads(self.record.read_text() or "{}").get("cgroups", []))
        # A copy of a state directory must not be able to end the original's sandbox.
        return [cgroup for cgroup in listed if cgroup.name == self.cgroup_name]

    def release(self) -> None:
        """Ends the sandbox and removes its files, and no others."""
        if not self.record.exists():
            return
        cgroups.destroy(self.cgroups())
        shutil.rmtree(self.logs, ignore_errors=True)
        (self.path / _SOCKET).unlink(missing_ok=True)
        self.record.unlink()

    @property
    def cgroup_name(self) -> str:
        return f"gpufrac-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:12]}"
