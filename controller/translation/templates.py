"""ResourceClaimTemplates that are named after their content, so that equal fractions share one."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dra_driver.kube import CLAIM_TEMPLATES, Json
from dra_driver.names import DRIVER, MEMORY
from dra_driver.sizes import parse_quantity

KEEP_ANNOTATION = f"{DRIVER}/keep"
"""On a generated ResourceClaimTemplate: with `true`, the controller never deletes it."""


def name_for(claim_spec: Mapping[str, Any]) -> str:
    """The same for a spec as it was sent and as the API server stores it."""
    text = json.dumps(_canonical(claim_spec), sort_keys=True, separators=(",", ":"))
    return f"fraction-{hashlib.sha256(text.encode()).hexdigest()[:20]}"


def _canonical(value: Any) -> Any:
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _bytes(item) if key == MEMORY else _canonical(item) for key, item in value.items()}
    return value


def _bytes(quantity: Any) -> Any:
    """The API server respells quantities: 1024Gi comes back as 1Ti."""
    try:
        return parse_quantity(str(quantity))
    except ValueError:
        return quantity


@dataclass(frozen=True)
class Template:
    claim_spec: Json

    @cached_property
    def name(self) -> str:
        return name_for(self.claim_spec)

    def manifest(
        self, metadata: Mapping[str, Any], claim_annotations: Mapping[str, str] | None = None
    ) -> Json:
        claim_metadata = {"metadata": {"annotations": dict(claim_annotations)}} if claim_annotations else {}
        return {
            "apiVersion": CLAIM_TEMPLATES.api_version,
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": self.name, **metadata},
            "spec": {**claim_metadata, "spec": self.claim_spec},
        }
