"""A cordon on one GPU. It is an annotation on the Node, and so outlasts the plugin and a reboot."""

from dra_driver.kube import Json
from dra_driver.names import DRIVER

_PREFIX = f"cordon.{DRIVER}/"
"""On a Node, followed by a device's name: cordons that GPU. The value is the reason."""


def cordon_annotation(gpu: str) -> str:
    return _PREFIX + gpu


def read_cordons(node: Json) -> dict[str, str]:
    """The reason for each, which may be empty, by the GPU's device name."""
    annotations = node["metadata"].get("annotations") or {}
    return {key.removeprefix(_PREFIX): why for key, why in annotations.items() if key.startswith(_PREFIX)}
