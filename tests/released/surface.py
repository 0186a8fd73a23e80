"""Describes all that a program or a manifest could have been written against.

To freeze a release, run this with that release's code and commit the result:

    git worktree add /tmp/release COMMIT
    PYTHONPATH=/tmp/release .venv/bin/python -P tests/released/surface.py > tests/released/COMMIT.json
"""

import ast
import dataclasses
import dis
import enum
import importlib
import inspect
import json
import re
from pathlib import Path
from unittest.mock import MagicMock

import click
import yaml

import dra_driver

ROOT = Path(dra_driver.__file__).parents[1]
PACKAGES = ("controller", "dra_driver", "gpufrac", "kubelet_plugin", "sandbox")
# Their constants are annotations, attributes and other names that stand in manifests.
OF_MANIFESTS = ("controller.translation.keys", "dra_driver.names")


def parameters(thing):
    """As they are written, with `=` for a default. None for what cannot be called, or has none of its own."""
    function = thing.__init__ if inspect.isclass(thing) and not hasattr(thing, "model_fields") else thing
    if not (inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function)):
        return None
    if isinstance(thing, enum.EnumType) or getattr(thing, "_is_protocol", False):
        return None
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*,"}
    return [
        f"{marks.get(each.kind.name, '')}{name}{'' if each.default is each.empty else '='}"
        for name, each in inspect.signature(thing).parameters.items()
    ]


def members(cls):
    """Its own public methods, fields and attributes."""
    names = {*vars(cls), *inspect.get_annotations(cls), *getattr(cls, "__members__", ())}
    for method in filter(inspect.isfunction, map(vars(cls).get, ("__init__", "__post_init__"))):
        names |= {step.argval for step in dis.get_instructions(method) if step.opname == "STORE_ATTR"}
    return {name for name in names if not name.startswith(("_", "model_"))}


def defined_names(source):
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (n.id for each in targets for n in ast.walk(each) if isinstance(n, ast.Name))


def python_api():
    """The parameters of each `module:name` and `module:Class.member`."""
    found = {}
    for path in sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        if path.stem == "__main__" or path.stem.endswith("_pb2"):
            continue
        module = importlib.import_module(
            ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        )
        for name in sorted({*defined_names(path.read_text()), *getattr(module, "__all__", ())}):
            if not name.startswith("_") and name not in ("log", "T"):
                thing = getattr(module, name)
                found[f"{module.__name__}:{name}"] = parameters(thing)
                is_its_own = inspect.isclass(thing) and thing.__module__ == module.__name__
                for member in sorted(members(thing)) if is_its_own else ():
                    found[f"{module.__name__}:{name}.{member}"] = parameters(getattr(thing, member, None))
    return found


def manifest_names():
    modules = map(importlib.import_module, OF_MANIFESTS)
    things = [each for module in modules for name, each in vars(module).items() if not name.startswith("_")]
    names = [each for each in things if isinstance(each, str)]
    return {
        *names,
        *(f"{each.__name__}={v}" for each in things if isinstance(each, enum.EnumType) for v in each),
    }


def flags(command, context, path="gpufrac"):
    yield path
    for each in command.params:
        is_option = isinstance(each, click.Option)
        for word in (*each.opts, *each.secondary_opts) if is_option else [each.name.upper()]:
            yield f"{path} {word}"
            yield from (f"{path} {word}={choice}" for choice in getattr(each.type, "choices", ()))
        if each.envvar:
            yield f"{path} ${each.envvar}"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from flags(command.get_command(context, name), context, f"{path} {name}")


def routes():
    """The controller's. tests/plugin/test_readiness.py asks for the plugin's three."""
    from_release = {
        name: importlib.import_module(f"controller.{name}")
        for name in ("app", "gates", "inventory", "parts", "policy", "server")
    }
    app, gates, inventory, parts, policy, server = from_release.values()
    options = importlib.import_module("gpufrac.commands.controller").command.make_context("", []).params
    settings = parts.Settings(
        **{each.name: options[each.name] for each in dataclasses.fields(parts.Settings)}
    )
    kube = MagicMock()
    shared = parts.Shared(
        settings,
        kube,
        inventory.Inventory(kube),
        policy.PolicyKeeper(kube, None),
        gates.CapacityGate(kube, ""),
    )
    webhooks = [webhook for part in app.guarded_parts(shared) for webhook in part.webhooks]
    apps = server.admission_app(webhooks, bool), server.status_app(str)
    return {f"{route.method} {route.resource.canonical}" for app in apps for route in app.router.routes()}


def metrics():
    """From the reference, which a cluster test holds to what is served."""
    page = (ROOT / "docs/reference/metrics.md").read_text()
    for name, labels in re.findall(r"^\| `(gpufrac_\w+)` \| \w+ \| (.*?) \|", page, re.MULTILINE):
        yield from (name, *(f"{name}{{{label}}}" for label in re.findall(r"\w+", labels)))


def chart_values(values, prefix=""):
    for key, value in values.items():
        yield f"{prefix}{key}"
        yield from chart_values(value, f"{prefix}{key}.") if isinstance(value, dict) else ()


def interfaces():
    main = importlib.import_module("gpufrac.cli").main
    found = {
        "chart values": chart_values(yaml.safe_load((ROOT / "charts/gpufrac/values.yaml").read_text())),
        "flags": flags(main, click.Context(main)),
        "manifest names": manifest_names(),
        "metrics": metrics(),
        "routes": routes(),
    }
    return {kind: sorted(set(names)) for kind, names in found.items()}


if __name__ == "__main__":
    api = {name: None if each is None else " ".join(each) for name, each in python_api().items()}
    print(json.dumps({"interfaces": interfaces(), "python": api}, indent=0))
