"""The way into one node of a running sandbox, from outside: its files, its network and its programs."""

import os
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from sandbox import linux
from sandbox.api import Response, fetch
from sandbox.enter import enter
from sandbox.settings import CONFIG, DRIVER_ROOT, STATE_VARIABLE
from sandbox.state import State

if TYPE_CHECKING:
    from sandbox.nvidia.control import Control

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OUTSIDE_CREDENTIALS = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "CONTAINERD_ADDRESS")


class Entrance(ABC):
    state: State

    @abstractmethod
    def _pid(self) -> int:
        """That of a process in the node, as seen from here."""

    @property
    def driver(self) -> "Control":
        """Looks into the node's simulated driver, and breaks it."""
        from sandbox.nvidia.control import Control  # Slow to import.

        return Control(self.path(DRIVER_ROOT))

    def path(self, inside: str | Path) -> Path:
        """A name, usable out here, for a file inside. It does not follow absolute symbolic links."""
        return Path(f"/proc/{self._pid()}/root", str(inside).lstrip("/"))

    def new_socket(self) -> socket.socket:
        """A TCP socket on the sandbox's network, to connect or to listen with."""
        pid = self._pid()
        return linux.on_own_thread(lambda: linux.enter_namespaces(pid, "net"), socket.socket)

    def http_get(self, url: str, timeout: float = 10) -> Response:
        return fetch(url, self.new_socket, timeout=timeout)

    def popen(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[Any]:
        """`subprocess.Popen`, inside. `env` adds to the environment."""
        return subprocess.Popen(self._entering(command), **self._with_environment(options))

    def run(self, command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
        """`subprocess.run`, inside, capturing text. `env` adds to the environment."""
        defaults = {"capture_output": True, "text": True, "input": ""}
        return subprocess.run(self._entering(command), **self._with_environment(defaults | options))

    def exec(self, command: Sequence[str]) -> NoReturn:
        """Runs `command` inside in place of this process, which must have one thread."""
        enter(self._pid(), list(command), self._environment())

    def _entering(self, command: Sequence[str | Path]) -> list[str | Path]:
        return [sys.executable, "-P", "-m", "sandbox.enter", str(self._pid()), *command]

    def _with_environment(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"env": self._environment() | options.get("env", {})}

    def _environment(self) -> dict[str, str]:
        # No proxy can be reached from inside.
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and name not in _OUTSIDE_CREDENTIALS
        }
        return kept | {
            "PATH": f"{CONFIG}/bin:{os.environ.get('PATH', SYSTEM_PATH)}",
            "KUBECONFIG": f"{CONFIG}/admin.kubeconfig",
            "KUBECACHEDIR": f"{CONFIG}/kubectl-cache",
            STATE_VARIABLE: str(self.state.path),
        }
