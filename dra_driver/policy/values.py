"""A place in a policy file, and the shapes that can be read there. Every refusal names its line."""

import difflib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

import yaml

from dra_driver import documents
from dra_driver.policy.rules import PolicyError

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def quoted(text: str) -> str:
    return repr(text if len(text) <= 70 else f"{text[:67]}...")


def closest(word: str, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    guesses = difflib.get_close_matches(word[:64].lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[guesses[0]] if guesses else None


def _suggestion(word: str, choices: Collection[str]) -> str:
    guess = closest(word, choices)
    return f"did you mean {guess}?" if guess else f"write one of {', '.join(choices)}"


@dataclass(frozen=True)
class Value:
    node: yaml.Node
    source: str
    # What a message calls it, and where it points.
    name: str
    line: int

    def error(self, problem: str) -> PolicyError:
        return PolicyError(self.source, self.line, problem)

    def located(self, warning: str) -> str:
        return f"{self.source}:{self.line}: {warning}"

    def wrong(self, wanted: str) -> PolicyError:
        if isinstance(self.node, yaml.ScalarNode):
            found = "empty" if self.node.tag == documents.NULL else quoted(self.node.value)
        else:
            found = "a list" if self.is_list else "a mapping"
        return self.error(f"{self.name} is {found}: write {wanted}")

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def children(self) -> dict[str, "Value"]:
        """Like `entries`, in a file that is not ours to check: empty for anything but a mapping."""
        pairs = documents.entries(self.node).items() if isinstance(self.node, yaml.MappingNode) else ()
        return {
            name: Value(node, self.source, name[:70], documents.line_of(key)) for name, (key, node) in pairs
        }

    def text_at(self, *path: str) -> str:
        """Likewise: empty unless a scalar is there."""
        if path:
            return child.text_at(*path[1:]) if (child := self.children.get(path[0])) else ""
        return "" if self.is_list or self.is_mapping or self.node.tag == documents.NULL else self.text("")

    def entries(self, wanted: str) -> dict[str, "Value"]:
        """A mapping whose keys are the user's own."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.wrong(wanted)
        found: dict[str, Value] = {}
        for key, node in documents.entries(self.node).values():
            name = key.value.strip()
            value = Value(node, self.source, name[:70], documents.line_of(key))
            if found.setdefault(name, value) is not value:
                raise value.error(f"{quoted(name)} is also set on line {found[name].line}: keep one")
        return found

    def fields(
        self, known: Collection[str], other: Callable[["Value"], None] | None = None
    ) -> dict[str, "Value"]:
        """A mapping with `known` keys in any case. The rest go to `other`, or else are refused."""
        spelling = {key.lower(): key for key in known}
        found: dict[str, Value] = {}
        for written, value in self.entries(f"a mapping with keys such as {next(iter(known))}").items():
            key = spelling.get(written.lower())
            if key is None:
                if other is None:
                    raise self.unknown(value, known)
                other(value)
            elif found.setdefault(key, value) is not value:
                raise value.error(f"{key} is also set on line {found[key].line}: keep one")
        return found

    def unknown(self, field: "Value", known: Collection[str]) -> PolicyError:
        return field.error(f"{self.name} has no key {quoted(field.name)}: {_suggestion(field.name, known)}")

    def items(self, name: str, wanted: str) -> list["Value"]:
        if not self.is_list:
            raise self.wrong(wanted)
        return [Value(node, self.source, name, documents.line_of(node)) for node in self.node.value]

    def one_or_more(self, read: Callable[["Value"], T]) -> frozenset[T]:
        items = self.items(self.name, "a list") if self.is_list else [self]
        if not items:
            raise self.error(f"{self.name} is an empty list: give it a value, or remove it")
        return frozenset(map(read, items))

    def text(self, wanted: str) -> str:
        """A scalar as it was written, so that a label's `true` or `1.10` needs no quotes."""
        if not isinstance(self.node, yaml.ScalarNode) or self.node.tag == documents.NULL:
            raise self.wrong(wanted)
        return str(self.node.value).strip()

    def matching(self, pattern: str, wanted: str, fold: Callable[[str], str] = str) -> str:
        text = fold(self.text(wanted))
        if len(text) > 256 or not re.fullmatch(pattern, text):
            raise self.wrong(wanted)
        return text

    def choice(self, choices: Collection[str]) -> str:
        text = self.text(f"one of {', '.join(choices)}")
        if text.lower() not in choices:
            raise self.error(f"{self.name} cannot be {quoted(text)}: {_suggestion(text, choices)}")
        return text.lower()

    def boolean(self) -> bool:
        return _BOOLEANS[self.matching("|".join(_BOOLEANS), "true or false", str.lower)]

    def integer(self, least: int, most: int, wanted: str | None = None) -> int:
        wanted = wanted or f"a whole number from {least} to {most}"
        # No leading zero: YAML would read 010 as eight.
        digits = self.matching(r"\+?(0?[0-9]|[1-9][0-9]{1,8})(\.0+)?", wanted)
        number = int(digits.partition(".")[0])
        if not least <= number <= most:
            raise self.wrong(wanted)
        return number
