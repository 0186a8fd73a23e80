"""The chart is whole wherever it travels, and the image's dependencies are the tested ones."""

import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sandbox import chart

REPOSITORY = Path(__file__).parents[2]
MONITORED = {"monitoring": {"alerts": True, "dashboard": True}}


def build(source, target, destination):
    command = [sys.executable, "-m", "hatchling", "build", f"--target={target}", f"--directory={destination}"]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    (built,) = destination.iterdir()
    return built


def locked(name):
    entries = re.findall(
        r"^([\w.-]+)==(\S+).*\n((?: +--hash.*\n)+)", (REPOSITORY / name).read_text(), re.MULTILINE
    )
    return {(package, version, hashes) for package, version, hashes in entries}


def test_a_packaged_chart_renders_the_same(helm, render, tmp_path):
    helm("package", chart.folder(), f"--destination={tmp_path}")
    (package,) = tmp_path.iterdir()
    assert render(MONITORED, source=package) == render(MONITORED)


def test_so_does_the_chart_in_a_wheel_built_from_the_sdist(render, tmp_path):
    with tarfile.open(build(REPOSITORY, "sdist", tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    with zipfile.ZipFile(build(source, "wheel", tmp_path / "wheel")) as wheel:
        wheel.extractall(tmp_path / "site")
    packaged = tmp_path / "site/dra_driver/_assets"
    assert render(MONITORED, source=packaged / "charts/gpufrac") == render(MONITORED)
    for name in ("deviceclasses", "manifests"):
        assert {path.name for path in (packaged / name).iterdir()} == {
            path.name for path in (REPOSITORY / name).iterdir()
        }


def test_the_images_locks_are_parts_of_the_main_one():
    runtime, building = locked("requirements-image.lock"), locked("requirements-build.lock")
    assert runtime | building <= locked("requirements.lock"), "run `make lock`"
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    for wanted, lock in (
        (project["project"]["dependencies"], runtime),
        (project["build-system"]["requires"], building),
    ):
        versions = {package: version for package, version, _ in lock}
        for requirement in map(Requirement, wanted):
            assert versions.get(canonicalize_name(requirement.name), "0") in requirement.specifier, (
                "run `make lock`"
            )
    assert not {"py-rattler", "pytest"} & {package for package, _, _ in runtime}
