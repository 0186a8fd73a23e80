"""Reads a pod template that no API server may have checked yet, and finds the shares of its containers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError

from controller.advice.servers import LONGEST_COMMAND
from controller.cluster.claim_specs import Ask, Devices
from controller.translation.model import GpuFraction, TranslationError
from controller.translation.requests.resources import ResourceNames, containers_in
from controller.translation.translator import fractions_of
from controller.translation.workloads import Site
from dra_driver.kube import Json

# From an entry of a pod's resourceClaims to that claim's spec, if it can be read.
ClaimReader = Callable[[Json], Json | None]
# From a class's name to its parameters for this driver. Empty for another driver's class.
ClassReader = Callable[[str], Sequence[object]]

# Each may cost a request to the API server.
_MOST_CLAIMS = 8


@dataclass(frozen=True)
class SeenPod:
    site: Site
    names: ResourceNames
    read_claim: ClaimReader
    parameters_of: ClassReader

    @cached_property
    def containers(self) -> list[Json]:
        return list(containers_in(self.site.template))

    @cached_property
    def fractions(self) -> Mapping[str, GpuFraction]:
        """By container. What is malformed has none: it gets its refusal from translation."""
        with suppress(TranslationError):
            return fractions_of(self.site, self.names)
        return {}

    def claimed(self, container: Json) -> Iterator[tuple[Devices, Ask]]:
        """Its requests for this driver's devices, in claims that were written by hand."""
        for use in listed(container.get("resources"), "claims"):
            devices = self._claims.get(str(use.get("name")), Devices())
            for ask in devices.asks():
                mine = use.get("request") in (None, ask.name.partition("/")[0])
                if mine and self.parameters_of(ask.device_class_name):
                    yield devices, ask

    def has_gpu(self, container: Json) -> bool:
        return name_of(container) in self.fractions or any(self.claimed(container))

    @cached_property
    def _claims(self) -> Mapping[str, Devices]:
        found = {}
        for entry in listed(self.site.template.get("spec"), "resourceClaims")[:_MOST_CLAIMS]:
            with suppress(ValidationError):
                found[str(entry.get("name"))] = Devices.of(self.read_claim(entry) or {})
        return found


def listed(holder: object, field: str) -> list[Json]:
    found = holder.get(field) if isinstance(holder, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def within(value: object, *path: str) -> object:
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def name_of(container: Json) -> str:
    return str(container.get("name"))[:64]


def words_of(container: Json) -> list[str]:
    """`source` is the script of one of Argo's steps."""
    lists = (container.get("command"), container.get("args"), [container.get("source") or ""])
    return [str(word) for words in lists if isinstance(words, list) for word in words]


def env_of(container: Json) -> Mapping[str, str]:
    """A value that comes from elsewhere is empty."""
    return {
        str(each["name"]): str(each.get("value", "")) for each in listed(container, "env") if each.get("name")
    }


def text_of(container: Json) -> str:
    """All in which it could name a variable or an option."""
    return " ".join([*words_of(container), *env_of(container).values()])[:LONGEST_COMMAND]
