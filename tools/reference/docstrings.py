"""Reads the docstring that stands under a constant or a field, which Python does not keep."""

import ast
import inspect
import itertools
from types import ModuleType


def docstrings(owner: ModuleType | type) -> dict[str, str | None]:
    """For each name that the module or the class assigns, in order."""
    body = ast.parse(inspect.getsource(owner) or "pass").body
    if isinstance(body[0], ast.ClassDef) and isinstance(owner, type):
        body = body[0].body
    found = {}
    for statement, following in itertools.pairwise([*body, None]):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                found[name] = _text(following)
    return found


def _text(statement: ast.stmt | None) -> str | None:
    match statement:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return " ".join(text.split())
    return None


def required(text: str | None, what: str) -> str:
    if not text:
        raise SystemExit(f"{what} has no description for the reference: write one as its neighbours have.")
    return text
