"""Copies an object so that it can be edited, and writes what the edits changed as a JSON patch.

`copy.deepcopy` and the jsonpatch library would together take over half of an admission's time.
"""

import copy
from collections.abc import Iterator
from typing import Any

from dra_driver.kube import Json

_SCALAR = str | int | float | None


def editable(document: Json) -> Json:
    """A copy that shares no list or mapping with `document`."""
    return {key: _copied(value) for key, value in document.items()}


def patch_between(before: Json, after: Json) -> list[Json]:
    """As in Python, true equals 1 here: no edit turns one into the other."""
    return list(_member_changes("", before, after))


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return editable(value)
    if isinstance(value, list):
        return list(map(_copied, value))
    return value if isinstance(value, _SCALAR) else copy.deepcopy(value)


def _changes(path: str, before: Any, after: Any) -> Iterator[Json]:
    if isinstance(before, dict) and isinstance(after, dict):
        yield from _member_changes(path, before, after)
    elif isinstance(before, list) and isinstance(after, list) and len(before) <= len(after):
        for index, value in enumerate(after):
            if index >= len(before):
                yield {"op": "add", "path": f"{path}/{index}", "value": value}
            elif value != before[index]:
                yield from _changes(f"{path}/{index}", before[index], value)
    else:
        yield {"op": "replace", "path": path, "value": after}


def _member_changes(path: str, before: Json, after: Json) -> Iterator[Json]:
    for key in before:
        if key not in after:
            yield {"op": "remove", "path": _member(path, key)}
    for key, value in after.items():
        if key not in before:
            yield {"op": "add", "path": _member(path, key), "value": value}
        elif value != before[key]:
            yield from _changes(_member(path, key), before[key], value)


def _member(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
