import itertools
import json
from collections.abc import Iterator
from typing import Any

import yaml

from sandbox import chart
from tools.reference.docstrings import required
from tools.reference.markdown import code, table


def values() -> str:
    text = (chart.folder() / "values.yaml").read_text()
    schema = json.loads((chart.folder() / "values.schema.json").read_text())
    root = yaml.compose(text)
    assert root
    rows = _rows(root, yaml.safe_load(text), schema, text.splitlines(), "")
    return table(["Value", "Default", "Meaning"], rows)


def _rows(
    node: yaml.Node, given: dict[str, Any], schema: dict[str, Any], lines: list[str], path: str
) -> Iterator[tuple[str, str, str]]:
    for key, child in node.value:
        name, part = f"{path}{key.value}", schema["properties"][key.value]
        if "properties" in part:
            yield from _rows(child, given[key.value], part, lines, f"{name}.")
            continue
        above = (line.strip() for line in reversed(lines[: key.start_mark.line]))
        comment = [line.lstrip("# ") for line in itertools.takewhile(lambda line: line[:1] == "#", above)]
        yield code(name), code(json.dumps(given[key.value])), required(" ".join(reversed(comment)), name)
