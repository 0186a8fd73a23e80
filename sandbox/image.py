"""Builds gpufrac's own Containerfile with no container registry, on a base unpacked from apt's packages.

Buildah, the base and the layers are kept in the user's cache, so a later build redoes only what changed.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import resource
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dra_driver import assets
from dra_driver.errors import GpufracError
from sandbox import apt, programs
from sandbox.control import Progress

REPOSITORY, TAG = "gpufrac.invalid/gpufrac", "local"

_BUILDAH = ("buildah==1.43.0",)
# They stand in for Python's slim and full images. The second is a layer on the first.
_BASES = {
    "base": ("base-files", "coreutils", "dash", "grep", "libstdc++6", "python3", "sed"),
    "builder": ("gcc", "libc6-dev", "python3-pip"),
}
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# Buildah leaves locks and caches in these, whatever it is told. resolv.conf may be a link into the first.
_LITTERED = ("/run", "/var/lib")
_COVER = """
resolver=$(realpath -m /etc/resolv.conf) && servers=$(cat /etc/resolv.conf || true)
for folder in $1; do mount --no-mtab -t tmpfs tmpfs "$folder"; done
mkdir -p /run/lock "${resolver%/*}"
case $resolver in /run/*) echo "$servers" > "$resolver"; esac
shift && exec "$@"
"""


@contextlib.contextmanager
def built(cache: Path, progress: Progress, source: Path | None = None, tag: str = TAG) -> Iterator[Path]:
    """An archive of the image, for `ctr images import`, that lasts as long as the `with`."""
    source = source or assets.folder("Containerfile").parent
    if not (source / "Containerfile").exists():
        raise GpufracError("Building the image needs gpufrac's source. Run this from a checkout's .venv.")
    if not apt.is_available():
        raise GpufracError("The image's base is made from apt's packages, so it needs Debian or Ubuntu.")
    cache.mkdir(parents=True, exist_ok=True)
    prefix = programs.conda_prefix(cache, _BUILDAH, partial(progress, "Fetching Buildah (once)"))
    store = cache / f"images-{hashlib.sha256(repr(_BASES).encode()).hexdigest()[:12]}"
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        buildah = _Buildah(prefix, store, Path(scratch), source)
        programs.fill_once(store, lambda _: _make_bases(buildah, Path(scratch), progress))
        progress("Building gpufrac's image")
        archive = Path(scratch, "gpufrac.tar")
        arguments = [f"--build-arg={name.upper()}=localhost/{name}" for name in _BASES]
        if "PIP_INDEX_URL" in os.environ:
            arguments.append("--build-arg=PIP_INDEX_URL")
        with (store / "build.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            buildah.build(
                f"{REPOSITORY}:{tag}",
                source,
                "--layers",
                f"--volume={_CERTIFICATES}:{_CERTIFICATES}:ro",
                *arguments,
            )
            buildah.run("push", f"{REPOSITORY}:{tag}", f"docker-archive:{archive}:{REPOSITORY}:{tag}")
        yield archive


class _Buildah:
    def __init__(self, prefix: Path, store: Path, scratch: Path, source: Path) -> None:
        needed = [path.resolve() for path in (store, source)]
        self._covered = [each for each in _LITTERED if not any(path.is_relative_to(each) for path in needed)]
        self._prefix, self._store, self._scratch = prefix, store, scratch
        self.helpers = store / "helpers"
        self._config, self._policy = scratch / "containers.conf", scratch / "policy.json"
        helpers = f"{self.helpers}/usr/lib/podman"
        self._config.write_text(
            f"engine.helper_binaries_dir = {json.dumps([helpers], ensure_ascii=False)}\n"
            f"network.network_config_dir = {json.dumps(str(scratch / 'net'), ensure_ascii=False)}\n"
        )
        # Only images that were built here.
        local = {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}}
        self._policy.write_text(json.dumps({"default": [{"type": "reject"}], "transports": local}))

    def build(self, tag: str, context: Path, *options: str) -> None:
        # It would raise these, which root in a container may not.
        limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
        kept = [f"--ulimit={name}={resource.getrlimit(limit)[1]}" for name, limit in limits.items()]
        self.run("build", "--isolation=chroot", "--pull=never", f"--tag={tag}", *kept, *options, str(context))

    def run(self, verb: str, *arguments: str) -> None:
        storage = [
            f"--root={self._store}/layers",
            f"--runroot={self._scratch}/run",
            "--storage-driver=overlay",
        ]
        # In namespaces of its own, so that no mount or process outlives it.
        alone = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        alone += ["sh", "-ec", _COVER, "-", " ".join(self._covered)]
        done = subprocess.run(
            [
                *alone,
                f"{self._prefix}/bin/buildah",
                *storage,
                verb,
                f"--signature-policy={self._policy}",
                *arguments,
            ],
            env=os.environ | {"TMPDIR": str(self._scratch), "CONTAINERS_CONF": str(self._config)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        if done.returncode:
            end = "\n".join(done.stdout.splitlines()[-20:])
            raise GpufracError(f"`buildah {verb}` failed. The end of its output:\n{end}")


def _make_bases(buildah: _Buildah, scratch: Path, progress: Progress) -> None:
    progress("Making a base image with Python, and one with a compiler (once)")
    roots = {name: scratch / name / "root" for name in _BASES}
    for root in roots.values():
        root.mkdir(parents=True)
    layers = {roots[name]: packages for name, packages in _BASES.items()}
    # Buildah wants to find its network helper, though a chroot build never runs it.
    apt.unpack_layers({**layers, buildah.helpers: ["netavark"]})
    # What the packages' install scripts would have made.
    (roots["builder"] / "usr/bin/cc").symlink_to("gcc")
    (roots["base"] / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (roots["base"] / "etc/group").write_text("root:x:0:\n")
    parent = "scratch"
    for name, root in roots.items():
        root.with_name("Containerfile").write_text(f"FROM {parent}\nCOPY root /\n")
        buildah.build(parent := f"localhost/{name}", root.parent)
        shutil.rmtree(root.parent)
