"""`nvidia-cuda-mps-control`, in both its protocols.

Whether a repeated create or delete succeeds is not documented, so a list precedes any that might repeat.
"""

import csv
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from dra_driver.errors import GpufracError
from kubelet_plugin.driver_root import DriverRoot, ProgramRefusedError
from kubelet_plugin.mps.layout import Layout
from kubelet_plugin.records import MpsAccess

PROGRAM = "nvidia-cuda-mps-control"

_CSV = "--format=csv,noheader"
_SERVER_START_SECONDS = 15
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

    @property
    def ready(self) -> bool:
        return self.status in ("ready", "active")

    @property
    def faulted(self) -> bool:
        return self.status.startswith("fault")


class Control(Protocol):
    """Every method raises GpufracError."""

    def daemon_command(self) -> list[str | Path]: ...

    def environment(self) -> dict[str, str]: ...

    def servers(self) -> dict[str, Server]:
        """By name; the legacy protocol's only server has the empty name."""

    def ensure(self, access: MpsAccess) -> Server:
        """Creates whatever of the server and namespace is missing, and returns the server."""

    def remove_namespace(self, access: MpsAccess) -> None: ...

    def remove_server(self, name: str) -> None: ...

    def terminate_client(self, server: Server, pid: int) -> None: ...


def detect_protocol(root: DriverRoot) -> int | None:
    """3 if the program's help lists servers and namespaces, 2 if it does not, None without the program.

    Raises GpufracError if it cannot be run or does not finish, which says nothing of its age.
    """
    if (program := root.program(PROGRAM)) is None:
        return None
    for arguments in (["-p", "3", "-h"], ["-h"]):
        try:
            if "namespace" in root.run([program, *arguments]):
                return 3
        except ProgramRefusedError:
            continue
    return 2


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

    def servers(self) -> dict[str, Server]:
        raise NotImplementedError

    @cached_property
    def _program(self) -> Path:
        return self._root.require(PROGRAM)

    def _run(self, *arguments: str, stdin: str = "") -> str:
        command: list[str | Path] = [self._program, *arguments]
        return self._root.run(command, stdin=stdin, environment=self.environment())

    def _started(self, name: str) -> Server:
        deadline = time.monotonic() + _SERVER_START_SECONDS
        while time.monotonic() < deadline:
            if (server := self.servers().get(name)) and (server.ready or server.faulted):
                return server
            time.sleep(0.05)
        raise GpufracError(f"the MPS server did not start: see the logs in {self._layout.logs}")


class V3Control(_Program):
    def daemon_command(self) -> list[str | Path]:
        configuration = self._layout.directory / "daemon.toml"
        configuration.write_text(_CONFIGURATION)
        return [self._root.require(PROGRAM), "-p", "3", "-m", "-f", "-a", configuration]

    def servers(self) -> dict[str, Server]:
        rows = self._rows("server", "list")
        return {row[0]: Server(int(row[2]), row[3].lower()) for row in rows if row[2].isdigit()}

    def ensure(self, access: MpsAccess) -> Server:
        name, _, namespace = access.directory.partition("/")
        is_new = not (self._layout.pipe / access.directory).exists()
        self._layout.make_pipe_directory(access.directory)
        server = self.servers().get(name)
        if server is None:
            self._run("server", "create", name, "--uid=0")
        if server is None or not server.ready:
            server = self._started(name)
        current_percent = self._ensure_namespace(name, namespace, is_new=is_new)
        if access.compute_percent and current_percent != access.compute_percent:
            percent = f"--active-thread-percentage={access.compute_percent}"
            self._run("namespace", "set", namespace, f"--server={name}", percent)
        return server

    def remove_namespace(self, access: MpsAccess) -> None:
        name, _, namespace = access.directory.partition("/")
        if name in self.servers() and namespace in self._namespaces(name):
            self._run("namespace", "delete", namespace, f"--server={name}", "--force")

    def remove_server(self, name: str) -> None:
        self._run("server", "delete", name)

    def terminate_client(self, server: Server, pid: int) -> None:
        self._run("client", "terminate", str(pid))

    def _ensure_namespace(self, server: str, namespace: str, *, is_new: bool) -> float | None:
        """Returns its thread percentage. A new one has no client to disturb, so it is created unlisted."""
        create = ("namespace", "create", namespace, f"--server={server}")
        if is_new:
            with suppress(GpufracError):  # The daemon may know it although its directory was lost.
                self._run(*create)
                return None
        percents = self._namespaces(server)
        if namespace not in percents:
            self._run(*create)
        return percents.get(namespace)

    def _namespaces(self, server: str) -> dict[str, float | None]:
        """The thread percentage of each."""
        rows = self._rows("namespace", "list", f"--server={server}")
        return {row[0]: float(row[4]) if re.fullmatch(r"\d+(\.\d+)?", row[4]) else None for row in rows}

    def _rows(self, *arguments: str) -> list[list[str]]:
        rows = csv.reader(self._run(*arguments, _CSV).splitlines())
        return [[cell.strip() for cell in row] for row in rows if len(row) >= 5]


class LegacyControl(_Program):
    """One server for the node and no namespaces: a client's limits travel in its environment."""

    def daemon_command(self) -> list[str | Path]:
        # Without -M, a client of a second user would hang until the first user's had all left.
        return [self._root.require(PROGRAM), "-f", "-M"]

    def servers(self) -> dict[str, Server]:
        pids = [int(word) for word in self._send("get_server_list").split() if word.isdigit()]
        if not pids:
            return {}
        return {"": Server(pids[0], self._send(f"get_server_status {pids[0]}").strip().lower())}

    def ensure(self, access: MpsAccess) -> Server:
        # Started before its first client, it holds the GPU against a process that avoids MPS.
        server = self.servers().get("")
        if server is None:
            self._send("start_server -uid 0")
        return server if server and server.ready else self._started("")

    def remove_namespace(self, access: MpsAccess) -> None:
        """There are none."""

    def remove_server(self, name: str) -> None:
        for server in self.servers().values():
            self._send(f"shutdown_server {server.pid}")

    def terminate_client(self, server: Server, pid: int) -> None:
        self._send(f"terminate_client {server.pid} {pid}")

    def _send(self, command: str) -> str:
        return self._run(stdin=f"{command}\n")
