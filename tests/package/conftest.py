"""Builds the sdist, builds the wheel from it, and installs that where the checkout cannot be imported."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(target, source, output):
    run(sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", output, cwd=source)
    (built,) = output.iterdir()
    return built


@dataclass(frozen=True)
class Installation:
    prefix: Path

    @property
    def packages(self):
        return Path(sysconfig.get_path("purelib", "venv", {"base": self.prefix}))

    def run(self, program, *arguments):
        return run(self.prefix / "bin" / program, *arguments, cwd=self.prefix)


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A copy of the checkout, with what people leave lying in theirs."""
    copy = tmp_path_factory.mktemp("checkout")
    generated = shutil.ignore_patterns(".git", ".*venv", ".*_cache", ".hypothesis", "__pycache__", "build")
    shutil.copytree(CHECKOUT, copy, symlinks=True, ignore=generated, dirs_exist_ok=True)
    for name in ("junk.kubeconfig", "env/junk.py", "build/junk.json", "sandbox/__pycache__/junk.pyc"):
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).touch()
    return copy


@pytest.fixture(scope="session")
def sdist(checkout, tmp_path_factory):
    """Unpacked."""
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(build("sdist", checkout, tmp_path_factory.mktemp("sdist"))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4.
        archive.extractall(folder)
    (top,) = folder.iterdir()
    return top


@pytest.fixture(scope="session")
def wheel(sdist, tmp_path_factory):
    return build("wheel", sdist, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def wheel_from_checkout(checkout, tmp_path_factory):
    """What `pip install git+...` installs."""
    return build("wheel", checkout, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("installed").resolve())
    venv.create(installation.prefix, symlinks=True)
    # Borrows the dependencies. Python reads no .pth file in that folder, so the checkout stays out.
    (installation.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # With no index, pip also fails unless the locked versions meet the wheel's requirements.
    options = ["--no-index", "--no-compile", "--disable-pip-version-check"]
    installation.run("python", "-m", "pip", "install", *options, f"{wheel}[sandbox]")
    return installation
