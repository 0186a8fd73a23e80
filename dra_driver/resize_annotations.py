"""The two annotations of a pod through which anyone who may patch it asks for a resize, and is answered."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from pydantic import TypeAdapter, ValidationError

from dra_driver.claims import ApiModel
from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.names import DRIVER
from dra_driver.sizes import LARGEST_SIZE, MIB, format_size, has_unit, parse_size, round_up_to_mib
from dra_driver.wording import comparable

ANNOTATION = f"{DRIVER}/resize"
"""On a running pod: new sizes by container, such as `{"main": {"request": "24Gi", "limit": "32Gi"}}`."""
STATUS_ANNOTATION = f"{DRIVER}/resize-status"
"""Written by the controller on a pod: whether each resize is `InProgress`, `Done` or `Refused`, and why."""
# In the status, in place of a container's name, when the annotation cannot be read at all.
WHOLE_POD = "*"

_LONGEST_TEXT = 4096
_EXAMPLE = '{"main": {"request": "24Gi", "limit": "32Gi"}}'


@dataclass(frozen=True)
class Ask:
    """On each of a container's GPUs. None leaves it as it is."""

    request: int | None = None
    limit: int | None = None

    @property
    def written(self) -> dict[str, str]:
        sizes = {"request": self.request, "limit": self.limit}
        return {name: format_size(size) for name, size in sizes.items() if size}


class State(StrEnum):
    IN_PROGRESS = "InProgress"
    DONE = "Done"
    REFUSED = "Refused"


class Outcome(ApiModel):
    asked: dict[str, str]
    state: State
    # A `top_ups.Cause`, if it is refused.
    reason: str = ""
    message: str


_OUTCOMES = TypeAdapter(dict[str, Outcome])


def make_ask(request: object, limit: object) -> Ask:
    """From sizes as a person wrote them. Raises GpufracError."""
    ask = Ask(_size("request", request), _size("limit", limit))
    if not (ask.request or ask.limit):
        raise GpufracError("a resize needs a request, a limit or both")
    if ask.request and ask.limit and ask.limit < ask.request:
        below = f"the limit of {format_size(ask.limit)} is below the request of {format_size(ask.request)}"
        raise GpufracError(comparable(f"{below}: raise the limit, or leave it out"))
    return ask


def _size(name: str, written: object) -> int | None:
    if written is None:
        return None
    text = str(written)[:200]
    try:
        size = parse_size(text) if has_unit(text) else 0
    except ValueError:
        size = 0
    if not MIB <= size <= LARGEST_SIZE:
        raise GpufracError(f"the {name} {text[:64]!r} is no size of GPU memory: write it like 24Gi or 1500Mi")
    return round_up_to_mib(size)


def read_asks(pod: Json) -> dict[str, Ask]:
    """By container. Raises GpufracError."""
    text = _annotations(pod).get(ANNOTATION, "").removeprefix("\ufeff").strip() or "{}"
    if len(text) > _LONGEST_TEXT:
        raise GpufracError(
            f"{ANNOTATION} is longer than {_LONGEST_TEXT} characters: write it like {_EXAMPLE}"
        )
    try:
        entries = {name: _lowered(fields) for name, fields in _lowered(json.loads(text)).items()}
    except (ValueError, AttributeError, RecursionError):
        raise GpufracError(f"{ANNOTATION} is not JSON like {_EXAMPLE}") from None
    asks = {}
    for name, fields in entries.items():
        where = f"{ANNOTATION}, for container {name[:63]!r}"
        if unknown := fields.keys() - {"request", "limit"}:
            raise GpufracError(f"{where}: there is no field {min(unknown)[:64]!r}: write it like {_EXAMPLE}")
        try:
            asks[name] = make_ask(fields.get("request"), fields.get("limit"))
        except GpufracError as error:
            raise GpufracError(f"{where}: {error}") from None
    return asks


def write_asks(asks: Mapping[str, Ask]) -> str:
    return json.dumps({name: ask.written for name, ask in asks.items()})


def read_outcomes(pod: Json) -> dict[str, Outcome]:
    """By container. Empty if they cannot be read, since the controller then writes them again."""
    try:
        return _OUTCOMES.validate_json(_annotations(pod).get(STATUS_ANNOTATION, ""))
    except ValidationError:
        return {}


def write_outcomes(outcomes: Mapping[str, Outcome]) -> str | None:
    """None removes the annotation, in a merge patch."""
    return _OUTCOMES.dump_json(dict(outcomes), exclude_defaults=True).decode() if outcomes else None


def _annotations(pod: Json) -> Mapping[str, str]:
    return pod["metadata"].get("annotations") or {}


def _lowered(mapping: Json) -> Json:
    return {key.strip().lower(): value for key, value in mapping.items()}
