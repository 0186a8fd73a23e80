"""Has a claim prefer its own tier, where that tier's classes also reach the GPUs that are not reserved."""

import copy
from collections.abc import Collection

from dra_driver.cel import cel_literal
from dra_driver.claim_specs import requests_of
from dra_driver.kube import Json
from dra_driver.names import DRIVER, Mode
from dra_driver.policy import tier_class_name

_MOST_OPTIONS = 8
_PREFIX = "in-tier-"
_IS_RESERVED = {"cel": {"expression": f"has(device.attributes[{cel_literal(DRIVER)}].reserved)"}}


def tier_first(spec: Json, overflowing: Collection[str]) -> Json:
    """Puts copies of a request's options before them, for the tier alone, as far as there is room.

    A request with `exactly` stays as it is, since its scheduler or queue may not know `firstAvailable`.
    """
    spec = copy.deepcopy(spec)
    classes = {tier_class_name(mode, tier) for tier in overflowing for mode in Mode}
    for request in requests_of(spec):
        options = request.get("firstAvailable") or []
        if any(each["name"].startswith(_PREFIX) for each in options):
            continue
        chosen = [each for each in options if each["deviceClassName"] in classes][
            : _MOST_OPTIONS - len(options)
        ]
        for at, option in enumerate(chosen):
            name = f"{_PREFIX}{at}"
            options.insert(
                at, option | {"name": name, "selectors": [*option.get("selectors", ()), _IS_RESERVED]}
            )
            for entry in (*spec["devices"].get("config", ()), *spec["devices"].get("constraints", ())):
                if f"{request['name']}/{option['name']}" in entry.get("requests", ()):
                    entry["requests"].append(f"{request['name']}/{name}")
    return spec
