"""The one reader of CEL. It evaluates what device selectors commonly use, and admits to the rest.

A selector is true, false, or not known. Budgets and validation ask about a whole kind of GPU, so part of the
device may be unknown too. Google's library, against which the tests check this module, would add 60 MB to
each node's image, and lacks quantities and versions. This part of CEL has Python's grammar once three
operators are respelled, so `ast` parses it. Nothing is executed.
"""

import ast
import json
import operator
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from dra_driver.names import DRIVER
from dra_driver.sizes import parse_exact_quantity

MOST_TOKENS = 400

_Json = Mapping[str, Any]

# A literal that is not read, such as 1.5 or a text with an escape, is still one token.
_TOKEN = re.compile(
    r"""[rR]"[^"\n]*"|[rR]'[^'\n]*'|"""
    r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[0-9]+\.[0-9]\w*|\w+|&&|\|\||[=!<>]=|\S""",
    re.ASCII,
)
_SPELLING = {"&&": "and", "||": "or", "!": "~", "in": "in", "true": "True", "false": "False"}
_SAME_SPELLING = re.compile(r"""["'][^\\]+|[0-9]+|[=!<>]=|[-+*/%<>()\[\]{}:,.]""")
_OTHER_LITERAL = re.compile(r"""["'0-9rR].+""")
# Means the same to RE2 and to `re`, and cannot make `re` backtrack for long.
_PLAIN_PATTERN = re.compile(r"(?:[\w ^$.|-]*\.\*){0,2}[\w ^$.|-]*", re.ASCII)
# The API's limit on an attribute's text, and ours on a pattern.
_LONGEST_MATCHED = 64
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_STRING_TESTS: dict[str, Callable[[str, str], bool]] = {
    "_startsWith": str.startswith,
    "_endsWith": str.endswith,
    "_contains": operator.contains,
}
_METHODS = {*_STRING_TESTS, "_compareTo", "_isGreaterThan", "_isLessThan", "_lowerAscii", "_matches"}
# Before Python 3.11.8, two threads in `ast.parse` can fail each other.
_PARSING = threading.Lock()


class NotUnderstoodError(Exception):
    """The selector may be sound, but it is beyond this module."""


class MissingAttributeError(Exception):
    """The selector reads what the device does not have, which makes the scheduler give up on the pod."""


class Partly(dict[str, Any]):
    """A map of which only these keys are known. One whose value is None is known to be absent."""


class _Domains(dict[str, Any]):
    """A device's attributes or capacity. As in Kubernetes, a domain that it lacks reads as empty."""

    def __missing__(self, domain: str) -> _Json:
        return {}


@dataclass(frozen=True)
class _Ordered:
    """A quantity or a version."""

    kind: str
    parts: tuple[int, ...]


def cel_literal(value: str | Sequence[str]) -> str:
    """A text or a list of texts as CEL, whatever they contain."""
    return json.dumps(value if isinstance(value, str) else list(value), ensure_ascii=False)


def selects(expression: str, device: _Json) -> bool:
    """Whether `expression` picks `device`, an entry of one of our slices."""
    view = {
        "driver": DRIVER,
        "allowMultipleAllocations": bool(device.get("allowMultipleAllocations")),
        "attributes": _by_domain(device["attributes"], _attribute),
        "capacity": _by_domain(device["capacity"], lambda entry: _quantity(entry["value"])),
    }
    try:
        return _boolean(_evaluate(_parse(expression), {"_device": view}))
    except RecursionError:
        raise NotUnderstoodError from None


def may_select(
    expression: str, attributes: _Json, capacity: Mapping[str, int], shareable: bool | None
) -> bool:
    """False only if `expression` is sure to pick none of our devices of which this much is known.

    An attribute that is None is absent. Whatever is not given could be anything.
    """
    ours = Partly(attributes)
    amounts = Partly({name: _Ordered("quantity", (amount,)) for name, amount in capacity.items()})
    view = Partly(driver=DRIVER, attributes=Partly({DRIVER: ours}), capacity=Partly({DRIVER: amounts}))
    if shareable is not None:
        view["allowMultipleAllocations"] = shareable
    try:
        # `gpu` is what our classes bind, so that one of their terms can be asked about alone.
        return _may_hold(_parse(expression), {"_device": view, "_gpu": ours})
    except (NotUnderstoodError, RecursionError):
        return True


def _may_hold(node: ast.expr, scope: _Json) -> bool:
    """A term that fails picks no device, just as one that is false."""
    match node:
        case ast.BoolOp(join, terms):
            return (any if isinstance(join, ast.Or) else all)(_may_hold(term, scope) for term in terms)
        case ast.Call(ast.Attribute(ast.Name("_cel"), "_bind"), [ast.Name(name), value, body]):
            return _may_hold(body, _bind(name, value, scope))
    try:
        return _boolean(_evaluate(node, scope))
    except NotUnderstoodError:
        return True
    except MissingAttributeError:
        return False


def _by_domain(entries: _Json, read: Callable[[_Json], object]) -> _Domains:
    domains = _Domains()
    for qualified, entry in entries.items():
        domain, _, name = qualified.rpartition("/")
        domains.setdefault(domain or DRIVER, {})[name] = read(entry)
    return domains


def _attribute(entry: _Json) -> object:
    return _version(entry["version"]) if "version" in entry else next(iter(entry.values()))


def _quantity(text: str) -> _Ordered:
    """Kubernetes rounds a fraction and caps a huge amount, each in its own way."""
    with suppress(ValueError):
        if (amount := parse_exact_quantity(text)).denominator == 1 and abs(amount) < 2**63:
            return _Ordered("quantity", (amount.numerator,))
    raise NotUnderstoodError


def _version(text: str) -> _Ordered:
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18}){2}", text):
        raise NotUnderstoodError
    return _Ordered("version", tuple(map(int, text.split("."))))


@lru_cache(maxsize=256)
def _parse(expression: str) -> ast.expr:
    tokens = [_respell(match[0]) for match in islice(_TOKEN.finditer(expression), MOST_TOKENS + 1)]
    if len(tokens) > MOST_TOKENS or '"""' in expression or "'''" in expression:
        raise NotUnderstoodError
    try:
        with _PARSING:
            return ast.parse(" ".join(tokens), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):  # The last is how the parser reports deep nesting.
        raise NotUnderstoodError from None


def _respell(token: str) -> str:
    if token in _SPELLING or _SAME_SPELLING.fullmatch(token):
        return _SPELLING.get(token, token)
    if token.isidentifier():
        return f"_{token}"  # So that no name is a keyword of Python's.
    if _OTHER_LITERAL.fullmatch(token):
        return "unread"  # A name that is never in scope.
    raise NotUnderstoodError


def _evaluate(node: ast.expr, scope: _Json) -> Any:
    match node:
        case ast.Constant(bool() | int() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
        case ast.UnaryOp(ast.Invert(), operand):
            return not _boolean(_evaluate(operand, scope))
        case ast.Name(name):
            return _variable(name, scope)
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


def _bind(name: str, value: ast.expr, scope: _Json) -> _Json:
    """A value that fails does so only where it is used."""
    try:
        return {**scope, name: _evaluate(value, scope)}
    except (NotUnderstoodError, MissingAttributeError) as error:
        return {**scope, name: error}


def _variable(name: str, scope: _Json) -> object:
    if isinstance(value := scope.get(name, NotUnderstoodError()), Exception):
        raise value
    return value


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise NotUnderstoodError
    return value


def _has(owner: object, key: object) -> bool:
    if not isinstance(owner, dict) or not isinstance(key, str):
        raise NotUnderstoodError
    if isinstance(owner, Partly) and key not in owner:
        raise NotUnderstoodError
    return owner.get(key) is not None


def _member(owner: Any, key: object) -> object:
    if _has(owner, key) or isinstance(owner, _Domains):
        return owner[key]
    raise MissingAttributeError(key)


def _join(terms: list[ast.expr], scope: _Json, *, decisive: bool) -> bool:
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
    if isinstance(comparison, ast.In):
        if isinstance(right, list) and isinstance(left, str | int):
            return any(type(each) is type(left) and each == left for each in right)
        return _has(right, left)
    if type(left) is not type(right) or isinstance(left, list | dict):
        raise NotUnderstoodError
    if isinstance(comparison, ast.Eq | ast.NotEq):
        return bool(left == right) is isinstance(comparison, ast.Eq)
    if type(comparison) in _ORDERINGS and isinstance(left, str | int):
        return bool(_ORDERINGS[type(comparison)](left, right))
    raise NotUnderstoodError


def _call(function: ast.expr, arguments: list[ast.expr], scope: _Json) -> object:
    match function, arguments:
        case ast.Attribute(ast.Name("_cel"), "_bind"), [ast.Name(name), value, body]:
            return _evaluate(body, _bind(name, value, scope))
        case ast.Name("_has"), [ast.Attribute(owner, name)]:
            return _has(_evaluate(owner, scope), name[1:])
        case ast.Name("_quantity"), [ast.Constant(str(text))]:
            return _quantity(text)
        case ast.Name("_semver"), [ast.Constant(str(text))]:
            return _version(text)
        # Any other may be a macro, whose arguments are not to be evaluated.
        case ast.Attribute(owner, name), _ if name in _METHODS:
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
        case "_matches", [str(text), str(pattern)] if max(len(text), len(pattern)) <= _LONGEST_MATCHED:
            if _PLAIN_PATTERN.fullmatch(pattern):
                return re.search(pattern, text) is not None
        case _, [str(text), str(part)] if name in _STRING_TESTS:
            return _STRING_TESTS[name](text, part)
    raise NotUnderstoodError
