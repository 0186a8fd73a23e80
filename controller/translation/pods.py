"""A typed view of the parts of a pod, or a pod template, that translation reads."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import Field, ValidationError

from controller.translation.model import TranslationError
from dra_driver.cluster.node_selectors import Affinity, Term, View


class Toleration(View):
    key: str = ""
    operator: str = "Equal"
    effect: str = ""


class PodClaim(View):
    name: str
    resource_claim_template_name: str | None = None


class Resources(View):
    limits: dict[str, Any] = Field(default_factory=dict)
    requests: dict[str, Any] = Field(default_factory=dict)
    claims: tuple[PodClaim, ...] = ()


class Container(View):
    name: str = Field(min_length=1)
    restart_policy: str = ""
    resources: Resources = Resources()

    @property
    def is_sidecar(self) -> bool:
        """Of an init container: whether it goes on running beside those that follow it."""
        return self.restart_policy == "Always"


class PodSpec(View):
    containers: tuple[Container, ...] = Field(min_length=1)
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    scheduler_name: str = ""
    node_selector: dict[str, str] = Field(default_factory=dict)
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()

    @property
    def all_containers(self) -> tuple[Container, ...]:
        return self.init_containers + self.containers

    @property
    def required_terms(self) -> tuple[Term, ...] | None:
        return self.affinity.required_terms


class _Metadata(View):
    annotations: dict[str, str] = Field(default_factory=dict)


class Pod(View):
    metadata: _Metadata = _Metadata()
    spec: PodSpec


class _PodAffinity(View):
    preferred_during_scheduling_ignored_during_execution: tuple[dict[str, Any], ...] = ()


class _PodAffinities(View):
    pod_affinity: _PodAffinity | None = None
    pod_anti_affinity: _PodAffinity | None = None


class _PlaceableSpec(View):
    affinity: _PodAffinities | None = None
    topology_spread_constraints: tuple[dict[str, Any], ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()


class _Labels(View):
    labels: dict[str, Any] | None = None


class _Placeable(View):
    metadata: _Labels | None = None
    spec: _PlaceableSpec


_V = TypeVar("_V", bound=View)


def view_pod(template: Mapping[str, Any]) -> Pod:
    """Raises TranslationError: neither a file nor a custom resource has been checked as a pod yet."""
    return _view(Pod, template)


def check_placeable(template: Mapping[str, Any]) -> None:
    """Likewise for the parts that only `packing` reads and edits."""
    _view(_Placeable, template)


def _view(model: type[_V], template: Mapping[str, Any]) -> _V:
    try:
        return model.model_validate(template)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part)[:320] for part in first["loc"])
        problem = {
            "string_type": "must be text: put it in quotes",
            "string_too_short": "is empty: fill it in",
            "missing": "is missing: add it",
            "too_short": "is empty: add a container",
            "tuple_type": "must be a list: check the indentation and the dashes",
        }.get(first["type"], "must be a mapping: check the indentation")
        raise TranslationError(f"{where} {problem}") from None
