"""What a webhook is, and the AdmissionReview messages that carry its question and its answer."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from dra_driver.claims import ApiModel
from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.sizes import MIB

# The API server takes objects of up to 3 MiB, and a review holds two.
LARGEST_REVIEW = 7 * MIB
# Bytes alone do not bound memory: "[]," parses to twenty times its size.
MOST_VALUES = 300_000
TIMEOUT_SECONDS = 10


class GroupVersionKind(ApiModel):
    group: str = ""
    version: str = ""
    kind: str = ""


class Review(ApiModel):
    """The API server's question."""

    uid: str
    kind: GroupVersionKind = GroupVersionKind()
    operation: str = "CREATE"
    namespace: str = ""
    dry_run: bool = False
    object: dict[str, Any]
    old_object: dict[str, Any] | None = None


@dataclass(frozen=True)
class Verdict:
    """Admits the object unless `refusal` is set. `patch` is a JSON patch, for mutating webhooks."""

    refusal: str | None = None
    warnings: Sequence[str] = ()
    patch: Sequence[Json] = ()


class Kind(Enum):
    VALIDATING = "validatingwebhookconfigurations"
    MUTATING = "mutatingwebhookconfigurations"


@dataclass(frozen=True)
class Rule:
    group: str
    resources: Sequence[str]
    operations: Sequence[str] = ("CREATE",)
    versions: Sequence[str] = ("v1",)


@dataclass(frozen=True)
class Webhook:
    """Every webhook fails closed, so `conditions` must match gpufrac's own business and nothing else.

    `handler` runs on a worker thread and may block. A GpufracError from it is a refusal with that message.
    """

    name: str
    kind: Kind
    rules: Sequence[Rule]
    # CEL by name, all of which must hold. Asked again every second, so it can follow a watch.
    conditions: Callable[[], Mapping[str, str]]
    handler: Callable[[Review], Verdict]
    # Whether the handler writes to the cluster, which it must not do for a dry run.
    side_effects: bool = False
    # Any other fields of its entry in the configuration, such as namespaceSelector or reinvocationPolicy.
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return f"/{self.name}"


def read_review(body: bytes) -> Review:
    """Raises GpufracError. The parser itself refuses nesting beyond 200 levels."""
    if sum(map(body.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise GpufracError(f"the object is too large for gpufrac: it has over {MOST_VALUES} values")
    try:
        message = from_json(body)
    except ValueError as error:
        raise GpufracError(f"the review is not JSON, or is nested over 200 deep: {error}") from None
    try:
        return Review.model_validate(message.get("request") if isinstance(message, dict) else None)
    except ValidationError:
        raise GpufracError("expected an admission.k8s.io/v1 AdmissionReview with an object") from None


def write_verdict(review: Review, verdict: Verdict) -> bytes:
    response: Json = {"uid": review.uid, "allowed": verdict.refusal is None}
    if verdict.warnings:
        # The API server drops a warning that holds a control character.
        response["warnings"] = [" ".join(warning.split()) for warning in verdict.warnings]
    if verdict.refusal is not None:
        response["status"] = {"code": 403, "message": verdict.refusal}
    elif verdict.patch:
        patch = base64.b64encode(json.dumps(list(verdict.patch)).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": patch}
    message = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return json.dumps(message).encode()
