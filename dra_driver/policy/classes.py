"""The names of the DeviceClasses that follow from a policy. Claims refer to them, so they never change."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dra_driver.names import CLASS_OF_MODE, DRIVER, Mode

RESERVATION_ANNOTATION = f"{DRIVER}/reservation"
"""Written by the controller on a reserved tier's DeviceClasses: the namespaces that it is reserved for."""
LONGEST_TIER = 40  # keeps a class's name within a label value


def tier_class_name(mode: Mode, tier: str) -> str:
    """The class that asks for `mode` on a GPU of `tier`. No policy has a tier that contains "gpu"."""
    return f"{CLASS_OF_MODE[mode]}-{tier}"


def resource_class_name(resource: str) -> str:
    """The class behind an extended resource. The hash keeps apart names that look alike without "gpu"."""
    words = re.sub(r"[^a-z0-9]+|gpu", " ", resource.rpartition("/")[2].lower())[:40].split()
    return "-".join(["fraction-slot", *words, hashlib.sha256(resource.encode()).hexdigest()[:8]])


def write_reservation(tier: str, namespaces: Iterable[str], *, overflow: bool = False) -> str:
    written = {"version": 1, "tier": tier, "namespaces": sorted(namespaces)}
    return json.dumps(written | {"overflow": True} if overflow else written)


def reservation_of(device_class: Mapping[str, Any]) -> str | None:
    annotations: Mapping[str, str] = device_class["metadata"].get("annotations") or {}
    return annotations.get(RESERVATION_ANNOTATION)


def read_reservations(annotations: Iterable[str | None]) -> dict[str, frozenset[str]]:
    """The namespaces of each tier, from the classes' RESERVATION_ANNOTATION. A damaged one names none."""
    return {tier: namespaces for tier, namespaces, _ in _read(annotations)}


def read_overflowing(annotations: Iterable[str | None]) -> frozenset[str]:
    """The tiers that overflow, likewise."""
    return frozenset(tier for tier, _, overflows in _read(annotations) if overflows)


def _read(annotations: Iterable[str | None]) -> Iterator[tuple[str, frozenset[str], bool]]:
    for text in filter(None, annotations):
        try:
            stored = json.loads(text)
            if stored["version"] == 1:
                yield (
                    str(stored["tier"]),
                    frozenset(map(str, stored["namespaces"])),
                    bool(stored.get("overflow")),
                )
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
