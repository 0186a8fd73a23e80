"""What the sdist and the wheel hold, and what they ask for."""

import re
import tomllib
import zipfile

from packaging.requirements import Requirement
from packaging.version import Version

ASSETS = ("charts", "deviceclasses", "examples", "manifests")


def files(folder):
    """Their contents by relative name, through symbolic links."""
    found = {}
    for path in folder.iterdir():
        if path.is_file():
            found[path.name] = path.read_bytes()
        elif path.name != "__pycache__":
            found |= {f"{path.name}/{name}": content for name, content in files(path).items()}
    return found


def members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_sdist_holds_no_stray_file_and_no_link(sdist):
    assert list(sdist.rglob("junk*")) == []
    assert [path for path in sdist.rglob("*") if path.is_symlink()] == []


def test_the_sdist_and_a_checkout_give_the_same_wheel(wheel, wheel_from_checkout):
    assert members(wheel) == members(wheel_from_checkout)


def test_the_wheel_holds_every_file_of_the_packages_and_the_assets_and_no_other(checkout, wheel):
    packages = [path.parent.name for path in checkout.glob("*/py.typed")]
    places = {name: name for name in packages} | {name: f"dra_driver/_assets/{name}" for name in ASSETS}
    expected = {f"{place}/{name}" for folder, place in places.items() for name in files(checkout / folder)}
    assert {name for name in members(wheel) if ".dist-info/" not in name} == expected


def test_protobuf_must_be_as_new_as_the_generated_code_which_refuses_an_older_one(checkout):
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    (protobuf,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "protobuf")
    (floor,) = (Version(each.version) for each in protobuf.specifier if each.operator == ">=")
    generated = [
        Version(re.search(r"Protobuf Python Version: (\S+)", path.read_text())[1])
        for path in checkout.glob("kubelet_plugin/rpc/*_pb2.py")
    ]
    assert floor >= max(generated)
