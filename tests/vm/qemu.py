"""Debian's QEMU, run from the cache, and the command line of a guest with no network device."""

import os
import re
from pathlib import Path

from sandbox import apt, programs
from sandbox.settings import NODE_NAME

_KERNEL_ARGUMENTS = (
    "root=/dev/nvme0n1 rootwait=60 rw console=ttyS0 loglevel=3 panic=-1 mitigations=off "
    f"systemd.unit=checks.service systemd.hostname={NODE_NAME} systemd.show_status=error"
)
_KVM = ["-accel", "kvm", "-cpu", "host", "-smp", "2"]
# The guest's clock counts its instructions and skips its idle time. That stretches every timeout in it alike,
# Kubernetes' own included, however slow or busy this machine is.
_EMULATION = ["-accel", "tcg", "-cpu", "max,la57=off", "-icount", "shift=0,sleep=off"]


def has_kvm():
    """A virtual machine can have a /dev/kvm that opens, and no processor support behind it."""
    supported = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(supported) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def fetch(cache, progress):
    def fill(folder):
        progress("Fetching QEMU (once)")
        apt.unpack_layers({folder: ["qemu-system-x86"]})

    return programs.fill_once(cache / "qemu", fill)


def command(qemu, kernel, system, checkout, *, kvm):
    """The console is on standard input and output. Nothing is written to the two disks."""
    libraries = qemu / "usr/lib/x86_64-linux-gnu"
    # With its own C library, which may be newer than this machine's.
    words = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    words += [qemu / "usr/bin/qemu-system-x86_64", "-L", qemu / "usr/share/qemu"]
    words += ["-L", qemu / "usr/share/seabios", *(_KVM if kvm else _EMULATION), "-m", "4G"]
    words += ["-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-serial", "stdio"]
    words += ["-no-reboot", "-kernel", kernel, "-append", _KERNEL_ARGUMENTS]
    # The kernel has NVMe built in, and numbers two such disks in either order.
    for name, disk, device in (("system", system, "nvme"), ("checkout", checkout, "virtio-blk-pci")):
        path = str(disk).replace(",", ",,")
        words += ["-drive", f"file={path},format=raw,if=none,snapshot=on,id={name}"]
        words += ["-device", f"{device},drive={name},serial={name}"]
    return words
