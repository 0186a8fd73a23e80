"""What a pod asks of gpufrac: its claims' requests, joined with their classes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from dra_driver.claim_specs import memory_of, selectors_of
from dra_driver.fraction_config import ConfigError, FractionConfig, RequestConfig, combine, parse_config
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, DRIVER, MEMORY, Mode
from dra_driver.shares import allocation_of, covers, parameters_for
from dra_driver.sizes import parse_quantity

_IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"


@dataclass(frozen=True)
class PodClaim:
    """One entry of a pod's `resourceClaims`, with what could be found for it."""

    name: str
    claim_name: str | None = None
    template_name: str | None = None
    claim: Json | None = None
    # From the claim, or until there is one from its template.
    devices: Json | None = None
    # Whether the claim or template is known not to exist, rather than hidden.
    missing: bool = False

    @property
    def allocated(self) -> bool:
        return bool(allocation_of(self.claim or {}))


@dataclass(frozen=True, eq=False)
class Ask:
    """A request's `exactly`, or one of its `firstAvailable`."""

    # As constraints refer to it.
    name: str
    device_class: str
    # None where the class cannot be read.
    mode: Mode | None
    config: RequestConfig | None
    # None takes all of a device.
    memory: int | None
    count: int
    selectors: tuple[str, ...]
    tolerations: tuple[Json, ...]
    # What keeps it from being reasoned about.
    unusual: str | None


@dataclass(frozen=True)
class Constraint:
    attribute: str
    distinct: bool
    requests: tuple[str, ...]

    def covers(self, ask: Ask) -> bool:
        return covers(self.requests, ask.name)


@dataclass(frozen=True)
class Need:
    """One request."""

    claim: str
    request: str
    containers: tuple[str, ...]
    options: tuple[Ask, ...]
    # All of its claim's.
    constraints: tuple[Constraint, ...]


def containers_of(pod: Json) -> list[Json]:
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def read_needs(pod: Json, entry: PodClaim, classes: Mapping[str, Json] | None) -> Iterator[Need]:
    """Requests for other drivers' classes are left out. `classes` is None if they cannot be seen."""
    for need in needs_of(entry.name, entry.devices or {}, classes):
        yield replace(need, containers=_users(pod, entry.name, need.request))


def needs_of(claim: str, devices: Json, classes: Mapping[str, Json] | None) -> Iterator[Need]:
    """As `read_needs`, from a claim's `spec.devices` alone, and so without the containers."""
    constraints = tuple(
        Constraint(attribute, "distinctAttribute" in each, tuple(each.get("requests", ())))
        for each in devices.get("constraints", ())
        if (attribute := each.get("distinctAttribute") or each.get("matchAttribute"))
    )
    for request in devices.get("requests") or ():
        name = request["name"]
        written = {f"{name}/{each['name']}": each for each in request.get("firstAvailable", ())}
        options = tuple(
            _read_ask(key, each, devices.get("config", []), classes or {})
            for key, each in (written or {name: request.get("exactly", {})}).items()
            if _may_be_ours(each.get("deviceClassName", ""), classes or {})
        )
        if options:
            yield Need(claim, name, (), options, constraints)


def extended_resource_claim(pod: Json, classes: Mapping[str, Json]) -> PodClaim | None:
    """The claim that the scheduler will write for resource limits that one of our classes serves."""
    served = {
        resource: name
        for name, each in classes.items()
        for resource in (each["spec"].get("extendedResourceName"), _IMPLICIT_RESOURCE + name)
        if _may_be_ours(name, classes)
    }
    requests = [
        {"name": f"{container['name']}:{resource}", "exactly": {"deviceClassName": name, "count": count}}
        for container in containers_of(pod)
        for resource, amount in container.get("resources", {}).get("limits", {}).items()
        if (name := served.get(resource)) and (count := parse_quantity(amount))
    ]
    return PodClaim("", devices={"requests": requests}) if requests else None


def _users(pod: Json, claim: str, request: str) -> tuple[str, ...]:
    if not claim:
        mappings = pod["status"].get("extendedResourceClaimStatus", {}).get("requestMappings", ())
        mapped = tuple(each["containerName"] for each in mappings if each["requestName"] == request)
        return mapped or (request.partition(":")[0],)
    return tuple(
        container["name"]
        for container in containers_of(pod)
        if any(
            each["name"] == claim and each.get("request", request) == request
            for each in container.get("resources", {}).get("claims", ())
        )
    )


def _may_be_ours(name: str, classes: Mapping[str, Json]) -> bool:
    return name not in classes or DRIVER in str(classes[name]["spec"])


def _read_ask(name: str, written: Json, config: list[Json], classes: Mapping[str, Json]) -> Ask:
    class_name = written.get("deviceClassName", "")
    spec = classes[class_name]["spec"] if class_name in classes else {}
    mode = next((mode for mode, known in CLASS_OF_MODE.items() if known == class_name), None)
    try:
        stand_in = [] if spec or not mode else [FractionConfig.model_validate({"computeMode": mode})]
        combined = combine(stand_in + _parse(spec.get("config", []), name), _parse(config, name))
    except ConfigError:  # Admission and prepare both say what is wrong with it.
        combined = None
    capacity = written.get("capacity", {}).get("requests", {})
    unusual = {
        "allocationMode: All": written.get("allocationMode") == "All",
        "adminAccess": written.get("adminAccess"),
        f"a capacity other than {MEMORY}": capacity.keys() - {MEMORY},
    }
    return Ask(
        name=name,
        device_class=class_name,
        mode=combined.mode if combined and spec else mode,
        config=combined,
        memory=memory_of(written),
        count=written.get("count", 1),
        selectors=selectors_of(spec) + selectors_of(written),
        tolerations=tuple(written.get("tolerations", ())),
        unusual=next((what for what, present in unusual.items() if present), None),
    )


def _parse(entries: list[Json], request: str) -> list[FractionConfig]:
    return [parse_config(parameters) for _, parameters in parameters_for(request, entries)]
