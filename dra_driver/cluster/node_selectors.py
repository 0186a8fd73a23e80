"""Label selectors, and which nodes a pod may run on by its node name, node selector and node affinity."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import model_validator

from dra_driver.claims import ApiModel

_INTEGER = re.compile(r"-?[0-9]{1,19}")


class View(ApiModel):
    """Of an object that a person may have written, in which null means absent."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Requirement(View):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class LabelSelector(View):
    match_labels: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults
    match_expressions: tuple[Requirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            _holds(each, labels) for each in self.match_expressions
        )


class Term(View):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class _NodeSelector(View):
    node_selector_terms: tuple[Term, ...] = ()


class _NodeAffinity(View):
    required_during_scheduling_ignored_during_execution: _NodeSelector | None = None


class Affinity(View):
    node_affinity: _NodeAffinity = _NodeAffinity()

    @property
    def required_terms(self) -> tuple[Term, ...] | None:
        """The node affinity's alternatives, or None if it requires nothing."""
        required = self.node_affinity.required_during_scheduling_ignored_during_execution
        return required.node_selector_terms if required else None


@dataclass(frozen=True)
class NodeConstraints:
    """Taints are no part of it."""

    node_name: str
    selector: tuple[Requirement, ...]
    terms: tuple[Term, ...] | None

    @classmethod
    def of(cls, node_name: str, node_selector: Mapping[str, str], affinity: Affinity) -> "NodeConstraints":
        selector = tuple(Requirement(key=k, operator="In", values=(v,)) for k, v in node_selector.items())
        return cls(node_name, selector, affinity.required_terms)

    @classmethod
    def of_pod(cls, spec: Mapping[str, Any]) -> "NodeConstraints":
        affinity = Affinity.model_validate(spec.get("affinity") or {})
        return cls.of(spec.get("nodeName") or "", spec.get("nodeSelector") or {}, affinity)

    def fit(self, name: str, labels: Mapping[str, str]) -> bool:
        if self.node_name not in ("", name) or not all(_holds(each, labels) for each in self.selector):
            return False
        return self.terms is None or any(
            (term.match_expressions or term.match_fields)
            and all(_holds(each, labels) for each in term.match_expressions)
            and all(_holds(each, {"metadata.name": name}) for each in term.match_fields)
            for term in self.terms
        )

    def may_fit(self, known: Mapping[str, str]) -> bool:
        """Of a node that does not exist yet: only a label that is known can rule it out."""

        def possible(requirements: Sequence[Requirement]) -> bool:
            return all(each.key not in known or _holds(each, known) for each in requirements)

        if self.node_name or not possible(self.selector):
            return False
        return self.terms is None or any(
            possible(term.match_expressions) and not any(each.operator == "In" for each in term.match_fields)
            for term in self.terms
        )


def _holds(requirement: Requirement, labels: Mapping[str, str]) -> bool:
    value = labels.get(requirement.key)
    match requirement.operator, requirement.values:
        case "In", values:
            return value in values
        case "NotIn", values:
            return value not in values
        case "Exists", _:
            return value is not None
        case "DoesNotExist", _:
            return value is None
        case "Gt" | "Lt" as operator, (bound,) if value and all(map(_INTEGER.fullmatch, (value, bound))):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False
