"""Makes the namespaces of a node after the first, and takes its components into them.

`python -m sandbox.node_init init NODE STATE [PATH_TO_KEEP_VISIBLE...]` is the node's PID 1. It answers with a
line when the node is made, and again for each request on its stdin.
`python -m sandbox.node_init enter NODE PID COMMAND...` becomes a component, and PID is that of the former.
Both start in the node's PID namespace, and otherwise in the first node's.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from sandbox import cgroups, linux
from sandbox.enter import change_namespaces
from sandbox.machine import Machine
from sandbox.settings import CONFIG
from sandbox.state import State

POWER_OFF = "power-off"
# Under cgroup v1 each thread of the first node weighs 1024, which would starve a whole node of that weight.
_CPU_SHARES = 8 * 1024
_STILL_SHARED = [name for name in linux.NAMESPACES if name != "pid"]
# Under cgroup v1 a node competes with each thread of the first one, and would count as only one of them.
_CPU_SHARES = 4 * 1024


def _init(node: str, state: str, *visible: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reaps every orphan.
    hierarchies = cgroups.own_hierarchies()
    for hierarchy in hierarchies:
        cgroups.create(hierarchy.top / node)
        cgroups.join(hierarchy.top / node)
        if (shares := hierarchy.top / node / "cpu.shares").exists():
            shares.write_text(str(_CPU_SHARES))
    linux.unshare(sum(linux.NAMESPACES[name] for name in _STILL_SHARED))
    machine = Machine(State(Path(state)), [Path(path) for path in visible], shared=[CONFIG])
    machine.assemble(hierarchies, node)
    print("done", flush=True)
    while sys.stdin.readline().strip() == POWER_OFF:
        machine.power_off()
        print("done", flush=True)


def _enter(node: str, pid: str, *command: str) -> NoReturn:
    for hierarchy in cgroups.own_hierarchies():
        if hierarchy.controllers:  # Under v2 it is in its component's cgroup already.
            cgroups.join(hierarchy.top / node)
    change_namespaces(int(pid), _STILL_SHARED)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    (_init if sys.argv[1] == "init" else _enter)(*sys.argv[2:])
