"""Reads the configuration file of NVIDIA's device plugin (its api/config/v1) into the same rules."""

from collections.abc import Iterator

from dra_driver.names import Mode
from dra_driver.policy.fields import (
    HIGHEST_INDEX,
    is_mig,
    read_index,
    read_resource_name,
    read_uuid,
    refuse_mig,
)
from dra_driver.policy.matching import Match
from dra_driver.policy.own_format import ONLY_ONE
from dra_driver.policy.rules import Policy, Resource, Rule, Setting
from dra_driver.policy.values import Value, closest
from dra_driver.sharing import MOST_SHARES

VERSION = "v1"
FULL_GPU = "nvidia.com/gpu"
FEWEST_REPLICAS = 2
MODE_OF_METHOD = {"timeSlicing": Mode.TIME_SLICING, "mps": Mode.SM_SHARING}
_SECTIONS = ("version", "sharing")
_METHOD_KEYS = ("resources", "renameByDefault", ONLY_ONE)
_ENTRY_KEYS = ("name", "replicas", "rename", "devices")
# At the top of the file these are mistakes of indentation; `resources` is also a section of its own.
NESTED_KEYS = (*MODE_OF_METHOD, *_METHOD_KEYS[1:], *_ENTRY_KEYS)


def read_device_plugin_config(root: Value, *, is_profile: bool = False) -> Policy:
    """One of a ConfigMap's profiles may share nothing, or only MIG devices, since others are beside it."""
    ignored: list[str] = []
    warnings: list[str] = []

    def ignore(section: Value) -> None:
        if closest(section.name, _SECTIONS, cutoff=0.7):
            raise root.unknown(section, _SECTIONS)
        if nested := closest(section.name, NESTED_KEYS, cutoff=0.9):
            raise section.error(f"{nested} belongs inside sharing: indent it")
        ignored.append(section.name)
        warnings.extend(_flag_warnings(section))

    fields = root.fields(_SECTIONS, ignore)
    if "version" in fields:
        fields["version"].matching(VERSION, VERSION, str.lower)
    if "sharing" not in fields and "flags" not in ignored and not is_profile:
        raise root.error("sharing is missing: add it, as `sharing: {}` if no GPU has replicas")
    methods = fields["sharing"].fields(MODE_OF_METHOD) if "sharing" in fields else {}
    rules = [
        rule
        for key, mode in MODE_OF_METHOD.items()
        if key in methods
        for rule in _method(methods[key], mode, warnings, skips_mig=is_profile)
    ]
    return Policy(tuple(rules), root.source, tuple(ignored), tuple(warnings))


def _flag_warnings(section: Value) -> Iterator[str]:
    for flag in section.children.values():
        if meant := closest(flag.name, ("sharing", *MODE_OF_METHOD, *_METHOD_KEYS[1:], "replicas"), 0.9):
            places = {"sharing": "at the top", "replicas": "in an entry of sharing.timeSlicing.resources"}
            under = "under sharing" + ("" if meant in MODE_OF_METHOD else ".timeSlicing or sharing.mps")
            yield flag.located(
                f"{flag.name} has no effect under {section.name}, here or in the device plugin: "
                f"it belongs {places.get(meant, under)}"
            )
        elif flag.name == "migStrategy" and flag.text_at().lower() not in ("", "none"):
            names = (
                "pods must then ask for nvidia.com/mig-<profile>, since nvidia.com/gpu is never an instance"
                if flag.text_at().lower() == "single"
                else "pods then keep their resource names"
            )
            yield flag.located(
                "migStrategy has no effect here: serve MIG instances with the plugin's --mig and the "
                f"controller's --translate-mig, and {names}"
            )
        elif section.name == "resources" and flag.is_list:
            yield flag.located(
                f"resources.{flag.name} has no effect: to give GPUs another name, use rename under sharing"
            )


def _method(method: Value, mode: Mode, warnings: list[str], *, skips_mig: bool) -> list[Rule]:
    fields = method.fields(_METHOD_KEYS)
    wanted = f"a list like [{{name: {FULL_GPU}, replicas: 4}}]"
    entries = fields["resources"].items("a resource", wanted) if "resources" in fields else []
    if not entries:
        raise method.error(f"{method.name} has no resources: give it {wanted}, or remove it")
    rename_by_default = "renameByDefault" in fields and fields["renameByDefault"].boolean()
    default_name = f"{FULL_GPU}.shared" if rename_by_default else FULL_GPU
    only_one = fields[ONLY_ONE].boolean() if ONLY_ONE in fields else mode is Mode.SM_SHARING
    rules = []
    for entry in entries:
        if skips_mig and is_mig(name := entry.text_at("name")):
            fix = "the plugin's --mig serves each instance whole, with no replicas"
            warnings.append(entry.located(f"{name:.70} is left out, since it is a MIG device: {fix}"))
            continue
        rules += _entry(entry, Resource(mode, only_one), default_name)
        warnings += (
            entry.children[key].located(f"{key} takes effect here, though the device plugin drops it")
            for key, idle in (("devices", "all"), ("rename", default_name))
            if key in entry.children and entry.text_at(key).lower() != idle
        )
    return rules


def _entry(entry: Value, resource: Resource, default_name: str) -> list[Rule]:
    fields = entry.fields(_ENTRY_KEYS)
    for key, example in (("name", FULL_GPU), ("replicas", 4)):
        if key not in fields:
            raise entry.error(f"this resource has no {key}: add `{key}: {example}`")
    name = fields["name"]
    refuse_mig(name, name.text(FULL_GPU))
    if _qualified(name.text(FULL_GPU)) != FULL_GPU:
        raise name.wrong(f"{FULL_GPU}, and put the name that pods ask for in rename")
    replicas, rename = fields["replicas"], fields.get("rename")
    settings = (
        Setting("modes", frozenset({resource.mode}), entry.line),
        Setting("replicas", replicas.integer(FEWEST_REPLICAS, MOST_SHARES), replicas.line),
        Setting(
            "resource_name",
            read_resource_name(rename, _qualified) if rename else default_name,
            (rename or name).line,
        ),
    )
    matches = _devices(fields["devices"]) if "devices" in fields else [Match()]
    return [Rule(match, settings, entry.line, resource) for match in matches]


def _qualified(name: str) -> str:
    return name.lower() if "/" in name else f"nvidia.com/{name.lower()}"


def _devices(devices: Value) -> list[Match]:
    """A list may mix indices and UUIDs, either of which picks a GPU, so it can take two rules."""
    if devices.is_list:
        listed = devices.one_or_more(_device)
        indices = frozenset(device for device in listed if isinstance(device, int))
        uuids = frozenset(device for device in listed if isinstance(device, str))
        return [match for match in (Match(indices=indices), Match(uuids=uuids)) if match != Match()]
    wanted = "all, a count above 0, or a list of indices and UUIDs like [0, 1]"
    if devices.text(wanted).lower() == "all":
        return [Match()]
    # The device plugin refuses "1" too: it could mean one GPU, or GPU 1.
    if getattr(devices.node, "style", None):
        raise devices.wrong(f"{wanted}; a count has no quotes")
    return [Match(indices=frozenset(range(devices.integer(1, HIGHEST_INDEX + 1, wanted))))]


def _device(device: Value) -> int | str:
    is_uuid = "-" in device.text("an index or a UUID").lstrip("-")
    return read_uuid(device) if is_uuid else read_index(device)
