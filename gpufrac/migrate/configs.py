"""What becomes of a device plugin's configuration, and of HAMi's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from controller.translation.model import Blocker
from controller.translation.requests import hami
from controller.translation.requests.gpu_names import HAMI_IS_OFF
from controller.translation.requests.resources import ResourceNames
from dra_driver.documents import DocumentError
from dra_driver.names import Mode
from dra_driver.policy import Policy
from dra_driver.policy.device_plugin_format import read_device_plugin_config
from dra_driver.policy.embedded import find_configs, is_bare_config, mappings_in, opened
from dra_driver.policy.own_format import KIND, read_sharing_policy
from dra_driver.policy.profiles import read_profiles
from dra_driver.policy.values import Value
from gpufrac.migrate.survey import Item, distinct

HAMI_FILE = "device-config.yaml"

# The keys of each role, in HAMi's own file and in its chart's values.
_HAMI_KEYS = {
    "count": ("resourceCountName", "resourceName"),
    "memory": ("resourceMemoryName", "resourceMem"),
    "percentage": ("resourceMemoryPercentageName", "resourceMemPercentage"),
    "cores": ("resourceCoreName", "resourceCores"),
    "priority": ("resourcePriorityName", "resourcePriority"),
}
# For each: the value that means what gpufrac does, and what follows from any other.
_HAMI_SETTINGS = {
    "memoryFactor": (1, Blocker("gpufrac reads an amount as MiB, so multiply the pods' amounts by it first")),
    "deviceMemoryScaling": (1, "gpufrac hands out only the memory that a GPU has, so fewer pods may fit"),
    "defaultMemory": (0, "a pod that names no amount gets all of a GPU, so give each its amount"),
    "defaultCores": (0, "a pod that names no gpucores gets no ceiling, so give each its own"),
}


@dataclass(frozen=True)
class SharingConfig:
    place: Value
    name: str
    is_ours: bool
    policy: Policy | None = None
    problem: str = ""


def sharing_configs(settings: Sequence[Value]) -> Iterator[SharingConfig]:
    readers: list[tuple[Value, str, bool, Callable[[], Policy]]] = []
    for root in settings:
        if root.text_at("kind") == KIND:
            readers.append((root, "", True, partial(read_sharing_policy, root)))
        elif _is_plugin_config(root):
            readers.append((root, "", False, partial(read_device_plugin_config, root)))
    for each in find_configs(settings):
        is_ours = any(KIND in profile.text_at() for profile in each.profiles.values())
        readers.append((each.place, each.config_map, is_ours, partial(read_profiles, each)))
    for place, name, is_ours, read in readers:
        try:
            yield SharingConfig(place, name, is_ours, read())
        except DocumentError as error:
            yield SharingConfig(place, name, is_ours, problem=str(error))


def _is_plugin_config(root: Value) -> bool:
    sharing, flags = root.children.get("sharing"), root.children.get("flags")
    has_method = sharing is not None and not sharing.children.keys().isdisjoint(("timeSlicing", "mps"))
    return is_bare_config(root) and (has_method or (flags is not None and "migStrategy" in flags.children))


def judge_sharing(config: SharingConfig, in_force: Policy) -> Item:
    kind = KIND if config.is_ours else "DevicePluginConfig"
    if config.policy is None:
        return _item(kind, config.place, config.name, (), [Blocker(config.problem)])
    resources = config.policy.resources
    findings = list(config.policy.warnings)
    findings += (
        f"{name} is not served by the policy: give gpufrac what `gpufrac policy convert` prints"
        for name in sorted(resources.keys() - in_force.resources.keys())
    )
    if not config.is_ours and any(each.mode is Mode.TIME_SLICING for each in resources.values()):
        findings.append("each time-sliced replica becomes a slot with its part of the memory, and no more")
    gets = [f"{name} as {resource.mode} slots" for name, resource in sorted(resources.items())]
    return _item(kind, config.place, config.name, gets, findings)


def judge_hami(settings: Sequence[Value], names: ResourceNames) -> Iterator[Item]:
    for mapping in (each for root in settings for each in mappings_in(root)):
        try:
            fields = _hami_fields(mapping)
            findings = list(_hami_findings(fields, names)) if fields else None
        except DocumentError as error:
            findings = [Blocker(error)]
        if findings is not None:
            yield _item("HamiConfig", mapping, "", (), findings)


def _hami_fields(mapping: Value) -> Mapping[str, Value]:
    """Empty unless this is the data of HAMi's ConfigMap, or its chart's values. Raises DocumentError."""
    fields = mapping.children
    if "resourceMemoryName" in mapping.text_at(HAMI_FILE) and (file := opened(fields[HAMI_FILE])):
        return file.children["nvidia"].children if "nvidia" in file.children else {}
    fields |= fields["devicePlugin"].children if "devicePlugin" in fields else {}
    is_hamis = not fields.keys().isdisjoint(("resourceMem", "deviceSplitCount", "deviceMemoryScaling"))
    return fields if is_hamis and mapping.name != "devicePlugin" else {}


def _hami_findings(fields: Mapping[str, Value], names: ResourceNames) -> Iterator[str]:
    if not names.hami:
        yield HAMI_IS_OFF
    for role, keys in _HAMI_KEYS.items():
        for key in fields.keys() & keys:
            if (name := fields[key].text_at()) and names.renamed.get(name, name) != hami.ROLES[role]:
                yield Blocker(f"{key} is {name:.80}: pass --hami-resource {role}={name:.80}")
    for key, (usual, effect) in _HAMI_SETTINGS.items():
        if key in fields and (text := fields[key].text_at()) not in ("", str(usual), f"{usual}.0"):
            yield type(effect)(f"{key} is {text:.20}: {effect}")


def _item(kind: str, place: Value, name: str, gets: Sequence[str], findings: Sequence[str]) -> Item:
    return Item(
        "config",
        kind,
        "",
        name or place.source,
        f"{place.source}:{place.line}",
        tuple(gets),
        distinct(findings),
    )
