"""The names that stand in manifests, events and statuses."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from enum import StrEnum
from types import ModuleType

from controller.translation import keys
from dra_driver.fraction_config import FractionConfig
from dra_driver.names import DRIVER
from kubelet_plugin.publish.attributes import ATTRIBUTES
from tools.reference.docstrings import docstrings, required
from tools.reference.markdown import code, table

_KEY = re.compile(rf"([a-z]+\.)?{re.escape(DRIVER)}/[a-z-]*")
# These have a key's form: two kinds of CDI device, and an attribute.
_NOT_KEYS = {("kubelet_plugin.prepare.cdi", f"{DRIVER}/{kind}") for kind in ("share", "driver")} | {
    ("controller.validation.rules", f"{DRIVER}/uuid")
}
_OF_A_CONTAINER = ("REQUEST", "LIMIT", "MODE", "CONTAINER_PORTION_LIMIT")
_OURS = "Written by "


def modules(package: str) -> Iterator[ModuleType]:
    for each in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not each.name.endswith(("__main__", "_pb2")):
            yield importlib.import_module(each.name)


def _keys() -> Iterator[tuple[str, str]]:
    for name, text in docstrings(keys).items():
        if text and not _KEY.fullmatch(key := getattr(keys, name)):
            yield keys.container_key("CONTAINER", key) if name in _OF_A_CONTAINER else key, text
    for package in ("controller", "dra_driver", "gpufrac", "kubelet_plugin"):
        for module in modules(package):
            for name, text in docstrings(module).items():
                key = getattr(module, name)
                if isinstance(key, str) and _KEY.fullmatch(key) and (module.__name__, key) not in _NOT_KEYS:
                    yield key, required(text, f"{module.__name__}.{name}")


def annotations() -> str:
    return table(["Key", "Meaning"], [(code(key), text) for key, text in _keys() if _OURS not in text])


def own_annotations() -> str:
    return table(["Key", "Meaning"], sorted((code(key), text) for key, text in _keys() if _OURS in text))


def attributes() -> str:
    return table(["Attribute", "Type", "Value"], [(code(name), *about) for name, about in ATTRIBUTES.items()])


def config() -> str:
    texts, fields = docstrings(FractionConfig), FractionConfig.model_fields.items()
    return table(
        ["Field", "Meaning"], [(code(each.alias), required(texts[name], name)) for name, each in fields]
    )


def reasons(kind: type[StrEnum]) -> str:
    texts = docstrings(kind)
    return table(
        ["Reason", "Meaning"], [(code(each), required(texts[each.name], repr(each))) for each in kind]
    )
