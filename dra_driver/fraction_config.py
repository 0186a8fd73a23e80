"""`FractionConfig`, the opaque parameters of a class or claim, and how several of them combine."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError
from pydantic.alias_generators import to_camel

from dra_driver.errors import GpufracError
from dra_driver.names import CONFIG_API_VERSION, CONFIG_KIND, Mode
from dra_driver.sizes import parse_decimal, parse_size, portion_of, round_up_to_mib


class ConfigError(GpufracError):
    pass


def _mode(value: object) -> Mode:
    text = str(value).strip().lower()
    if text not in list(Mode):
        raise ValueError(f"{value!r:.64} is not a mode: write time-slicing or sm-sharing")
    return Mode(text)


def _size(value: object) -> int:
    size = parse_size(str(value))
    if size <= 0:
        raise ValueError(f"{value!r} must be above zero, like 60Gi")
    return round_up_to_mib(size)


def _portion(value: object) -> Fraction:
    portion = parse_decimal(str(value))
    if not 0 < portion <= 1:
        raise ValueError(f'{value!r} must be above 0 and at most 1, like "0.8"')
    return portion


def _percent(value: object) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 3 and 1 <= int(text) <= 100):
        raise ValueError(f"{value!r:.64} must be a whole number from 1 to 100, like 50")
    return int(text)


class FractionConfig(BaseModel):
    """One entry's fields; None where it is silent."""

    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel)

    compute_mode: Annotated[Mode, PlainValidator(_mode)] | None = None
    """Set by the class. A claim that contradicts its class is refused."""
    memory_limit: Annotated[int, PlainValidator(_size)] | None = None
    """The amount that the container may burst to on each GPU, at most the GPU's capacity. The default is the
    request.
    """
    portion_limit: Annotated[Fraction, PlainValidator(_portion)] | None = None
    """The same as a portion of whichever GPU is allocated, such as `"0.8"`. Give one limit or the other."""
    compute_percent: Annotated[int, PlainValidator(_percent)] | None = None
    """Under `sm-sharing`, a ceiling on the GPU's SMs for each process, from 1 to 100."""

    def limit_on(self, capacity: int) -> int | None:
        """The burst ceiling that this entry sets on a GPU of `capacity` bytes."""
        if self.portion_limit is not None:
            return portion_of(self.portion_limit, capacity)
        return self.memory_limit

    def over(self, earlier: "FractionConfig") -> "FractionConfig":
        """This entry's fields, with `earlier`'s where it is silent. The two limits count as one field."""
        given = {name: value for name, value in self if value is not None}
        if given.keys() & {"memory_limit", "portion_limit"}:
            given = {"memory_limit": None, "portion_limit": None} | given
        return earlier.model_copy(update=given)


_FIELDS = [to_camel(name) for name in FractionConfig.model_fields]


def parse_config(parameters: object) -> FractionConfig:
    """Reads `opaque.parameters` strictly. Raises ConfigError."""
    header = {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND}
    if not isinstance(parameters, Mapping) or any(parameters.get(key) != header[key] for key in header):
        raise ConfigError(f"parameters must have apiVersion: {CONFIG_API_VERSION} and kind: {CONFIG_KIND}")
    try:
        config = FractionConfig.model_validate({k: v for k, v in parameters.items() if k not in header})
    except ValidationError as error:
        raise ConfigError("; ".join(map(_describe, error.errors()[:4]))) from None
    if config.memory_limit is not None and config.portion_limit is not None:
        raise ConfigError(f"{CONFIG_KIND} has both memoryLimit and portionLimit: keep one")
    return config


def _describe(error: Mapping[str, Any]) -> str:
    field = str(error["loc"][0])[:64]
    if error["type"] != "extra_forbidden":
        return f"{CONFIG_KIND} {field}: {error['msg'].removeprefix('Value error, ')}"
    guess = difflib.get_close_matches(field, _FIELDS, n=1)
    fix = f"did you mean {guess[0]}?" if guess else f"its fields are {', '.join(_FIELDS)}"
    return f"{CONFIG_KIND} has no field {field!r}: {fix}"


@dataclass(frozen=True)
class RequestConfig:
    """All that applies to one request.

    Anyone may write a claim but only an administrator a class, so a claim can lower a class's limit or
    percentage and never raise it.
    """

    mode: Mode
    from_class: FractionConfig
    from_claim: FractionConfig

    @property
    def compute_percent(self) -> int | None:
        return _lowest(self.from_class.compute_percent, self.from_claim.compute_percent)

    def limit_on(self, capacity: int) -> int | None:
        return _lowest(self.from_class.limit_on(capacity), self.from_claim.limit_on(capacity))


def combine(from_class: Iterable[FractionConfig], from_claim: Iterable[FractionConfig]) -> RequestConfig:
    """Merges a request's entries, later over earlier. Raises ConfigError if they cannot all hold."""
    of_class, of_claim = _merge(from_class), _merge(from_claim)
    mode = of_class.compute_mode or of_claim.compute_mode or Mode.TIME_SLICING
    if of_claim.compute_mode not in (None, mode):
        raise ConfigError(
            f"computeMode {of_claim.compute_mode} contradicts the class, which sets {mode}: "
            "remove computeMode and choose the mode by deviceClassName"
        )
    config = RequestConfig(mode, of_class, of_claim)
    if config.compute_percent is not None and mode is not Mode.SM_SHARING:
        raise ConfigError(
            f"computePercent has no effect under {mode}: remove it, or use the class fraction-sm-sharing"
        )
    if mode is Mode.WHOLE and config.limit_on(0) is not None:
        raise ConfigError("a whole device has no memory limit: remove it, or use a fraction class")
    return config


def _merge(entries: Iterable[FractionConfig]) -> FractionConfig:
    merged = FractionConfig()
    for entry in entries:
        if entry.compute_mode and merged.compute_mode not in (None, entry.compute_mode):
            raise ConfigError(
                f"one request is given computeMode {merged.compute_mode} and {entry.compute_mode}: keep one "
                "(before Kubernetes 1.34.2, use one class in a claim)"
            )
        merged = entry.over(merged)
    return merged


def _lowest(*values: int | None) -> int | None:
    return min((value for value in values if value is not None), default=None)
