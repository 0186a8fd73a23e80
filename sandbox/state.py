"""The state directory: a sandbox's name, its logs, and what `down` needs to clean up after any crash."""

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

_CGROUP_PREFIX = "gpufrac-sandbox-"


@dataclass(frozen=True)
class State:
    path: Path

    @property
    def record(self) -> Path:
        """Marks the directory as a sandbox's."""
        return self.path / "gpufrac-sandbox.json"

    @property
    def socket(self) -> Path:
        return self.path / "control.sock"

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
        self.record.write_text(json.dumps({"cgroup": self.cgroup_name, "directory": self._identity()}))
        self.logs.mkdir(mode=0o700)
        for parent in cgroups.parents(cgroups.own_hierarchies()):
            cgroups.create(parent / self.cgroup_name)

    def cgroups(self) -> list[Path]:
        """The sandbox's cgroups, even if its directory was deleted or renamed."""
        names = {self.cgroup_name}
        with contextlib.suppress(OSError, ValueError, KeyError):
            record = json.loads(self.record.read_text())
            # A copy of a state directory must not end the original's sandbox.
            if record["directory"] == self._identity() and record["cgroup"].startswith(_CGROUP_PREFIX):
                names.add(record["cgroup"])
        return cgroups.find(names)

    def release(self) -> None:
        """Ends the sandbox and removes its files, and no others."""
        cgroups.destroy(self.cgroups())
        if self.record.exists():
            shutil.rmtree(self.logs, ignore_errors=True)
            self.socket.unlink(missing_ok=True)
            self.record.unlink()

    @property
    def cgroup_name(self) -> str:
        # Containers may share the host's cgroups and use the same path.
        owner = Path("/proc/self/ns/pid").readlink()
        return _CGROUP_PREFIX + hashlib.sha256(os.fsencode(f"{owner}{self.path}")).hexdigest()[:12]

    def _identity(self) -> list[int]:
        status = self.path.stat()
        return [status.st_dev, status.st_ino]
