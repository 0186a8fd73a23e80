"""`nvidia-cuda-mps-control`, in both its protocols.

Whether a repeated create or delete succeeds is not documented, so a list precedes any that might repeat.
"""

import csv
import logging
import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from dra_driver.errors import GpufracError
from kubelet_plugin.host.driver import DriverRoot, ProgramRefusedError
from kubelet_plugin.host.mps_protocol import PROGRAM
from kubelet_plugin.mps import directories
from kubelet_plugin.mps.layout import Layout
from kubelet_plugin.records import MpsAccess

log = logging.getLogger(__name__)

_CSV = "--format=csv,noheader"
_SERVER_START_SECONDS = 15
# A server that fails drops out of the list, perhaps before the first look at it.
_UNLISTED_SECONDS = 3
_CONFIGURATION = """\
schema_version = "1.0"

[features.memacct]
enabled = true
audit_log = true

# Clients of the top directory keep their own context and are only accounted for.
[features.context-share]
enabled = true
default_socket = "off"
"""


@dataclass(frozen=True)
class Server:
    pid: int
    status: str
    # The UUIDs of the GPUs that it was started with; none if it has every GPU.
    gpus: tuple[str, ...] = ()

    def serves(self, uuid: str) -> bool:
        return not self.gpus or uuid.startswith(self.gpus)

    @property
    def ready(self) -> bool:
        return self.status in ("ready", "active")

    @property
    def faulted(self) -> bool:
        return self.status.startswith("fault")


class ServerStartError(GpufracError):
    pass


class Control(Protocol):
    """Every method raises GpufracError."""

    # Whether a server opens only the GPUs that it is given.
    chooses_gpus: bool

    def daemon_command(self) -> list[str | Path]: ...

    def environment(self) -> dict[str, str]: ...

    def servers(self) -> dict[str, Server]:
        """By name; the legacy protocol's only server has the empty name."""

    def ensure(self, access: MpsAccess, uuid: str | None = None) -> Server:
        """Creates whatever of the server and namespace is missing, and returns the server.

        With `uuid`, the server must have that GPU.
        """

    def probe(self, uuids: Sequence[str]) -> list[str]:
        """The GPUs on which a server starts. Servers that are running are left alone."""

    def quit(self) -> None:
        """Stops the daemon and its servers."""

    def remove_namespace(self, access: MpsAccess) -> None: ...

    def remove_server(self, name: str) -> None: ...

    def terminate_client(self, server: Server, pid: int) -> None: ...


def control_for(protocol: int | None, root: DriverRoot, layout: Layout) -> Control:
    return V3Control(root, layout) if protocol == 3 else LegacyControl(root, layout)


def server_of(access: MpsAccess) -> str:
    return access.directory.partition("/")[0]


class _Program:
    def __init__(self, root: DriverRoot, layout: Layout) -> None:
        self._root = root
        self._layout = layout

    def environment(self) -> dict[str, str]:
        return {
            "CUDA_MPS_PIPE_DIRECTORY": str(self._layout.pipe),
            "CUDA_MPS_LOG_DIRECTORY": str(self._layout.logs),
        }

    @cached_property
    def _program(self) -> Path:
        return self._root.require(PROGRAM)

    def _run(self, *arguments: str, stdin: str = "") -> str:
        command: list[str | Path] = [self._program, *arguments]
        return self._root.run(command, stdin=stdin, environment=self.environment())

    def _start_error(self) -> ServerStartError:
        return ServerStartError(f"the MPS server did not start: see the logs in {self._layout.logs}")


class V3Control(_Program):
    chooses_gpus = True

    def environment(self) -> dict[str, str]:
        return super().environment() | {"CUDA_MPS_PROTOCOL_VERSION": "3"}

    def daemon_command(self) -> list[str | Path]:
        self._layout.configuration.write_text(_CONFIGURATION)
        return [self._root.require(PROGRAM), "-p", "3", "-m", "-f", "-a", self._layout.configuration]

    def servers(self) -> dict[str, Server]:
        return {name: server for name, server in self._listed().items() if server.pid}

    def ensure(self, access: MpsAccess, uuid: str | None = None) -> Server:
        name, _, namespace = access.directory.partition("/")
        directories.put_back(self._layout)
        is_new = not (self._layout.pipe / access.directory).exists()
        server = self._listed().get(name)
        if server and uuid and not server.serves(uuid) and self._is_alone(access):
            with directories.set_aside(self._layout, name):
                self.remove_server(name)
            server = None
        if server is None:
            server = self._start_server(name, uuid)
        elif not server.ready:
            server = self._settled([name]).get(name)
        if server is None:
            raise self._start_error()
        if uuid and not server.serves(uuid):
            raise GpufracError(
                f"the MPS server {name} had to start without {uuid}, and cannot take a GPU while in use: "
                "delete the pod to have it placed again"
            )
        current_percent = self._ensure_namespace(name, namespace, is_new=is_new)
        self._layout.make_pipe_directory(access.directory)
        if access.compute_percent and current_percent != access.compute_percent:
            percent = f"--active-thread-percentage={access.compute_percent}"
            self._run("namespace", "set", namespace, f"--server={name}", percent)
        return server

    def probe(self, uuids: Sequence[str]) -> list[str]:
        names = {f"probe_{number}": uuid for number, uuid in enumerate(uuids)}
        self._discard([name for name in self._listed() if name.startswith("probe_")])
        try:
            for name, uuid in names.items():
                with suppress(ProgramRefusedError):
                    self._create_server(name, [uuid])
            return [names[name] for name, server in self._settled(names).items() if server.ready]
        finally:
            self._discard(names)
            for name in names:
                directories.remove(self._layout, name)

    def quit(self) -> None:
        self._run("-q")

    def remove_namespace(self, access: MpsAccess) -> None:
        name, _, namespace = access.directory.partition("/")
        if name in self.servers() and namespace in self._namespaces(name):
            self._run("namespace", "delete", namespace, f"--server={name}", "--force")

    def remove_server(self, name: str) -> None:
        self._run("server", "delete", name)

    def terminate_client(self, server: Server, pid: int) -> None:
        self._run("client", "terminate", str(pid))

    def _is_alone(self, access: MpsAccess) -> bool:
        others = self._layout.wanted_directories() - {access.directory}
        return not any(each.startswith(f"{server_of(access)}/") for each in others)

    def _start_server(self, name: str, uuid: str | None) -> Server | None:
        """A server cannot be given a GPU later, so it gets all that work. A bad one stops it starting."""
        if not self._layout.offered_gpus() and (server := self._try_server(name, [])):
            return server
        if not (uuids := sorted({*self._layout.offered_gpus(), *([uuid] if uuid else [])})):
            return None
        if server := self._try_server(name, uuids):
            return server
        if len(uuids) < 2 or not (working := self.probe(uuids)):
            return None
        if left_out := sorted(set(uuids) - set(working)):
            log.warning("starting MPS server %s without %s, where none starts", name, ", ".join(left_out))
        return self._try_server(name, working)

    def _try_server(self, name: str, uuids: Sequence[str]) -> Server | None:
        try:
            self._create_server(name, uuids)
        except ProgramRefusedError as error:  # Perhaps for one bad GPU among them.
            log.warning("%s", error)
            return None
        if (server := self._settled([name]).get(name)) is None:
            self._discard([name])
        return server

    def _create_server(self, name: str, uuids: Sequence[str]) -> None:
        allowed = [f"--allowed-devices={','.join(uuids)}"] if uuids else []
        with directories.set_aside(self._layout, name):
            self._run("server", "create", name, "--uid=0", *allowed)
            # No longer than needed: meanwhile a container that starts finds nothing to mount.
            self._settled([name], or_until=(self._layout.pipe / name / "control").exists)

    def _discard(self, names: Collection[str]) -> None:
        """For servers that have never had a client."""
        for name in self._listed().keys() & names if names else ():
            with suppress(ProgramRefusedError), directories.set_aside(self._layout, name):
                self._run("server", "delete", name, "--force")

    def _settled(
        self, names: Collection[str], or_until: Callable[[], bool] = lambda: False
    ) -> dict[str, Server]:
        """Waits for each server to start or fail. Returns those that have started."""
        began = time.monotonic()
        seen: set[str] = set()
        started: dict[str, Server] = {}
        while not or_until():
            waited = time.monotonic() - began
            listed = {name: server for name, server in self._listed().items() if name in names}
            started = {
                name: each for name, each in listed.items() if each.pid and (each.ready or each.faulted)
            }
            seen |= listed.keys()
            unseen = len(seen) < len(names) and waited < _UNLISTED_SECONDS
            if waited > _SERVER_START_SECONDS or (len(started) == len(listed) and not unseen):
                break
            time.sleep(0.05)
        return started

    def _listed(self) -> dict[str, Server]:
        """Also those that have no process yet, with pid 0."""
        return {
            row[0]: Server(
                int(row[2]) if row[2].isdigit() else 0,
                row[3].lower(),
                tuple(re.findall(r"GPU-[0-9a-f-]+", " ".join(row[5:]))),
            )
            for row in self._rows("server", "list")
        }

    def _ensure_namespace(self, server: str, namespace: str, *, is_new: bool) -> float | None:
        """Returns its thread percentage. A new one has no client to disturb, so it is created unlisted."""
        if is_new:
            with suppress(GpufracError):  # The daemon may know it although its directory was lost.
                self._create_namespace(server, namespace)
                return None
        percents = self._namespaces(server)
        if namespace not in percents:
            with directories.set_aside(self._layout, server, namespace):
                self._create_namespace(server, namespace)
        return percents.get(namespace)

    def _create_namespace(self, server: str, namespace: str) -> None:
        self._run("namespace", "create", namespace, f"--server={server}")

    def _namespaces(self, server: str) -> dict[str, float | None]:
        """The thread percentage of each."""
        rows = self._rows("namespace", "list", f"--server={server}")
        return {row[0]: float(row[4]) if re.fullmatch(r"\d+(\.\d+)?", row[4]) else None for row in rows}

    def _rows(self, *arguments: str) -> list[list[str]]:
        rows = csv.reader(self._run(*arguments, _CSV).splitlines())
        return [[cell.strip() for cell in row] for row in rows if len(row) >= 5]


class LegacyControl(_Program):
    """One server for the node and no namespaces: a client's limits travel in its environment."""

    chooses_gpus = False

    def daemon_command(self) -> list[str | Path]:
        # Without -M, a client of a second user would hang until the first user's had all left.
        return [self._root.require(PROGRAM), "-f", "-M"]

    def servers(self) -> dict[str, Server]:
        pids = [int(word) for word in self._send("get_server_list").split() if word.isdigit()]
        if not pids:
            return {}
        return {"": Server(pids[0], self._send(f"get_server_status {pids[0]}").strip().lower())}

    def ensure(self, access: MpsAccess, uuid: str | None = None) -> Server:
        # Started before its first client, it holds the GPU against a process that avoids MPS.
        server = self.servers().get("")
        if server is None:
            self._send("start_server -uid 0")
        deadline = time.monotonic() + _SERVER_START_SECONDS
        while not (server and (server.ready or server.faulted)):
            if time.monotonic() > deadline:
                raise self._start_error()
            time.sleep(0.05)
            server = self.servers().get("")
        return server

    def probe(self, uuids: Sequence[str]) -> list[str]:
        if not self.servers():
            try:
                self.ensure(MpsAccess(directory=""))
            except (ServerStartError, ProgramRefusedError):
                return []
            with suppress(GpufracError):  # The plugin stops unused servers later too.
                self.remove_server("")
        return list(uuids)

    def quit(self) -> None:
        # In the foreground, the daemon does not read its own standard input.
        self._send("quit")

    def remove_namespace(self, access: MpsAccess) -> None:
        """There are none."""

    def remove_server(self, name: str) -> None:
        for server in self.servers().values():
            self._send(f"shutdown_server {server.pid}")

    def terminate_client(self, server: Server, pid: int) -> None:
        self._send(f"terminate_client {server.pid} {pid}")

    def _send(self, command: str) -> str:
        return self._run(stdin=f"{command}\n")
