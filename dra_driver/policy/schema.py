"""The JSON schema of both formats, for editors. `gpufrac policy schema` writes docs/policy.schema.json."""

from collections.abc import Mapping

from dra_driver.policy import device_plugin_format as plugin
from dra_driver.policy.fields import (
    HIGHEST_INDEX,
    MATCH_FIELDS,
    RESOURCE_NAME,
    SETTING_FIELDS,
    UUID,
    Field,
    Schema,
    integer_schema,
    text_schema,
)
from dra_driver.policy.own_format import HEADER, ONLY_ONE
from dra_driver.policy.rules import MOST_RULES
from dra_driver.sharing import DEFAULT_TIER, MOST_SHARES

_ONLY_ONE = {"type": "boolean", "description": "Refuses a container that asks for more than one slot."}


def policy_schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpufrac node policy",
        "description": "`gpufrac policy check` also finds rules that disagree, which a schema cannot.",
        "type": "object",
        "if": {"anyOf": [{"required": [key]} for key in (*HEADER, "rules")]},
        "then": _sharing_policy(),
        "else": _device_plugin_config(),
    }


def _mapping(properties: Mapping[str, Schema], *required: str) -> Schema:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(required)} if required else schema


def _properties(fields: Mapping[str, Field]) -> dict[str, Schema]:
    return {key: {"description": field.description, **field.schema} for key, field in fields.items()}


def _sharing_policy() -> Schema:
    match = {"description": "Picks GPUs; without it, all of them.", **_mapping(_properties(MATCH_FIELDS))}
    rule = _mapping({"match": match, **_properties(SETTING_FIELDS), ONLY_ONE: _ONLY_ONE}) | {
        "anyOf": [{"required": [key]} for key in SETTING_FIELDS],
        "dependencies": {
            "resourceName": {"required": ["replicas", "modes"], "properties": {"modes": {"maxItems": 1}}},
            ONLY_ONE: ["resourceName"],
            "overflow": ["reservedFor"],
            "reservedFor": {"required": ["tier"], "properties": {"tier": {"not": {"const": DEFAULT_TIER}}}},
        },
    }
    header = {key: {"const": value} for key, value in HEADER.items()}
    rules = {"type": "array", "items": rule, "maxItems": MOST_RULES}
    return _mapping({**header, "rules": rules}, *HEADER, "rules")


def _device_plugin_config() -> Schema:
    device = {"anyOf": [integer_schema(0, HIGHEST_INDEX), text_schema("[0-9]{1,3}"), text_schema(UUID)]}
    listed = {"type": "array", "items": device, "minItems": 1}
    entry = {
        "name": {"enum": [plugin.FULL_GPU, "gpu"]},
        "replicas": integer_schema(plugin.FEWEST_REPLICAS, MOST_SHARES),
        "rename": {"anyOf": [text_schema(RESOURCE_NAME), text_schema("[a-z0-9]([-a-z0-9.]{0,51}[a-z0-9])?")]},
        "devices": {"anyOf": [{"const": "all"}, integer_schema(1, HIGHEST_INDEX + 1), listed]},
    }
    resources = {"type": "array", "items": _mapping(entry, "name", "replicas"), "minItems": 1}
    method: Schema = {"resources": resources, "renameByDefault": {"type": "boolean"}, ONLY_ONE: _ONLY_ONE}
    return {
        "description": "The configuration file of NVIDIA's device plugin.",
        "properties": {
            "version": {"const": plugin.VERSION},
            "sharing": _mapping(dict.fromkeys(plugin.MODE_OF_METHOD, _mapping(method, "resources"))),
        },
        "propertyNames": {"not": {"enum": list(plugin.NESTED_KEYS)}},
        "anyOf": [{"required": ["sharing"]}, {"required": ["flags"]}],
    }
