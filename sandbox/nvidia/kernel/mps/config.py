"""Reads the daemon's TOML file as strictly as r615 does, so that a key from a later driver is an error."""

import tomllib
from dataclasses import dataclass, field
from typing import Any

from sandbox.nvidia.kernel.mps.values import parse_name, update_settings
from sandbox.nvidia.kernel.state import MpsFeatures, MpsSettings

_SETTINGS = {"pinned_memory_limit": str, "active_thread_percentage": str, "client_priority": str}
_SERVER = _SETTINGS | {"allowed_devices": str, "uid": int, "locality_domains": bool, "namespaces": dict}

Table = dict[str, Any]


@dataclass(frozen=True)
class ServerConfig:
    name: str
    uid: int | None
    allowed_devices: str
    namespaces: dict[str, MpsSettings]


@dataclass(frozen=True)
class Config:
    features: MpsFeatures = field(default_factory=MpsFeatures)
    servers: tuple[ServerConfig, ...] = ()


def parse_config(text: str) -> Config:
    """Raises ValueError, naming the key at fault."""
    top = _checked(
        tomllib.loads(text), "the top level", {"schema_version": str, "features": dict, "servers": dict}
    )
    if top.get("schema_version", "1.0") != "1.0":
        raise ValueError('schema_version must be "1.0"')
    servers = tuple(_server(name, table) for name, table in top.get("servers", {}).items())
    return Config(_features(top.get("features", {})), servers)


def _checked(table: object, where: str, types: dict[str, Any]) -> Table:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table")
    for key, value in table.items():
        if key not in types:
            raise ValueError(f"unknown key '{key}' in {where}")
        if type(value) is not types[key]:
            raise ValueError(f"'{key}' in {where} must be of type {types[key].__name__}")
    return table


def _features(table: Table) -> MpsFeatures:
    _checked(table, "features", {"memacct": dict, "context-share": dict})
    memacct = _checked(table.get("memacct", {}), "memacct", {"enabled": bool, "audit_log": bool})
    share = _checked(
        table.get("context-share", {}), "context-share", {"enabled": bool, "default_socket": str}
    )
    if share.get("default_socket", "on") not in ("on", "off"):
        raise ValueError('default_socket must be "on" or "off"')
    return MpsFeatures(
        memacct=memacct.get("enabled", True),
        audit_log=memacct.get("audit_log", False),
        context_share=share.get("enabled", True),
        default_socket=share.get("default_socket", "on") == "on",
    )


def _server(name: str, table: Table) -> ServerConfig:
    _checked(table, f"servers.{parse_name(name)}", _SERVER)
    namespaces = {"default": _settings(table)}
    for namespace, settings in table.get("namespaces", {}).items():
        where = f"servers.{name}.namespaces.{parse_name(namespace)}"
        namespaces[namespace] = _settings(_checked(settings, where, _SETTINGS))
    return ServerConfig(name, table.get("uid"), table.get("allowed_devices", ""), namespaces)


def _settings(table: Table) -> MpsSettings:
    settings = MpsSettings()
    update_settings(settings, *(table.get(key) for key in _SETTINGS))
    return settings
