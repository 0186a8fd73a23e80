"""Builds the simulator's C once for each content, into a cache that several sandboxes may share."""

import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from dra_driver.errors import GpufracError

_HEADERS = {"nvidia-nvml-dev": "nvml.h", "nvidia-cuda-runtime": "cuda.h"}


@cache
def nvidia_headers() -> tuple[Path, ...]:
    """nvml.h and cuda.h, from NVIDIA's own wheels."""
    try:
        return tuple(
            Path(file.locate())
            for package, name in _HEADERS.items()
            for file in importlib.metadata.files(package) or ()
            if file.name == name
        )
    except importlib.metadata.PackageNotFoundError as error:
        raise GpufracError(
            f"the simulated driver needs a header from {error.name}; install gpufrac with its sandbox extra"
        ) from error


def cached_file(cache: Path, name: str, inputs: Iterable[bytes], make: Callable[[Path], None]) -> Path:
    """The file that `make` writes from `inputs`. Racing builders each rename a whole file into place."""
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in inputs)).hexdigest()[:16]
    target = cache / "simulator" / key / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch) / name
            make(draft)
            draft.replace(target)
    return target


def compile_c(cache: Path, name: str, sources: Sequence[Path], flags: Sequence[str] = ()) -> Path:
    """Compiles and links `sources`. Headers among them only count towards the cache key."""
    options = ["-O1", "-Wall", "-Wextra", *flags]

    def run_compiler(output: Path) -> None:
        if shutil.which("cc") is None:
            raise GpufracError("the simulated driver needs a C compiler; install gcc and libc6-dev")
        units = [str(source) for source in sources if source.suffix == ".c"]
        result = subprocess.run(["cc", "-o", output, *units, *options], capture_output=True, text=True)
        if result.returncode != 0:
            raise GpufracError(f"cc could not build {name}; is libc6-dev installed?\n{result.stderr}")

    target = [platform.machine(), os.confstr("CS_GNU_LIBC_VERSION") or ""]
    inputs = [*(word.encode() for word in [*target, *options]), *(source.read_bytes() for source in sources)]
    return cached_file(cache, name, inputs, run_compiler)
