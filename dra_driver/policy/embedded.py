"""Finds a device plugin's configuration where people keep it.

That is a ConfigMap, or the values of the plugin's chart or the GPU Operator's. Values may in turn lie in a
HelmRelease, an Argo CD Application or another chart's values, and may be text there. So it goes by shape.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import yaml

from dra_driver.documents import DocumentError, compose_documents, line_of
from dra_driver.policy.own_format import HEADER, KIND
from dra_driver.policy.values import Value, closest

MOST_NODES = 50_000  # each costs the plugin about 300 bytes

_PROFILE = re.compile(
    r"""\b(timeSlicing|migStrategy)["']? ?:|\bsharing["']? ?:[\s{"']{0,99}mps\b"""
    r"""|\bkind["']?: ?["']?SharingPolicy"""
)
_VALUES_AS_TEXT = re.compile(r"values(Content|.*\.ya?ml)?")
_DEEPEST_TEXT = 2


@dataclass(frozen=True)
class Configs:
    """The profiles of one ConfigMap, from which each node's label picks one."""

    place: Value
    # The text of each, or its mapping.
    profiles: Mapping[str, Value]
    # For nodes without the label: empty for none, and None if the file does not say.
    default: str | None = None
    config_map: str = ""


def is_own_policy(root: Value) -> bool:
    """Or is meant to be one."""
    texts = {key.strip().lower(): value.text_at() for key, value in root.children.items()}
    if "kind" in texts:
        return bool(closest(texts["kind"], [KIND], 0.8)) or texts.get("apiversion") == HEADER["apiVersion"]
    return "rules" in texts or "apiversion" in texts


def is_bare_config(root: Value) -> bool:
    keys = {key.strip().lower() for key in root.children}
    return bool(keys & {"version", "sharing", "flags"}) and not keys & {"kind", "deviceplugin", "config"}


def may_hold_a_config(text: str) -> bool:
    return _PROFILE.search(text) is not None


def opened(value: Value) -> Value | None:
    """The YAML inside a text, under the lines that it has in the file. None if it is empty."""
    if not isinstance(value.node, yaml.ScalarNode):
        return value
    lines_above = line_of(value.node) - (value.node.style not in ("|", ">"))
    text = "\n" * lines_above + (value.node.value if value.text_at() else "")
    found = compose_documents(text, name=value.source, most_nodes=MOST_NODES, warn=lambda _: None)
    return replace(value, node=found[0]) if found else None


def find_configs(roots: Sequence[Value]) -> list[Configs]:
    """A ConfigMap gets its default from a ClusterPolicy or values that name it."""
    mappings = [each for root in roots for each in mappings_in(root)]
    defaults = {
        config.text_at("name"): config.text_at("default")
        for each in mappings
        if each.name == "devicePlugin" or each.text_at("config", "default")
        if (config := each.children.get("config")) and config.text_at("name")
    }
    found = []
    for mapping in mappings:
        fields = mapping.children
        profiles = fields.get("map") or fields.get("data")
        if not (profiles and _are_profiles(profiles)):
            continue
        if mapping.text_at("kind") == "ConfigMap":
            name = mapping.text_at("metadata", "name")
            found.append(Configs(profiles, profiles.children, defaults.get(name), name))
        elif mapping.name == "config":
            # The plugin's own chart falls back on a profile. The GPU Operator's does not.
            fallback = usual_default(profiles.children) if "map" in fields else ""
            found.append(Configs(profiles, profiles.children, mapping.text_at("default") or fallback))
    return found


def usual_default(profiles: Collection[str]) -> str:
    return next(iter(profiles)) if len(profiles) == 1 else "default" if "default" in profiles else ""


def _are_profiles(data: Value) -> bool:
    return any(
        "sharing" in each.children or may_hold_a_config(each.text_at())
        for each in data.children.values()
        if not _VALUES_AS_TEXT.fullmatch(each.name)
    )


def mappings_in(value: Value, texts: int = _DEEPEST_TEXT) -> Iterator[Value]:
    """Those in values that are kept as text too, unless that text is a template and no YAML."""
    if value.is_list:
        for item in value.items(value.name, ""):
            yield from mappings_in(item, texts)
    elif value.is_mapping:
        yield value
        for child in value.children.values():
            if child.name not in ("metadata", "status", "containers"):
                yield from mappings_in(child, texts)
    elif (
        texts
        and _VALUES_AS_TEXT.fullmatch(value.name)
        and re.search("config|resourceMem|devicePlugin", value.text_at())
    ):
        with suppress(DocumentError):
            yield from mappings_in(inner, texts - 1) if (inner := opened(value)) else ()
