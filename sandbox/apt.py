"""Unpacks signed Debian and Ubuntu packages into a folder, leaving the machine's own apt state alone."""

import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from dra_driver.errors import GpufracError

# Debian 12's containerd has no CDI. Debian 13's has, and runs on 12.
_DEBIAN_RELEASE = "trixie"
_DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def is_available() -> bool:
    return all(map(shutil.which, ("apt-get", "dpkg-deb")))


def unpack(packages: Sequence[str], destination: Path) -> None:
    with _private_apt(destination.parent) as (work, apt_get):
        apt_get("download", *packages)
        for package in work.glob("*.deb"):
            _run(["dpkg-deb", "--extract", str(package), str(destination)])


def unpack_layers(layers: Mapping[Path, Sequence[str]]) -> None:
    """Gives each folder its packages and all that they depend on, less what the folders before it hold."""
    with _private_apt(next(iter(layers)).parent) as (work, apt_get):
        (work / "status").touch()
        unpacked: set[Path] = set()
        for destination, packages in layers.items():
            nothing_installed = f"-oDir::State::status={work}/status"
            apt_get(
                nothing_installed, "install", "--download-only", "-y", "--no-install-recommends", *packages
            )
            fetched = set(work.glob("cache/archives/*.deb"))
            for package in sorted(fetched - unpacked):
                _run(["dpkg-deb", "--extract", str(package), str(destination)])
            unpacked = fetched


@contextlib.contextmanager
def _private_apt(parent: Path) -> Iterator[tuple[Path, Callable[..., str]]]:
    """A scratch folder, and an apt-get that keeps its lists and downloads there."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        work = Path(folder)
        for name in ("lists/partial", "cache/archives/partial", "empty"):
            (work / name).mkdir(parents=True)
        # The machine's update hooks would act on its own lists and caches.
        hooks = ("APT::Update::Pre-Invoke", "APT::Update::Post-Invoke", "APT::Update::Post-Invoke-Success")
        (work / "apt.conf").write_text("".join(f"#clear {hook};\n" for hook in hooks))
        options = {
            "Dir::State::lists": work / "lists",
            "Dir::Cache": work / "cache",
            "Acquire::Languages": "none",
            "APT::Sandbox::User": "root",
        }
        if mirror := _debian_mirror():
            source = f"deb [signed-by={_DEBIAN_KEYRING}] {mirror} {_DEBIAN_RELEASE} main\n"
            (work / "sources.list").write_text(source)
            options |= {
                "Dir::Etc::sourcelist": work / "sources.list",
                "Dir::Etc::sourceparts": work / "empty",
            }
        apt_get = ["apt-get", "-q", "-c", "apt.conf", *(f"-o{key}={value}" for key, value in options.items())]
        # One broken third-party source fails the update but not the download.
        update = subprocess.run([*apt_get, "update"], cwd=work, capture_output=True, text=True, check=False)
        yield work, lambda *arguments: _run([*apt_get, *arguments], work, earlier=update.stderr)


def install(packages: Sequence[str]) -> None:
    """For what cannot run from a folder."""
    update = subprocess.run(["apt-get", "-q", "update"], capture_output=True, text=True, check=False)
    _run(["apt-get", "-q", "install", "--yes", "--no-install-recommends", *packages], earlier=update.stderr)


def pick_debian_mirror(targets: str, codename: str) -> str | None:
    """Picks Debian's own archive from lines of "URI RELEASE": other sources have no -updates release."""
    sources = [line.split() for line in targets.splitlines()]
    for release in (f"{codename}-updates", codename):
        for source in sources:
            if source[1:] == [release]:
                return source[0]
    return None


def _debian_mirror() -> str | None:
    system = platform.freedesktop_os_release()
    if system.get("ID") != "debian" or system.get("VERSION_ID") != "12":
        return None
    targets = _run(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"])
    return pick_debian_mirror(targets, system["VERSION_CODENAME"])


def _run(command: Sequence[str], cwd: Path | None = None, earlier: str = "") -> str:
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise GpufracError(
            f"{command[0]} failed. Check the network and this machine's apt sources.\n{earlier}{done.stderr}"
        )
    return done.stdout
