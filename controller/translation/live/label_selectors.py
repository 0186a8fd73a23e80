"""Reads the label selector of --translate-namespaces, as the webhook configuration takes it."""

import re
from collections.abc import Iterable

from dra_driver.errors import GpufracError
from dra_driver.kube import Json

_KEY = r"(?P<key>(?:[a-z0-9][a-z0-9.-]*/)?[A-Za-z0-9][\w.-]*)"
_REQUIREMENTS = {
    "In": rf"{_KEY}(?:\s*==?\s*(?P<one>[\w.-]*)|\s+in\s*\((?P<many>[\w.,\s-]+)\))",
    "NotIn": rf"{_KEY}(?:\s*!=\s*(?P<one>[\w.-]*)|\s+notin\s*\((?P<many>[\w.,\s-]+)\))",
    "Exists": _KEY,
    "DoesNotExist": rf"!\s*{_KEY}",
}


def parse_selector(text: str) -> Json:
    """A label selector as kubectl takes it, such as `team in (a,b),!legacy`."""
    if not text.strip():
        return {}
    return {"matchExpressions": [_requirement(part.strip()) for part in re.split(r",(?![^(]*\))", text)]}


def _requirement(text: str) -> Json:
    for operator, pattern in _REQUIREMENTS.items():
        if match := re.fullmatch(pattern, text, re.ASCII):
            groups = match.groupdict()
            values: Iterable[str] = (groups["many"] or groups["one"]).split(",") if "one" in groups else ()
            listed = {"values": [value.strip() for value in values]} if values else {}
            return {"key": match["key"], "operator": operator, **listed}
    raise GpufracError(
        f"{text[:64]!r} is not a label selector: write it like team=vision "
        "or 'kubernetes.io/metadata.name in (staging,research)'"
    )
