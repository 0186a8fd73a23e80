"""What was written against a release keeps working."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver import moved
from tests.released.surface import ROOT, interfaces, members, parameters

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}
EACH_RELEASE = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def takes_every_call(then, now):
    """Whether each call that the parameters `then` accepted means the same to those of `now`."""

    def positional(words):
        return [word.rstrip("=") for word in words if not word.startswith("*") or word[1] not in ",*"]

    def optional_by_name(words):
        return {
            word.strip("*,="): word.endswith("=") or re.match(r"\*[^,]", word) is not None for word in words
        }

    old, new = optional_by_name(then), optional_by_name(now)
    return (
        positional(now)[: len(positional(then))] == positional(then)
        and old.keys() <= new.keys()
        and all(optional for name, optional in new.items() if old.get(name, True))
    )


def fault(path, then):
    module, _, names = path.partition(":")
    name, _, member = names.partition(".")
    try:
        thing = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        return str(error)
    if member:
        if not any(member in members(cls) for cls in thing.__mro__):
            return "it is gone"
        thing = getattr(thing, member, None)
    now = parameters(thing)
    if then is not None and (now is None or not takes_every_call(then.split(), now)):
        return f"it took ({then}) and now takes {now}"
    return None


@EACH_RELEASE
def test_every_python_name_is_where_it_was_and_takes_what_it_took(release):
    assert len(release["python"]) > 1000
    faults = {path: found for path, then in release["python"].items() if (found := fault(path, then))}
    assert faults == {}


@EACH_RELEASE
def test_every_flag_route_metric_chart_value_and_name_in_manifests_is_still_there(release):
    now = interfaces()
    assert all(release["interfaces"].values())
    assert [
        name for kind, names in release["interfaces"].items() for name in names if name not in now[kind]
    ] == []


@pytest.mark.parametrize(
    ("then", "now", "verdict"),
    [
        ("a b=", "a b= c= *,d=", True),
        ("a *,b", "a= b", True),
        ("*rest **more", "*rest *,new= **more", True),
        ("a b=", "a b", False),
        ("a b", "b a", False),
        ("a b", "a *,b", False),
        ("a", "a b", False),
        ("a b=", "a c= b=", False),
        ("a *,b=", "a", False),
    ],
)
def test_which_changes_of_a_signature_break_a_caller(then, now, verdict):
    assert takes_every_call(then.split(), now.split()) == verdict


def test_an_old_path_gives_the_same_module_so_that_a_patch_through_it_holds():
    assert moved.MODULES
    for old, new in moved.MODULES.items():
        assert importlib.import_module(old) is importlib.import_module(new)
        assert sys.modules[new].__spec__.name == new
        assert not (ROOT / old.replace(".", "/")).with_suffix(".py").exists()


@pytest.mark.parametrize("package", ["controller", "gpufrac", "kubelet_plugin"])
def test_an_old_path_works_as_a_programs_first_import(package):
    parent, _, name = next(old for old in moved.MODULES if old.startswith(package)).rpartition(".")
    script = f"from {parent} import {name}; import {parent}.{name} as again; print(again is {name})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True\n"


def test_the_declared_api_exists():
    listed = re.findall(
        r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs/reference/python-api.md").read_text(), re.MULTILINE
    )
    names = [(module, name) for module, cell in listed for name in re.findall(r"`(\w+)`", cell)]
    assert names
    assert [each for each in names if not hasattr(importlib.import_module(each[0]), each[1])] == []
    assert not {module for module, _ in listed} & moved.MODULES.keys()
