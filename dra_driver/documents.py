"""Reads the YAML and JSON that people write, keeping line numbers, in bounded time and memory.

Scalars mean what they mean to kubectl, which is not what they mean to PyYAML: `1e3` is a number and `n` is
false, while `12:30` and `2024-01-01` are text. A node's tag says which.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import yaml

from dra_driver.errors import GpufracError
from dra_driver.sizes import format_size

DEEPEST = 100
MOST_NODES = 500_000
# What all the aliases of one text may stand for, counted in nodes and characters.
MOST_ALIASED = 1_000_000

_TOO_DEEP = f"nested more than {DEEPEST} deep: flatten it"
_TAG = "tag:yaml.org,2002:"
NULL, BOOL, INT, FLOAT, TEXT, MERGE = (
    _TAG + kind for kind in ("null", "bool", "int", "float", "str", "merge")
)
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
_PLAIN_SCALARS = {
    NULL: re.compile(r"(?:~|null|Null|NULL|)\Z"),
    BOOL: re.compile(rf"(?:{_TRUE}|{_FALSE})\Z"),
    INT: re.compile(
        r"[-+]?(?:0[0-7_]{0,30}|[1-9][0-9_]{0,30}|0[oO][0-7][0-7_]{0,30}|0[bB][01][01_]{0,70}"
        r"|0[xX][0-9a-fA-F][0-9a-fA-F_]{0,30})\Z"
    ),
    FLOAT: re.compile(r"[-+]?(?:\.[0-9]+|[0-9][0-9_]*(?:\.[0-9_]*)?)(?:[eE][-+]?[0-9]+)?\Z"),
    MERGE: re.compile(r"<<\Z"),
}
_OTHER_TAGS = {_TAG + kind for kind in ("str", "timestamp", "map", "seq")}
_JSON_SPACE = re.compile(r"[ \t\n]*")
# What JSON allows and YAML does not; the first choice steps over an escaped backslash.
_JSON_ONLY = re.compile(
    r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
)


class DocumentError(GpufracError):
    """Reads `name:line: cause: fix`."""

    def __init__(self, name: str, line: int | None, problem: str) -> None:
        super().__init__(f"{name}: {problem}" if line is None else f"{name}:{line}: {problem}")
        self.name, self.line, self.problem = name, line, problem


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {None: list(_PLAIN_SCALARS.items())}  # type: ignore[misc]


class _Composer(yaml.composer.Composer, _Loader):
    """libyaml's own composer refuses an anchor that is defined again, which YAML and kubectl allow."""

    def __init__(self, text: str) -> None:
        _Loader.__init__(self, text)
        yaml.composer.Composer.__init__(self)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)
        return super().compose_node(parent, index)


def read_text(source: Path | BinaryIO, *, name: str, limit: int) -> str:
    """The text of at most `limit` bytes of UTF-8, UTF-16 or UTF-32, with plain line ends."""
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                data = file.read(limit + 1)
        else:
            data = source.read(limit + 1)
    except OSError as error:
        raise DocumentError(name, None, f"cannot be read ({error.strerror}): check the path") from None
    if len(data) > limit:
        raise DocumentError(name, None, f"is larger than the limit of {format_size(limit)}: make it smaller")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"this is not {error.encoding.upper()} text: save it as UTF-8"
        raise DocumentError(name, line, problem) from None


def compose_documents(
    text: str, *, name: str, most_nodes: int = MOST_NODES, warn: Callable[[str], None] | None = None
) -> list[yaml.Node]:
    """The documents in a stream of YAML or JSON, without the empty ones. Raises DocumentError.

    With `warn`, the text is one that Helm or kubectl reads. As in those, the last of a repeated key wins,
    and a tag of the writer's own means nothing. `warn` is told of each value that is lost so.
    """
    text = _json_as_yaml(text)
    try:
        _check_size(yaml.parse(text, _Loader), name, most_nodes)
        documents: list[yaml.Node] = list(yaml.compose_all(text, _Composer))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except (yaml.YAMLError, UnicodeError):
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        raise DocumentError(name, line, "this is not plain text: save it as UTF-8") from None
    for document in documents:
        _check_meaning(document, name, warn)
    return [document for document in documents if document.tag != NULL]


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def entries(mapping: yaml.MappingNode) -> dict[str, tuple[yaml.ScalarNode, yaml.Node]]:
    """A mapping's key and value nodes by the key's text, with merge keys (`<<`) applied."""
    found: dict[str, tuple[yaml.ScalarNode, yaml.Node]] = {}
    for key, value in mapping.value:
        if key.tag == MERGE:
            for source in reversed(_merged(value)):
                found |= entries(source)
        else:
            found[_key_text(key)] = key, value
    return found


def to_data(node: yaml.Node) -> Any:
    """What kubectl would send for a node from `compose_documents`: JSON's types, with nothing shared."""
    if isinstance(node, yaml.MappingNode):
        return {key: to_data(value) for key, (_, value) in entries(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return [to_data(item) for item in node.value]
    text: str = node.value
    if node.tag == NULL:
        return None
    if node.tag == BOOL:
        return text in _TRUE.split("|")
    if node.tag == INT:
        digits = text.replace("_", "")
        return int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
    if node.tag == FLOAT and math.isfinite(number := float(text.replace("_", ""))):
        return number
    return text


def _key_text(key: yaml.ScalarNode) -> str:
    value = to_data(key)
    return value if isinstance(value, str) else json.dumps(value)


def _merged(value: yaml.Node) -> list[Any]:
    return list(value.value) if isinstance(value, yaml.SequenceNode) else [value]


def _json_as_yaml(text: str) -> str:
    """One or more JSON values as YAML on the same lines; any other text as it is."""
    decoder = json.JSONDecoder(parse_int=str, object_pairs_hook=len)
    pieces: list[str] = []
    end = 0
    while (gap := _JSON_SPACE.match(text, end)) and gap.end() < len(text):
        if text[gap.end()] not in "{[":
            return text
        try:
            _, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return text
        breaks = "\n" * max(1, gap[0].count("\n"))
        pieces += [f"{breaks}--- " if pieces else gap[0], text[gap.end() : end]]
    return _JSON_ONLY.sub(_yaml_escape, "".join(pieces)).replace("\t", " ")


def _yaml_escape(match: re.Match[str]) -> str:
    character = json.loads(f'"{match[0]}"')
    return match[0] if character == "\\" else f"\\U{ord(character):08x}"


@dataclass
class _Extent:
    """How large a node is once its aliases are written out."""

    anchor: str | None
    size: int = 1
    depth: int = 0


def _check_size(events: Iterator[Any], name: str, most_nodes: int) -> None:
    """Works on the parser's events, because composing recurses in C and keeps all that it has read."""
    parents = [_Extent(None)]
    anchors: dict[str | None, _Extent] = {}
    nodes = aliased = 0
    for event in events:
        line = event.start_mark.line + 1
        nodes += isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            parents.append(_Extent(event.anchor))
            done = _Extent(None, size=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            done = parents.pop()
            anchors[done.anchor] = done
        elif isinstance(event, yaml.ScalarEvent):
            done = anchors[event.anchor] = _Extent(event.anchor, 1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                problem = f"*{event.anchor!s:.64} names no finished anchor above it: if it is text, quote it"
                raise DocumentError(name, line, problem)
            done = anchors[event.anchor]
            aliased += done.size
        else:
            continue
        parents[-1].size += done.size
        parents[-1].depth = max(parents[-1].depth, done.depth + 1)
        for exceeded, problem in (
            (len(parents) - 1 + done.depth > DEEPEST, _TOO_DEEP),
            (nodes > most_nodes, f"more than {most_nodes} keys and values: make the file smaller"),
            (aliased > MOST_ALIASED, f"aliases repeat more than {MOST_ALIASED} characters: use fewer"),
        ):
            if exceeded:
                raise DocumentError(name, line, problem)


def _check_meaning(node: yaml.Node, name: str, warn: Callable[[str], None] | None) -> None:
    """Refuses all that `entries` and `to_data` could not read."""
    if warn and node.tag.startswith("!"):
        node.tag = TEXT
    pattern = _PLAIN_SCALARS.get(node.tag)
    if node.tag not in _OTHER_TAGS and not (
        pattern and isinstance(node, yaml.ScalarNode) and pattern.match(node.value)
    ):
        tag = node.tag.replace(_TAG, "!!")
        raise DocumentError(name, line_of(node), f"the tag {tag!r:.64} cannot be used here: remove it")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_meaning(item, name, warn)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _check_meaning(key, name, warn)
            _check_meaning(value, name, warn)
        _check_keys(node, name, warn)


def _check_keys(mapping: yaml.MappingNode, name: str, warn: Callable[[str], None] | None) -> None:
    above: dict[str, tuple[yaml.ScalarNode, yaml.Node]] = {}
    for key, value in mapping.value:
        line = line_of(key)
        if not isinstance(key, yaml.ScalarNode):
            raise DocumentError(name, line, "a key must be text: if this is a template, render it first")
        text = _key_text(key)
        problem, setting = "", {text: (key, value)}
        if text in above:
            problem = f"{text!r:.64} is also set on line {line_of(above[text][0])}: keep one"
        elif key.tag == MERGE and above:
            # YAML lets the earlier key win and kubectl the merge.
            problem = "<< repeats a key above it: put << first in its mapping"
        if key.tag == MERGE:
            if not all(isinstance(source, yaml.MappingNode) for source in _merged(value)):
                raise DocumentError(name, line, "<< merges only mappings: write it like <<: *defaults")
            setting |= entries(yaml.MappingNode(mapping.tag, [(key, value)])) if problem else {}
        if repeated := problem and above.keys() & setting.keys():
            if not warn:
                raise DocumentError(name, line, problem)
            if any(to_data(above[each][1]) != to_data(setting[each][1]) for each in repeated if each != "<<"):
                warn(f"{name}:{line}: {problem}. The later value counts, as in kubectl")
        above[text] = key, value


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> DocumentError:
    lines = text.split("\n")
    at = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    cause = error.problem or "a syntax error"
    if "nesting depth" in cause:  # libyaml looks ahead, and may reach its own limit first
        return DocumentError(name, at + 1, _TOO_DEEP)
    if error.context and error.context_mark and error.context_mark.line != at:
        cause += f" {error.context} on line {error.context_mark.line + 1}"
    nearby = "\n".join(lines[max(at - 1, 0) : at + 1])
    fixes = (
        (error.context == "while scanning an alias", "put quotes around text that starts with *"),
        ("\t" in lines[at], "use spaces, not tabs"),
        ("\xa0" in nearby, "replace the no-break spaces on this line or the one above with plain ones"),
        (lines[at].startswith("```"), "remove the Markdown fence"),
    )
    fix = next((fix for applies, fix in fixes if applies), "check the indentation, quotes and brackets")
    return DocumentError(name, at + 1, f"not YAML or JSON ({cause}): {fix}")
