"""The guest's disks: Debian, made once and cached, and this checkout, made for each run."""

import hashlib
import shutil
import subprocess
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

from dra_driver.errors import GpufracError
from sandbox import apt, programs

CHECKOUT = Path(__file__).resolve().parents[2]
# Where the guest mounts the second disk.
MOUNT = Path("/mnt")

_LOCK = CHECKOUT / "requirements.lock"
# Debian's crun, unlike conda-forge's, is built with systemd.
_PACKAGES = (
    *("base-files", "bash", "coreutils", "dash", "grep", "libc-bin", "mount", "sed"),
    *("dbus", "kmod", "linux-image-cloud-amd64", "systemd", "systemd-sysv"),
    *("busybox-static", "containerd", "crun", "gcc", "libc6-dev", "python3"),
)
_UNIT = f"""\
[Unit]
Wants=dbus.service
After=dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Type=oneshot
Delegate=yes
Environment=HOME=/root LANG=C.UTF-8
ExecStart=modprobe virtio_blk
ExecStart=mount /dev/vda {MOUNT}
ExecStart=sh {MOUNT}/run
StandardInput=tty
"""
_FILES = {
    "etc/group": "root:x:0:\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/machine-id": "",
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\n",
    "etc/systemd/system/checks.service": _UNIT,
}


def system(cache, progress):
    """A folder with `kernel` and `root.img`."""
    kubernetes = programs.cluster_programs(cache, progress)

    def fill(folder):
        progress("Making the guest from Debian's packages (once, about 400 MB)")
        root = folder / "root"
        apt.unpack_layers({root: _PACKAGES})
        _configure(root)
        _install_python_packages(root)
        shutil.copytree(kubernetes, root / "root/.cache/gpufrac" / kubernetes.name, symlinks=True)
        next(root.glob("boot/vmlinuz-*")).rename(folder / "kernel")
        _make_disk(root, folder / "root.img")
        shutil.rmtree(root)

    inputs = repr((Path(__file__).read_text(), kubernetes.name, _LOCK.read_text()))
    return programs.fill_once(cache / f"guest-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}", fill)


def checkout(scratch, folders, script):
    """A disk with the source, the files of each of `folders` under its name, and the `script` to run."""
    content = scratch / "content"
    listed = _run("git", "-c", "safe.directory=*", "-C", CHECKOUT, "ls-files", "-zco", "--exclude-standard")
    copies = {CHECKOUT / name: content / "gpufrac" / name for name in listed.split("\0")}
    copies |= {path: content / name / path.name for name, each in folders.items() for path in each.iterdir()}
    for source, target in copies.items():
        if source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    # What installing the package would have added.
    (installed := content / "gpufrac/gpufrac.dist-info").mkdir()
    (installed / "METADATA").write_text(metadata.distribution("gpufrac").read_text("METADATA"))
    (content / "run").write_text(script)
    return _make_disk(content, scratch / "checkout.img")


def _configure(root):
    """Does what the packages' install scripts would have done."""
    for name, text in _FILES.items():
        (root / name).write_text(text)
    (root / "usr/bin/cc").symlink_to("gcc")
    (root / "var/run").rmdir()
    (root / "var/run").symlink_to("../run")
    (root / MOUNT.name).mkdir(exist_ok=True)
    [kernel] = (root / "usr/lib/modules").iterdir()
    for command in (["ldconfig"], ["depmod", kernel.name], ["systemd-sysusers"]):
        _run("chroot", root, *command)


def _install_python_packages(root):
    inside = partial(_run, "chroot", root, "python3")
    version = inside("-c", "import sysconfig; print(sysconfig.get_python_version())").strip()
    target = f"/usr/local/lib/python{version}/dist-packages"
    options = ["--no-compile", "--no-deps", "--only-binary=:all:", f"--python-version={version}"]
    _run(sys.executable, "-m", "pip", "install", *options, f"--target={root}{target}", f"-r{_LOCK}")
    # Here, since an emulated guest would spend minutes on it.
    inside("-m", "compileall", "-q", "-x", "/mypy", target, f"/usr/lib/python{version}")


def _make_disk(content, disk):
    _run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", content, disk, "8G")  # A sparse file.
    return disk


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise GpufracError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout
