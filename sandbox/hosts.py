"""A node as the supervisor reaches it. The first is the supervisor's machine, and the others are apart."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dra_driver.errors import GpufracError
from sandbox import linux, node_init
from sandbox.components import Component
from sandbox.machine import Machine
from sandbox.state import State

_IN_CGROUP = ("/bin/sh", "-c", 'echo 0 > "$0" && exec "$@"')


class Host:
    root = Path("/")

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def power_off(self) -> None:
        self._machine.power_off()

    def popen(self, cgroup: Path, component: Component, **options: Any) -> subprocess.Popen[bytes]:
        return popen_in(cgroup, component, **options)


class FurtherHost(Host):
    def __init__(self, name: str, machine: Machine, state: State) -> None:
        self._name, self._state = name, state
        self._init: subprocess.Popen[str] = linux.on_own_thread(
            lambda: linux.unshare(linux.NAMESPACES["pid"]),
            lambda: subprocess.Popen(
                self._command("init", state.path, *machine.carried),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ),
        )
        self.pid = self._init.pid
        self.root = Path(f"/proc/{self.pid}/root")
        self._await_answer()

    def power_off(self) -> None:
        print(node_init.POWER_OFF, file=self._init.stdin, flush=True)
        self._await_answer()

    def popen(self, cgroup: Path, component: Component, **options: Any) -> subprocess.Popen[bytes]:
        # The component's variables, such as PYTHONPATH, must not reach the program that takes it in.
        variables = [f"{name}={value}" for name, value in component.environment.items()]
        entering = Component(
            tuple(self._command("enter", self.pid, "env", *variables, *component.command)), {}
        )
        # Only a child can enter a PID namespace. Made here, it stays the supervisor's to signal and reap.
        return self.within("pid", lambda: popen_in(cgroup, entering, **options))

    def within(self, namespace: str, action: Callable[[], linux.Result]) -> linux.Result:
        return linux.on_own_thread(lambda: linux.enter_namespaces(self.pid, namespace), action)

    def _command(self, action: str, *arguments: object) -> list[str]:
        return [sys.executable, "-m", node_init.__name__, action, self._name, *map(str, arguments)]

    def _await_answer(self) -> None:
        if not (self._init.stdout and self._init.stdout.readline()):
            log = self._state.log_end("supervisor")
            raise GpufracError(f"The sandbox's {self._name} ended. The end of the supervisor's log:\n{log}")


def popen_in(cgroup: Path, component: Component, **options: Any) -> subprocess.Popen[bytes]:
    command = [*_IN_CGROUP, str(cgroup / "cgroup.procs"), *component.command]
    return subprocess.Popen(command, env={**os.environ, **component.environment}, **options)
