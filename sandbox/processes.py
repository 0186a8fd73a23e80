"""Runs each component in a cgroup of its own, so that stopping one also ends whatever it started."""

import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from dra_driver.errors import GpufracError
from sandbox import cgroups
from sandbox.api import ApiError
from sandbox.components import Component
from sandbox.hosts import Host, popen_in
from sandbox.state import State

_PATIENCE_SECONDS = 180
_POLL_SECONDS = 0.1


class Processes:
    def __init__(self, state: State) -> None:
        self._state = state
        self._started: dict[str, subprocess.Popen[bytes]] = {}
        self._roots: dict[str, Path] = {}
        self._frozen: set[str] = set()

    def pid(self, name: str) -> int | None:
        process = self._started.get(name)
        return process.pid if process and process.poll() is None else None

    def is_frozen(self, name: str) -> bool:
        return name in self._frozen

    def start(self, name: str, component: Component, host: Host | None = None) -> None:
        self.kill(name)
        if host:
            self._roots[name] = host.root
        self._cgroup(name).mkdir()
        with self._state.log(name).open("ab") as log:
            self._started[name] = (host.popen if host else popen_in)(
                self._cgroup(name),
                component,
                # Arguments may name files from where `up` ran, but that folder may be gone by now.
                cwd=None if Path().stat().st_nlink else "/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self, name: str) -> None:
        if process := self._started.pop(name, None):
            # First the parent, so that it cannot react to its children's end.
            process.kill()
            process.wait()
        self._frozen.discard(name)
        cgroups.destroy([self._cgroup(name)])

    def freeze(self, name: str) -> None:
        if self.pid(name):
            self._started[name].send_signal(signal.SIGSTOP)
            self._frozen.add(name)

    def thaw(self, name: str) -> None:
        if self.pid(name):
            self._started[name].send_signal(signal.SIGCONT)
        self._frozen.discard(name)

    def forget_exited(self) -> None:
        """Keeps a component that ended earlier from failing the waits of an unrelated operation."""
        self._started = {name: process for name, process in self._started.items() if process.poll() is None}

    def wait(self, name: str, goal: str, reached: Callable[[], object]) -> None:
        """Waits for `name` to reach `goal`, and fails as soon as any component exits."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            for other, process in list(self._started.items()):
                if (status := process.poll()) is not None:
                    raise self.failure(other, f"exited with status {status}")
            last_error = ""
            try:
                if reached():
                    return
            except (OSError, ApiError) as error:
                last_error = f" ({error})"
            if time.monotonic() > deadline:
                raise self.failure(name, f"did not {goal} within {_PATIENCE_SECONDS} s{last_error}")
            time.sleep(_POLL_SECONDS)

    def failure(self, name: str, what: str) -> GpufracError:
        return GpufracError(f"The sandbox's {name} {what}. The end of its log:\n{self._state.log_end(name)}")

    def _cgroup(self, name: str) -> Path:
        return cgroups.of_component(name, self._roots.get(name, Path("/")))
