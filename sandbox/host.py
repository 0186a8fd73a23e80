"""Says whether this machine can run a sandbox, before anything is fetched or started."""

import importlib.util
import os
import platform
import re
from pathlib import Path

from dra_driver.errors import GpufracError

_CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21, "CAP_MKNOD": 27}
_IN_A_CONTAINER = "In a container, use --privileged."


def why_unsupported() -> str | None:
    """The reason that a sandbox cannot run here and what to do about it, or None if it can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return (
            f"The sandbox needs x86-64 Linux, and this is {platform.machine()} {platform.system()}. "
            "Use an x86-64 Linux machine or virtual machine."
        )
    if os.geteuid() != 0:
        return "The sandbox needs root, to create namespaces, cgroups and device nodes. Run it with sudo."
    if missing := _missing_capabilities():
        return f"The sandbox needs {', '.join(missing)}, which root lacks here. {_IN_A_CONTAINER}"
    if importlib.util.find_spec("rattler") is None:
        return "The sandbox's dependencies are not installed. In a checkout, run: pip install '.[sandbox]'"
    return _cgroup_problem()


def _missing_capabilities() -> list[str]:
    effective = int(re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0], 16)
    return [name for name, bit in _CAPABILITIES.items() if not effective >> bit & 1]


def _cgroup_problem() -> str | None:
    from sandbox import cgroups  # Loads the C library in a way that only Unix has.

    try:
        parents = cgroups.parents(cgroups.own_hierarchies())
    except GpufracError as error:
        return f"The sandbox cannot create its cgroup. {error}"
    for parent in parents:
        if not os.access(parent, os.W_OK):
            return f"The sandbox needs a cgroup in {parent}, which is read-only. {_IN_A_CONTAINER}"
    return None
