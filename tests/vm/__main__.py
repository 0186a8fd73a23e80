"""Runs checks.py in a QEMU guest, for `make test-vm`."""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from dra_driver.errors import GpufracError
from gpufrac.commands.sandbox import runtime_bin_option, toolkit_bin_option
from sandbox import linux, programs
from sandbox.settings import default_cache
from tests.vm import disks, qemu

_PASSED = "The checks passed in the guest."
_PYTEST = "python3 -m pytest --noconftest -p pytest_timeout --verbose --tb=short tests/vm/checks.py"


@click.command(context_settings={"ignore_unknown_options": True})
@toolkit_bin_option
@runtime_bin_option
@click.option("--emulate", is_flag=True, help="Emulate the processor even where KVM is available.")
@click.option("--shell", is_flag=True, help="Open a shell in the guest after the checks.")
@click.argument("pytest_args", nargs=-1)
def main(toolkit_bin, runtime_bin, emulate, shell, pytest_args):
    """Check gpufrac on a node with systemd, pure cgroup v2 and the kernel's misc controller.

    Other arguments go to pytest, such as `-k crun`.
    """
    chosen = {"toolkit_bin": toolkit_bin, "runtime_bin": runtime_bin}
    folders = {name: Path(folder) for name, folder in chosen.items() if folder}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _require_host()
        if toolkit_bin:
            programs.toolkit_from(Path(toolkit_bin))
        if runtime_bin:
            programs.runtime_from(Path(runtime_bin))
        passed = _run(folders, _script(folders, pytest_args, shell), kvm=qemu.has_kvm() and not emulate)
    except GpufracError as error:
        raise click.ClickException(str(error)) from error
    sys.exit(0 if passed else "The checks did not pass in the guest.")


def _require_host():
    if platform.machine() != "x86_64" or not Path("/etc/debian_version").exists():
        raise GpufracError("The guest is made from this machine's apt sources, so it needs Debian on x86-64.")
    if os.geteuid() != 0:
        raise GpufracError("Making the guest needs root, for chroot. Run it with sudo.")
    if not (shutil.which("mke2fs") and shutil.which("git")):
        raise GpufracError("Making the guest's disks needs mke2fs and git. Install e2fsprogs and git.")


def _script(folders, pytest_args, shell):
    source = disks.MOUNT / "gpufrac"
    environment = {f"GPUFRAC_TEST_{name.upper()}": disks.MOUNT / name for name in folders}
    environment |= {"PYTHONPATH": source, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "GOGC": 300, "NO_COLOR": 1}
    lines = [f"export {name}={value}" for name, value in environment.items()]
    lines += [f"cd {source}", f"{_PYTEST} {shlex.join(pytest_args)} && echo {_PASSED}"]
    return "\n".join([*lines, "bash" if shell else "", ""])


def _run(folders, script, *, kvm):
    cache = default_cache()
    cache.mkdir(parents=True, exist_ok=True)
    program, system = qemu.fetch(cache, click.echo), disks.system(cache, click.echo)
    with tempfile.TemporaryDirectory(prefix="gpufrac-vm-") as scratch:
        images = [system / "root.img", disks.checkout(Path(scratch), folders, script)]
        click.echo(f"Starting the guest, {'with KVM' if kvm else 'on an emulated processor, which is slow'}")
        with subprocess.Popen(
            qemu.command(program, system / "kernel", *images, kvm=kvm),
            stdout=subprocess.PIPE,
            preexec_fn=partial(linux.signal_on_parent_death, signal.SIGKILL),
        ) as guest:
            console = b""
            try:
                while more := guest.stdout.read1():
                    console += more
                    click.echo(more, nl=False)
            finally:
                guest.terminate()
    return _PASSED.encode() in console.splitlines()


main()
