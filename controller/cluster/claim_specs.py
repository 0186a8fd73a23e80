"""The parts of a claim's spec and of a DeviceClass that validation and advice read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from dra_driver.claims import ApiModel, ConfigEntry
from dra_driver.kube import Json
from dra_driver.names import CLASS_OF_MODE, CONFIG_API_VERSION, CONFIG_KIND, DRIVER
from dra_driver.shares import covers


class Cel(ApiModel):
    expression: str = ""


class Selector(ApiModel):
    cel: Cel = Cel()


class Capacity(ApiModel):
    requests: dict[str, Any] = Field(default_factory=dict)


class Ask(ApiModel):
    """A request's `exactly`, or one of its `firstAvailable`."""

    name: str = ""
    device_class_name: str = ""
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    capacity: Capacity = Capacity()
    admin_access: bool | None = None


class Request(ApiModel):
    name: str
    exactly: Ask | None = None
    first_available: tuple[Ask, ...] = ()


class Constraint(ApiModel):
    requests: tuple[str, ...] = ()
    distinct_attribute: str | None = None

    def covers(self, request: str) -> bool:
        return covers(self.requests, request)


class Devices(ApiModel):
    """`spec.devices` of a claim."""

    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[ConfigEntry, ...] = ()

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> "Devices":
        """Raises ValidationError. The API server writes an empty `requests` as null."""
        devices = spec.get("devices") or {}
        return cls.model_validate({name: value for name, value in devices.items() if value is not None})

    def asks(self) -> Iterator[Ask]:
        """Each under the name by which config and constraints refer to it."""
        for request in self.requests:
            if request.exactly:
                yield request.exactly.model_copy(update={"name": request.name})
            for option in request.first_available:
                yield option.model_copy(update={"name": f"{request.name}/{option.name}"})

    def parameters_for(self, ask: Ask) -> list[Any]:
        """The claim's own opaque parameters for this driver that apply to `ask`."""
        return [
            entry.opaque.parameters
            for entry in self.config
            if entry.opaque and entry.opaque.driver == DRIVER and entry.covers(ask.name)
        ]


@dataclass(frozen=True)
class DeviceClass:
    # Its opaque parameters for this driver.
    parameters: tuple[Any, ...]
    selectors: tuple[str, ...] = ()


# Stand-ins, for a claim that is applied before the classes are.
STANDARD_CLASSES = {
    name: DeviceClass(
        ({"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, "computeMode": mode.value},),
        ("!has(gpu.resourceName) && !has(gpu.reserved)",),
    )
    for mode, name in CLASS_OF_MODE.items()
}


def read_class(device_class: Json) -> DeviceClass | None:
    """None unless it carries this driver's config."""
    spec = device_class.get("spec") or {}
    entries = [ConfigEntry.model_validate(entry).opaque for entry in spec.get("config", [])]
    parameters = tuple(entry.parameters for entry in entries if entry and entry.driver == DRIVER)
    selectors = tuple(Selector.model_validate(each).cel.expression for each in spec.get("selectors", []))
    return DeviceClass(parameters, selectors) if parameters else None
