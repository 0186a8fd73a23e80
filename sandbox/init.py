"""Makes a sandbox's namespaces and is their PID 1, so that ending it ends every process and mount in them.

Run as `python -m sandbox.init STATE LISTENER_FD [PATH_TO_KEEP_VISIBLE...]`.
"""

import os
import socket
import sys
import time
from pathlib import Path

from sandbox import cgroups, linux
from sandbox.machine import Machine
from sandbox.state import State


def main() -> None:
    state, listener = State(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    hierarchies = cgroups.own_hierarchies()
    own = state.cgroups()
    for cgroup in own:
        cgroups.join(cgroup)
    linux.unshare(sum(linux.NAMESPACES.values()))
    if os.fork():
        return
    # Under cgroup v2 the root can hand down controllers only once the parent has left it.
    (unified,) = (cgroup for cgroup in own if (cgroup / "cgroup.controllers").exists())
    while (unified / "cgroup.procs").read_text().split() != ["1"]:
        time.sleep(0.005)
    machine = Machine(state, [Path(path) for path in sys.argv[3:]])
    machine.assemble(hierarchies)
    # PID 1 reaps every orphan, and would take the exit statuses that the supervisor waits for.
    if supervisor := os.fork():
        listener.close()
        while os.wait()[0] != supervisor:
            pass
        return
    from sandbox.control import serve
    from sandbox.supervisor import Supervisor

    serve(listener, Supervisor(state, machine).handle)


if __name__ == "__main__":
    main()
