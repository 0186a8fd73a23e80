"""The private machine that a sandbox's processes see: its mounts, its name and its network."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from sandbox import cgroups, linux
from sandbox.settings import CONFIG, NODE_ADDRESS, NODE_NAME
from sandbox.state import State

INTERFACE = "node0"

_RUN, _LIB, _LOG = Path("/run"), Path("/var/lib"), Path("/var/log")
_PRIVATE = (_RUN, _LIB, _LOG, Path("/dev/shm"))

# The kubelet sets these for the whole machine unless they already hold its values.
_KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
_OWN_FOLDERS = {
    *(_RUN / name for name in ("cdi", "containerd", "gpufrac", "netns", "nvidia")),
    *(_LIB / name for name in ("cni", "containerd", "etcd", "gpufrac", "kubelet", "sandbox")),
    *(_LOG / name for name in ("containers", "pods")),
}


def folders_to_carry(paths: Iterable[Path]) -> set[Path]:
    """The host's folders to mount again, so that `paths` show through the private ones."""
    carried = set()
    for path in paths:
        for private in _PRIVATE:
            if private in path.parents:
                top = private / path.relative_to(private).parts[0]
                carried.add(path if top in _OWN_FOLDERS else top)
    return carried - _OWN_FOLDERS


class Machine:
    def __init__(self, state: State, visible: Sequence[Path], shared: Sequence[Path] = ()) -> None:
        """`shared` are folders of the first node that a further one sees too."""
        wanted = [form for path in (state.path, *visible) for form in (path, path.resolve())]
        self._carried = {
            folder: os.open(folder, os.O_PATH)
            for folder in sorted({*folders_to_carry(wanted), *shared})
            if folder.is_dir()
        }

    @property
    def carried(self) -> list[Path]:
        return list(self._carried)

    def assemble(self, hierarchies: Sequence[cgroups.Hierarchy], name: str = NODE_NAME) -> None:
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
        linux.mount("proc", "/proc", "proc")
        linux.unmount(cgroups.ROOT)
        linux.mount("sysfs", "/sys", "sysfs")
        cgroups.mount_private(hierarchies)
        # In memory, where etcd's, containerd's and the kubelet's many fsyncs cost nothing.
        for folder in _PRIVATE:
            self._mount_empty(folder)
        self._shadow_sysctls()
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_SHARED)
        socket.sethostname(name)

    def connect(self, busybox: Path, addresses: Iterable[str]) -> None:
        """Gives the node a bridge, which leads nowhere."""
        for command in (
            "link set lo up",
            f"link add {INTERFACE} type bridge",
            f"address add {NODE_ADDRESS}/24 dev {INTERFACE}",
            *(f"address add {address}/32 dev {INTERFACE}" for address in addresses),
            f"link set {INTERFACE} up",
            f"route add default dev {INTERFACE}",
        ):
            subprocess.run([busybox, "ip", *command.split()], check=True)

    def power_off(self) -> None:
        """Drops what a reboot would: containers, their mounts and cgroups, and /run."""
        # Under pure v2, the folders in the root are cgroups, and the other nodes' are among them.
        is_pure_v2 = cgroups.unified_root() == cgroups.ROOT
        cgroups.destroy(cgroups.ROOT.glob("kubepods" if is_pure_v2 else "*/kubepods"))
        for mount in reversed(linux.mounts()):
            if mount.point.is_relative_to(_LIB / "kubelet") or mount.point.is_relative_to(
                _LIB / "containerd"
            ):
                with contextlib.suppress(OSError):  # It went with its parent or its peer.
                    linux.unmount(mount.point)
        linux.unmount(_RUN)
        self._mount_empty(_RUN)
        linux.mount("", _RUN, flags=linux.MS_REC | linux.MS_SHARED)

    def _mount_empty(self, folder: Path) -> None:
        linux.mount("tmpfs", folder, "tmpfs", options="mode=755")
        for carried, descriptor in self._carried.items():
            if carried.is_relative_to(folder):
                carried.mkdir(parents=True, exist_ok=True)
                linux.mount(f"/proc/self/fd/{descriptor}", carried, flags=linux.MS_BIND | linux.MS_REC)

    def _shadow_sysctls(self) -> None:
        copies = CONFIG / "sysctl"
        copies.mkdir(parents=True, exist_ok=True)
        for name, value in _KUBELET_SYSCTLS.items():
            if (real := Path("/proc/sys", name)).exists():
                copy = copies / name.replace("/", ".")
                copy.write_text(f"{value}\n")
                linux.mount(copy, real, flags=linux.MS_BIND)
