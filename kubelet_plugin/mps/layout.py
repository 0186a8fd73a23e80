"""The files through which the plugin and the MPS supervisor work together.

The two are upgraded separately, so everything here must stay readable by every release of either.
"""

import json
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.repeating import poll
from kubelet_plugin.host.files import try_to_lock, write_if_changed
from kubelet_plugin.records import MpsAccess

# Where a container sees its pipe directory.
CONTAINER_PIPE = "/run/nvidia-mps"
# Long enough to try a server on each GPU in turn.
_LOCK_SECONDS = 180


class MpsDownError(GpufracError):
    pass


class MpsSilentError(MpsDownError):
    """Nothing new can rely on MPS, but what runs under it may be well."""


@dataclass(frozen=True)
class Layout:
    directory: Path

    @classmethod
    @cache
    def under(cls, state_dir: Path) -> "Layout":
        return cls(state_dir / "mps")

    @cached_property
    def pipe(self) -> Path:
        return self.directory / "pipe"

    @property
    def logs(self) -> Path:
        return self.directory / "log"

    @property
    def notes(self) -> Path:
        """A file for each namespace that the daemon must have. Only the plugin writes here."""
        return self.directory / "namespaces"

    @cached_property
    def set_aside(self) -> Path:
        """Where pipe directories wait while the daemon makes new ones."""
        return self.directory / "aside"

    @cached_property
    def ready_socket(self) -> Path:
        """Answers only while the daemon is ready, with its protocol and a name for this run of it."""
        return self.directory / "supervisor.sock"

    @property
    def failure(self) -> Path:
        return self.directory / "failure"

    @property
    def configuration(self) -> Path:
        """Only a v3 daemon has one."""
        return self.directory / "daemon.toml"

    def generation(self) -> str:
        """Names the running daemon. Raises MpsDownError with the reason if there is none."""
        return str(self._announcement()["generation"])

    def protocol(self) -> int:
        """The running daemon's. Raises as `generation` does."""
        # The first release's supervisor does not announce it.
        return int(self._announcement().get("protocol", 3 if self.configuration.exists() else 2))

    def _announcement(self) -> Json:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(2)
                connection.connect(str(self.ready_socket))
                return dict(json.loads(connection.recv(4096)))
        except (TimeoutError, BlockingIOError):
            raise MpsSilentError("MPS is not ready: its supervisor does not answer") from None
        except (OSError, ValueError):
            try:
                reason = self.failure.read_text()
            except OSError:
                reason = "its supervisor, `gpufrac mps`, is not running on this node"
            raise MpsDownError(f"MPS is not ready: {reason}") from None

    def is_ready(self) -> bool:
        """Quicker than `generation`, since it does not wait for the supervisor's answer."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
            return connection.connect_ex(str(self.ready_socket)) == 0

    def node_has_claims(self) -> bool:
        return any(self.directory.parent.glob("claims/*.json"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held around any change to servers or namespaces, by whichever process makes it."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / "lock").open("a") as lock:
            if not poll(lambda: try_to_lock(lock.fileno()), _LOCK_SECONDS, 0.002):
                raise MpsSilentError(
                    f"MPS is not ready: another change has been running for more than {_LOCK_SECONDS} s"
                )
            yield

    def make_pipe_directory(self, directory: str = "") -> None:
        """Containers bind-mount it, so it outlives any daemon."""
        path = self.pipe
        for step in ("", *Path(directory).parts):
            path /= step
            if not path.is_dir():
                path.mkdir(parents=True, exist_ok=True)
                path.chmod(0o755)

    def remove_stale_sockets(self) -> None:
        """The directories stay: a container would never see one that was deleted and made again."""
        for path in list(self.pipe.rglob("*")):
            if path.is_socket() or path.suffix == ".pid":
                path.unlink(missing_ok=True)

    def offer_gpus(self, uuids: Iterable[str]) -> None:
        """Notes the GPUs that a new server gets, whichever process starts it."""
        write_if_changed(self.directory / "gpus", "\n".join(sorted(uuids)).encode())

    def offered_gpus(self) -> list[str]:
        """Empty under a plugin that notes none. A server then gets every GPU."""
        try:
            return (self.directory / "gpus").read_text().split()
        except FileNotFoundError:
            return []

    def want(self, access: MpsAccess) -> None:
        """Notes a namespace that every later daemon must have too."""
        write_if_changed(self._note(access), str(access.compute_percent or "").encode())

    def forget(self, access: MpsAccess) -> None:
        self._note(access).unlink(missing_ok=True)

    def wanted(self) -> list[MpsAccess]:
        return [
            MpsAccess(
                directory=note.name.replace(".", "/"),
                compute_percent=int(text) if (text := note.read_text()).isdigit() else None,
            )
            for note in sorted(self.notes.glob("[!.]*"))
        ]

    def wanted_directories(self) -> set[str]:
        """Quicker than `wanted`, and needs no lock."""
        return {note.name.replace(".", "/") for note in self.notes.glob("[!.]*")}

    def _note(self, access: MpsAccess) -> Path:
        return self.notes / access.directory.replace("/", ".")
