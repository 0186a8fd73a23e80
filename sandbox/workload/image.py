"""Assembles the workload image from files on this machine, so that it needs no registry and no builder."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from dra_driver.errors import GpufracError
from sandbox.nvidia.compiler import cached_file, compile_c
from sandbox.nvidia.root import LIBRARY_DIRECTORY

IMAGE = "gpufrac.invalid/workload:1"
_GPU_ALLOC_SOURCE = Path(__file__).parent / "gpu-alloc.c"

# As a container's first process, a bare `sleep` would ignore SIGTERM.
_SLEEP_UNTIL_STOPPED = ["sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]
_ACCOUNTS = {
    "etc/passwd": b"root:x:0:0:root:/:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "etc/group": b"root:x:0:\nnogroup:x:65534:\n",
}


def build_gpu_alloc(cache: Path) -> Path:
    """`gpu-alloc` for this machine's C library."""
    # The image has no ld.so.cache, and not every distribution's loader looks in this directory by itself.
    search_path = f"-Wl,--enable-new-dtags,-rpath,/{LIBRARY_DIRECTORY}"
    return compile_c(cache, "gpu-alloc", [_GPU_ALLOC_SOURCE], [search_path, "-ldl"])


def build_image(cache: Path, busybox: Path) -> Path:
    """An archive of `IMAGE` for `ctr images import`."""
    gpu_alloc = build_gpu_alloc(cache)
    files = {"bin/busybox": busybox, "usr/bin/gpu-alloc": gpu_alloc}
    files |= _shared_libraries(gpu_alloc) | _shared_libraries(busybox)
    contents = {name: source.read_bytes() for name, source in files.items()} | _ACCOUNTS

    def write(archive: Path) -> None:
        links = {f"bin/{applet}": "busybox" for applet in _applets(busybox) if applet != "busybox"}
        archive.write_bytes(_image_archive(_tar(contents, links, scratch_directory="tmp")))

    return cached_file(cache, "workload.tar", [Path(__file__).read_bytes(), *contents.values()], write)


def _shared_libraries(program: Path) -> dict[str, Path]:
    """The loader and libraries that `program` needs, by their place in the image; none if it is static."""
    listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    return {path.lstrip("/"): Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}


def _applets(busybox: Path) -> list[str]:
    result = subprocess.run(["busybox", "--list"], executable=busybox, capture_output=True, text=True)
    if "sh" not in result.stdout.split():
        raise GpufracError(f"{busybox} is not a busybox with a shell; install busybox-static")
    return result.stdout.split()


def _image_archive(layer: bytes) -> bytes:
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "Cmd": _SLEEP_UNTIL_STOPPED},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
    return _tar(documents | {"layer.tar": layer}, links={})


def _tar(files: Mapping[str, bytes], links: Mapping[str, str], scratch_directory: str | None = None) -> bytes:
    """An archive that depends on nothing but its arguments: no owners and no times."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:

        def add(name: str, kind: bytes, mode: int, data: bytes = b"", target: str = "") -> None:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(data), target
            archive.addfile(entry, io.BytesIO(data))

        for directory in sorted(
            {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
        ):
            add(directory, tarfile.DIRTYPE, 0o755)
        if scratch_directory:
            add(scratch_directory, tarfile.DIRTYPE, 0o1777)
        for name, data in files.items():
            add(name, tarfile.REGTYPE, 0o755 if data.startswith(b"\x7fELF") else 0o644, data)
        for name, target in links.items():
            add(name, tarfile.SYMTYPE, 0o777, target=target)
    return output.getvalue()
