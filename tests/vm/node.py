"""The sandbox's cluster with the whole guest for its node, so that its containers are systemd's units.

Run as `python -m tests.vm.node`, this takes the place of `sandbox.init`, and makes no namespace.
"""

import os
import socket
import sys
from pathlib import Path

from sandbox import cgroups
from sandbox.client import Sandbox
from sandbox.control import serve
from sandbox.machine import Machine
from sandbox.settings import CONFIG
from sandbox.state import State
from sandbox.supervisor import Supervisor

# Only the guest's kernel is given this.
_GUEST_ARGUMENT = "systemd.unit=checks.service"


class GuestSandbox(Sandbox):
    """It ends with the guest. Both runc and crun are there, as handlers for a RuntimeClass."""

    _init_module = "tests.vm.node"

    def _boot_request(self, settings):
        request = super()._boot_request(settings)
        request["commands"].setdefault("crun", "/usr/bin/crun")
        return request


def main():
    if _GUEST_ARGUMENT not in Path("/proc/cmdline").read_text().split():
        sys.exit("This takes over the machine, so it runs only in the guest of `make test-vm`.")
    state, listener = State(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    if os.fork():
        return
    CONFIG.mkdir()
    cgroups.of_component("init").mkdir(parents=True)
    cgroups.join(cgroups.of_component("init"))
    serve(listener, Supervisor(state, Machine(state, [])).handle)


if __name__ == "__main__":
    main()
