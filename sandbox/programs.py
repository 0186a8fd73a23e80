"""Finds the programs that a sandbox runs, and fetches the missing ones once into the user's cache."""

import asyncio
import fcntl
import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dra_driver.errors import GpufracError
from sandbox import apt
from sandbox.control import Progress
from sandbox.nvidia.root import TOOLKIT_PROGRAMS
from sandbox.settings import OCI_RUNTIMES

HELM = "kubernetes-helm==4.2.0"
_CONDA_PACKAGES = (
    "cni-plugins==1.3.0",
    "etcd==3.4.16",
    "kubernetes-client==1.34.3",
    HELM,
    "kubernetes-server==1.34.3",
    "runc==1.4.1",
)
_KUBERNETES = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet")
_CONTAINERD = ("containerd", "containerd-shim-runc-v2", "ctr")
_PROMETHEUS = ("prometheus", "promtool")
_FIRST_CONTAINERD_WITH_CDI = (1, 7, 2)


@dataclass(frozen=True)
class Programs:
    commands: dict[str, Path]
    """What goes on PATH inside."""
    cni: Path
    busybox: Path


def fetch(
    cache: Path, kubernetes_bin: str | None, progress: Progress, runtime_bin: str | None = None
) -> Programs:
    replacements = _kubernetes_from(Path(kubernetes_bin)) if kubernetes_bin else {}
    replacements |= runtime_from(Path(runtime_bin)) if runtime_bin else {}
    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        from_apt = pool.submit(containerd_and_busybox, cache, progress, replacements.get("containerd"))
        # In this thread, where Ctrl-C can stop it.
        prefix = cluster_programs(cache, progress)
        containerd, busybox = from_apt.result()
    _ensure_compiler(progress)
    commands = {name: prefix / "bin" / name for name in (*_KUBERNETES, "kubectl", "helm", "etcd", "runc")}
    commands |= {name: containerd / name for name in _CONTAINERD}
    return Programs(commands | replacements, prefix / "lib/cni", busybox)


def cluster_programs(cache: Path, progress: Progress) -> Path:
    announce = partial(progress, "Fetching Kubernetes, etcd, runc and Helm (once, about 200 MB)")
    return conda_prefix(cache, _CONDA_PACKAGES, announce)


def prometheus(cache: Path, progress: Progress) -> dict[str, Path]:
    """prometheus and promtool: from PATH, or else apt's, unpacked into the cache."""

    def fill(folder: Path) -> None:
        progress("Fetching Prometheus (once)")
        apt.unpack(["prometheus"], folder)
        if not (folder / "usr/bin/promtool").exists():  # Newer releases package it apart.
            apt.unpack(["promtool"], folder)

    found = {name: Path(path) for name in _PROMETHEUS if (path := shutil.which(name))}
    if len(found) == len(_PROMETHEUS):
        return found
    if not apt.is_available():
        raise GpufracError("There is no apt to fetch Prometheus with. Put prometheus and promtool on PATH.")
    cache.mkdir(parents=True, exist_ok=True)
    return {name: fill_once(cache / "prometheus", fill) / "usr/bin" / name for name in _PROMETHEUS}


def fill_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Fills `folder` unless that was done, whoever else is trying and however an earlier try ended."""
    done = folder / ".complete"
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            done.touch()
    return folder


def _kubernetes_from(folder: Path) -> dict[str, Path]:
    _require(folder, _KUBERNETES, "Name a Kubernetes server's bin folder.")
    return _executables(folder, (*_KUBERNETES, "kubectl"))


def toolkit_from(folder: Path) -> list[Path]:
    """NVIDIA's own programs, to take the place of the simulated ones."""
    _require(folder, TOOLKIT_PROGRAMS, "Name the folder of the NVIDIA Container Toolkit's programs.")
    return [folder / name for name in TOOLKIT_PROGRAMS]


def runtime_from(folder: Path) -> dict[str, Path]:
    containerd, oci = _executables(folder, _CONTAINERD), _executables(folder, OCI_RUNTIMES)
    if not (containerd or oci):
        raise GpufracError(
            f"{folder} has no executable containerd, runc or crun. Name a folder with at least one of them."
        )
    if len(oci) > 1:
        raise GpufracError(f"{folder} has both runc and crun. Name a folder with only the one to use.")
    if containerd:
        _require(folder, _CONTAINERD, "Name the bin folder of a whole containerd release.")
        if not _containerd_in(str(folder)):
            raise GpufracError(
                f"{folder}/containerd does not run here, or is older than 1.7.2. Name another."
            )
    return containerd | oci


def _executables(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    return {name: folder / name for name in names if shutil.which(folder.absolute() / name)}


def _require(folder: Path, names: Sequence[str], advice: str) -> None:
    found = _executables(folder, names)
    if missing := [name for name in names if name not in found]:
        raise GpufracError(f"{folder} has no executable {', '.join(missing)}. {advice}")


def conda_prefix(cache: Path, packages: Sequence[str], announce: Callable[[], None]) -> Path:
    """A folder that holds these conda-forge packages. `announce` is called if they must be fetched."""

    def fill(prefix: Path) -> None:
        announce()
        with tempfile.TemporaryDirectory(dir=cache) as downloads:
            try:
                asyncio.run(_install_conda_packages(packages, prefix, Path(downloads)))
            except Exception as error:  # py-rattler's errors share no base class.
                raise GpufracError(f"Cannot fetch from conda-forge. Check the network.\n{error}") from error

    pins = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    return fill_once(cache / f"programs-{pins}", fill)


async def _install_conda_packages(packages: Sequence[str], prefix: Path, downloads: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def containerd_and_busybox(cache: Path, progress: Progress, chosen: Path | None = None) -> tuple[Path, Path]:
    """containerd's folder, which is that of the `chosen` containerd if there is one, and busybox."""

    def fill(folder: Path) -> None:
        progress("Fetching containerd and busybox (once)")
        apt.unpack(["containerd", "busybox-static"], folder)

    containerd, busybox = chosen.parent if chosen else _containerd_in(None), _busybox_in(None)
    if not (containerd and busybox) and apt.is_available():
        unpacked = fill_once(cache / "debs", fill)
        path = f"{unpacked}/usr/bin:{unpacked}/bin"
        containerd, busybox = containerd or _containerd_in(path), busybox or _busybox_in(path)
    if not containerd:
        raise GpufracError(
            "The sandbox needs containerd 1.7.2 or later, with ctr and containerd-shim-runc-v2 beside it. "
            "Install your distribution's containerd package, or put a containerd release on PATH."
        )
    if not busybox:
        raise GpufracError(
            "The sandbox needs a statically linked busybox on PATH. "
            "Install your distribution's busybox-static or busybox package."
        )
    return containerd, busybox


def _containerd_in(path: str | None) -> Path | None:
    if not (found := shutil.which("containerd", path=path)):
        return None
    folder = Path(found).absolute().parent
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", _output(found, "--version"))
    recent = version and tuple(map(int, version.groups())) >= _FIRST_CONTAINERD_WITH_CDI
    return folder if recent and all((folder / name).exists() for name in _CONTAINERD) else None


def _busybox_in(path: str | None) -> Path | None:
    found = shutil.which("busybox", path=path)
    # A dynamic program names its loader just after its ELF headers.
    if found and b"/ld-" not in Path(found).read_bytes()[:4096] and "ip" in _output(found, "--list").split():
        return Path(found).absolute()
    return None


def _ensure_compiler(progress: Progress) -> None:
    if _can_link_statically():
        return
    if apt.is_available():
        progress("Installing gcc and libc6-dev with apt")
        apt.install(["gcc", "libc6-dev"])
    if not _can_link_statically():
        raise GpufracError(
            "The sandbox needs a C compiler called cc, and a static C library. "
            "Install gcc with libc6-dev (Debian, Ubuntu) or glibc-static (Fedora, RHEL)."
        )


def _can_link_statically() -> bool:
    # cc echoes the bare name when it has no such library.
    return bool(shutil.which("cc")) and Path(_output("cc", "-print-file-name=libc.a").strip()).is_absolute()


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
