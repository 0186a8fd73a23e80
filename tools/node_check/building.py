"""Lays out gpufrac and its locked dependencies for every supported Python, and zips them."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipapp
import zipfile
from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path

import click

from tools.node_check import launcher

ROOT = Path(__file__).parents[2]
PACKAGES = ("dra_driver", "gpufrac", "kubelet_plugin")
# What the check imports. The Kubernetes client and what it needs come in with the plugin's modules.
PORTABLE = (
    *("annotated-types", "click", "nvidia-ml-py", "prometheus-client", "pydantic", "rich"),
    *("typing-extensions", "typing-inspection"),
    *("certifi", "charset-normalizer", "durationpy", "idna", "kubernetes", "oauthlib", "python-dateutil"),
    *("pyyaml", "requests", "requests-oauthlib", "urllib3", "websocket-client"),
)
# A native module's file name has its Python and its processor in it, so all builds share one folder.
NATIVE = ("pydantic-core",)
LARGEST = 40_000_000


def build(output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        library = tree / launcher.LIBRARY
        targets = list(product(launcher.PYTHONS, launcher.MACHINES))
        _unpack(PORTABLE, *targets[0], library)
        for speedup in list(library.rglob("*.so")):  # Each has a plain Python twin.
            speedup.unlink()
        # Most of the Kubernetes client's size, and never imported.
        shutil.rmtree(library / "kubernetes/aio")
        for model in list(library.glob("kubernetes/client/*/[!_]*.py")):
            model.unlink()
        for python, machine in targets:
            _unpack(NATIVE, python, machine, library)
        _copy_gpufrac(library)
        _require_loading(library)
        shutil.copy(launcher.__file__, tree / "__main__.py")
        zipapp.create_archive(tree, built := Path(scratch, "built"), "/usr/bin/env python3", compressed=True)
        if (size := built.stat().st_size) >= LARGEST:
            raise click.ClickException(f"the file would have {size} bytes, and must have under {LARGEST}")
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(built, output)
        output.chmod(0o755)


def locked(names: Collection[str]) -> str:
    """Their entries in the image's lock file, with the hashes."""
    entries = re.split(r"\n(?=\w)", (ROOT / "requirements-image.lock").read_text())
    by_name = {entry.partition("==")[0]: entry for entry in entries}
    return "\n".join(by_name[name] for name in names)


def _unpack(names: Sequence[str], python: str, machine: str, library: Path) -> None:
    with tempfile.TemporaryDirectory() as wheels:
        (requirements := Path(wheels, "requirements.txt")).write_text(locked(names))
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--require-hashes"]
        command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={wheels}"]
        command += [f"--platform=manylinux2014_{machine}", f"--requirement={requirements}"]
        if subprocess.run(command).returncode:
            raise click.ClickException(f"pip could not fetch the wheels for Python {python} on {machine}")
        for wheel in Path(wheels).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(library)


def _require_loading(library: Path) -> None:
    try:
        python = launcher.find_python()
    except launcher.CannotRunError:
        return  # A machine that cannot run the file can still build it.
    if failure := launcher.why_it_does_not_load(python, library):
        raise click.ClickException(f"the file would not run: {failure}")


def _copy_gpufrac(library: Path) -> None:
    for package in PACKAGES:
        shutil.copytree(ROOT / package, library / package, ignore=shutil.ignore_patterns("__pycache__"))
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    # So that a report tells which guesses it tried, between releases too.
    commit = subprocess.run(
        "git rev-parse --short HEAD", shell=True, cwd=ROOT, capture_output=True, text=True
    )
    version += "" if commit.returncode else f"+g{commit.stdout.strip()}"
    (metadata := library / f"gpufrac-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: gpufrac\nVersion: {version}\n")
