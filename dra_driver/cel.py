"""Evaluates the part of CEL that device selectors commonly use, and admits to the rest.

The libraries either lack `cel.bind`, which every class uses, or would add 60 MB to each node's image. This
part of CEL has Python's grammar once three operators are respelled, so `ast` parses it. Nothing is executed.
"""

import ast
import json
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from dra_driver.kube import Json
from dra_driver.names import DRIVER
from dra_driver.sizes import parse_quantity

MOST_TOKENS = 400

_TOKEN = re.compile(r""""[^"\\\n]*"|'[^'\\\n]*'|\w+|&&|\|\||[=!<>]=|\S""", re.ASCII)
_SPELLING = {"&&": "and", "||": "or", "!": "~", "in": "in", "true": "True", "false": "False"}
_SAME_SPELLING = re.compile(r"""["'].+|[0-9]+|[=!<>]=|[-<>()\[\],.]""")
# Means the same to RE2 and to `re`, and cannot make `re` backtrack for long.
_PLAIN_PATTERN = re.compile(r"(?:[\w ^$.|-]*\.\*){0,3}[\w ^$.|-]*", re.ASCII)
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_STRING_TESTS: dict[str, Callable[[str, str], bool]] = {
    "_startsWith": str.startswith,
    "_endsWith": str.endswith,
    "_contains": operator.contains,
}


class NotUnderstoodError(Exception):
    """The selector may be sound, but it is beyond this module."""


class MissingAttributeError(Exception):
    """The selector reads what the device does not have, which makes the scheduler give up on the pod."""


@dataclass(frozen=True)
class _Ordered:
    """A quantity or a version."""

    kind: str
    parts: tuple[int, ...]


def cel_literal(value: str | Sequence[str]) -> str:
    """A text or a list of texts as CEL, whatever they contain."""
    return json.dumps(value if isinstance(value, str) else list(value), ensure_ascii=False)


def selects(expression: str, device: Json) -> bool:
    """Whether `expression` picks `device`, an entry of one of our slices."""
    view = {
        "driver": DRIVER,
        "allowMultipleAllocations": bool(device.get("allowMultipleAllocations")),
        "attributes": _by_domain(device["attributes"], _attribute),
        "capacity": _by_domain(device["capacity"], lambda entry: _quantity(entry["value"])),
    }
    try:
        return _boolean(_evaluate(_parse(expression), {"_device": view}))
    except (RecursionError, ValueError):
        raise NotUnderstoodError from None


def _by_domain(entries: Json, read: Callable[[Json], object]) -> Mapping[str, Json]:
    domains: dict[str, Json] = defaultdict(dict)  # As in Kubernetes, an unknown domain is empty.
    for qualified, entry in entries.items():
        domain, _, name = qualified.rpartition("/")
        domains[domain or DRIVER][name] = read(entry)
    return domains


def _attribute(entry: Json) -> object:
    return _version(entry["version"]) if "version" in entry else next(iter(entry.values()))


def _quantity(text: str) -> _Ordered:
    return _Ordered("quantity", (parse_quantity(text),))


def _version(text: str) -> _Ordered:
    return _Ordered("version", tuple(map(int, text.split("."))))


@cache
def _parse(expression: str) -> ast.expr:
    tokens = _TOKEN.findall(expression)
    if len(tokens) > MOST_TOKENS or '"""' in expression or "'''" in expression:
        raise NotUnderstoodError
    try:
        return ast.parse(" ".join(map(_respell, tokens)), mode="eval").body
    except (SyntaxError, MemoryError):  # The second is how the parser reports deep nesting.
        raise NotUnderstoodError from None


def _respell(token: str) -> str:
    if token in _SPELLING or _SAME_SPELLING.fullmatch(token):
        return _SPELLING.get(token, token)
    if token.isidentifier():
        return f"_{token}"  # So that no name is a keyword of Python's.
    raise NotUnderstoodError


def _evaluate(node: ast.expr, scope: Json) -> Any:
    match node:
        case ast.Constant(bool() | int() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
        case ast.UnaryOp(ast.Invert(), operand):
            return not _boolean(_evaluate(operand, scope))
        case ast.Name(name) if name in scope:
            return scope[name]
        case ast.List(items):
            return [_evaluate(item, scope) for item in items]
        case ast.Attribute(owner, name):
            return _member(_evaluate(owner, scope), name[1:])
        case ast.Subscript(owner, key):
            return _member(_evaluate(owner, scope), _evaluate(key, scope))
        case ast.BoolOp(join, terms):
            return _join(terms, scope, decisive=isinstance(join, ast.Or))
        case ast.Compare(left, [comparison], [right]):
            return _compare(comparison, _evaluate(left, scope), _evaluate(right, scope))
        case ast.Call(function, arguments):
            return _call(function, arguments, scope)
    raise NotUnderstoodError


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise NotUnderstoodError
    return value


def _member(owner: object, key: object) -> object:
    if not isinstance(owner, dict) or not isinstance(key, str):
        raise NotUnderstoodError
    try:
        return owner[key]
    except KeyError:
        raise MissingAttributeError(key) from None


def _join(terms: list[ast.expr], scope: Json, *, decisive: bool) -> bool:
    """In CEL a decisive term wins over an error, wherever it stands."""
    failures: list[Exception] = []
    for term in terms:
        try:
            if _boolean(_evaluate(term, scope)) is decisive:
                return decisive
        except NotUnderstoodError as error:
            failures.insert(0, error)  # It might have been decisive.
        except MissingAttributeError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return not decisive


def _compare(comparison: ast.cmpop, left: Any, right: Any) -> bool:
    if isinstance(comparison, ast.In) and isinstance(right, list | dict) and isinstance(left, str | int):
        return any(type(each) is type(left) and each == left for each in right)
    if type(left) is not type(right):
        raise NotUnderstoodError
    if isinstance(comparison, ast.Eq | ast.NotEq):
        return bool(left == right) is isinstance(comparison, ast.Eq)
    if type(comparison) in _ORDERINGS and isinstance(left, str | int):
        return bool(_ORDERINGS[type(comparison)](left, right))
    raise NotUnderstoodError


def _call(function: ast.expr, arguments: list[ast.expr], scope: Json) -> object:
    match function, arguments:
        case ast.Attribute(ast.Name("_cel"), "_bind"), [ast.Name(name), value, body]:
            return _evaluate(body, scope | {name: _evaluate(value, scope)})
        case ast.Name("_has"), [ast.Attribute(owner, name)]:
            return _compare(ast.In(), name[1:], _evaluate(owner, scope))
        case ast.Name("_quantity"), [ast.Constant(str(text))]:
            return _quantity(text)
        case ast.Name("_semver"), [ast.Constant(str(text))]:
            return _version(text)
        case ast.Attribute(owner, name), _:
            return _method(name, [_evaluate(each, scope) for each in (owner, *arguments)])
    raise NotUnderstoodError


def _method(name: str, values: list[Any]) -> object:
    match name, values:
        case _, [_Ordered(kind, left), _Ordered(other, right)] if kind == other:
            answers = {
                "_compareTo": (left > right) - (left < right),
                "_isGreaterThan": left > right,
                "_isLessThan": left < right,
            }
            if name in answers:
                return answers[name]
        case "_lowerAscii", [str(text)] if text.isascii():
            return text.lower()
        case "_matches", [str(text), str(pattern)] if len(pattern) <= 64 and _PLAIN_PATTERN.fullmatch(
            pattern
        ):
            return re.search(pattern, text) is not None
        case _, [str(text), str(part)] if name in _STRING_TESTS:
            return _STRING_TESTS[name](text, part)
    raise NotUnderstoodError
