"""What is wrong with a claim's spec, as a pure function of the spec and a few facts about the cluster."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from pydantic import ValidationError

from controller.cluster.claim_specs import STANDARD_CLASSES, Ask, DeviceClass, Devices
from controller.validation.candidates import Reach, reach
from dra_driver.claim_specs import MOST_DEVICES
from dra_driver.devices import GpuKind
from dra_driver.errors import GpufracError
from dra_driver.fraction_config import ConfigError, RequestConfig, combine, parse_config
from dra_driver.names import DRIVER, MEMORY, SHARES, Mode
from dra_driver.sizes import (
    CONTEXT_SIZE,
    LARGEST_SIZE,
    MIB,
    ambiguity_of,
    format_size,
    parse_quantity,
    round_up_to_mib,
)
from dra_driver.versions import OLDEST_VERSION, Version
from dra_driver.wording import comparable

# Up to this much above half of a GPU, the user probably meant half.
_NEAR_HALF = 1.1

_UUID = f"{DRIVER}/uuid"
_DISTINCT = f"constraints: [{{distinctAttribute: {_UUID}}}]"
_ONE_EACH = f"write one request for each GPU, without count, and add {_DISTINCT}"
_AMOUNT = "capacity: {requests: {memory: 10Gi}}"


@dataclass(frozen=True)
class ClusterFacts:
    # The API server's, which stands for the scheduler's.
    version: Version = OLDEST_VERSION
    gpus: Collection[GpuKind] = ()
    # Those that carry this driver's config.
    classes: Mapping[str, DeviceClass] = field(default_factory=STANDARD_CLASSES.copy)


@dataclass(frozen=True)
class Findings:
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Share:
    """A request for this driver's devices, with all that applies to it."""

    ask: Ask
    config: RequestConfig
    reach: Reach


def validate(spec: Mapping[str, Any], facts: ClusterFacts) -> Findings:
    """`spec` is a ResourceClaim's `spec`, or a template's `spec.spec`."""
    try:
        devices = Devices.of(spec)
    except ValidationError as error:
        first = error.errors()[0]
        return Findings((f"devices.{'.'.join(map(str, first['loc']))}: {first['msg']}",))
    if errors := list(_config_errors(devices)):
        return Findings(tuple(errors))
    shares: list[_Share] = []
    warnings = list(_config_warnings(devices))
    for ask in _our_asks(devices, facts):
        try:
            share = _resolve(ask, devices, facts)
            shares.append(share)
            memory = _memory(share)
            _check_limit(share, memory)
            _check_count(share, devices, facts.version)
            warnings += (f"request {ask.name}: {text}" for text in _size_warnings(share, memory))
        except GpufracError as error:
            errors.append(f"request {ask.name}: {error}")
    if mixing := _mixing(shares, devices, facts.version):
        errors.append(mixing)
    return Findings(tuple(errors), tuple(dict.fromkeys(warnings)))


def _config_errors(devices: Devices) -> Iterator[str]:
    for index, entry in enumerate(devices.config):
        if entry.opaque and entry.opaque.driver == DRIVER:
            try:
                parse_config(entry.opaque.parameters)
            except ConfigError as error:
                yield f"config[{index}]: {error}"


def _config_warnings(devices: Devices) -> Iterator[str]:
    for index, entry in enumerate(devices.config):
        ours = entry.opaque.parameters if entry.opaque and entry.opaque.driver == DRIVER else {}
        if warning := ambiguity_of(str(ours.get("memoryLimit"))):
            yield f"config[{index}]: memoryLimit {warning}"


def _our_asks(devices: Devices, facts: ClusterFacts) -> Iterator[Ask]:
    """A request of some other class counts only where our config can mean no other: it may be for a NIC."""
    ours = [entry for entry in devices.config if entry.opaque and entry.opaque.driver == DRIVER]
    asks = list(devices.asks())
    for ask in asks:
        meant = any(len(asks) == 1 or ask.name in entry.requests for entry in ours)
        if meant or ask.device_class_name in facts.classes:
            yield ask


def _resolve(ask: Ask, devices: Devices, facts: ClusterFacts) -> _Share:
    device_class = facts.classes.get(ask.device_class_name, DeviceClass(()))
    try:
        from_class = [parse_config(parameters) for parameters in device_class.parameters]
    except ConfigError as error:
        raise ConfigError(
            f"DeviceClass {ask.device_class_name} is invalid, and an administrator must fix it: {error}"
        ) from None
    config = combine(from_class, map(parse_config, devices.parameters_for(ask)))
    selectors = [*device_class.selectors, *(selector.cel.expression for selector in ask.selectors)]
    return _Share(ask, config, reach(config.mode, selectors, facts.gpus))


def _memory(share: _Share) -> int | None:
    """The memory requested, as the scheduler will round it. Raises GpufracError."""
    requests = share.ask.capacity.requests
    if requests and share.config.mode is Mode.WHOLE:
        raise GpufracError(
            f"{share.ask.device_class_name} takes a whole GPU, so it has no capacity request: "
            "remove capacity, or use the class fraction-time-slicing or fraction-sm-sharing"
        )
    for name, amount in requests.items():
        if name == SHARES and str(amount) != "1":
            raise GpufracError(f"a request always takes one of a GPU's {SHARES}: remove capacity {SHARES}")
        if name not in (MEMORY, SHARES):
            raise GpufracError(f"no GPU has a capacity named {name[:100]!r}: write {_AMOUNT}")
    if MEMORY not in requests:
        return None
    text = str(requests[MEMORY]).strip()
    try:
        memory = parse_quantity(text)
    except ValueError as error:
        raise GpufracError(f"memory {error}") from None
    if memory <= 0:
        raise GpufracError(f"memory {text} must be above zero: write {_AMOUNT}")
    if memory < MIB:
        raise GpufracError(f"memory {text} is in bytes, and less than 1Mi: give a unit, as in {_AMOUNT}")
    if memory > LARGEST_SIZE:
        raise GpufracError(
            f"memory {text} is more than any GPU has: give the amount on each, as in {_AMOUNT}"
        )
    return round_up_to_mib(memory)


def _check_limit(share: _Share, memory: int | None) -> None:
    limits = (share.config.from_claim.memory_limit, share.config.from_class.memory_limit)
    for limit, whose in zip(limits, ("memoryLimit", "the class's memoryLimit"), strict=True):
        if limit is None:
            continue
        if memory is not None and limit < memory:
            raise GpufracError(
                comparable(
                    f"{whose} {format_size(limit)} is below the request of {format_size(memory)}: "
                    f"raise the limit to {format_size(memory)} or more, or request less"
                )
            )
        if (
            memory is None
            and share.reach.kinds
            and all(kind.slot_memory > limit for kind in share.reach.kinds)
        ):
            raise GpufracError(
                f"{whose} {format_size(limit)} is below the request, which without a capacity is all of a "
                f"device's memory: raise the limit, or add {_AMOUNT}"
            )


def _check_count(share: _Share, devices: Devices, version: Version) -> None:
    ask = share.ask
    everything = ask.allocation_mode == "All"
    if not everything and ask.count <= 1:
        return
    if ask.count > MOST_DEVICES:
        raise GpufracError(
            f"count {ask.count} can never be met: a claim holds {MOST_DEVICES} devices at most"
        )
    if share.reach.slots_only:
        return
    what = "allocationMode: All" if everything else f"count: {ask.count}"
    if version < (1, 35):
        fault = "can crash the scheduler"
    elif everything:
        fault = "silently leaves out full GPUs" if version < (1, 37) and not ask.admin_access else ""
    elif version < (1, 36) and MEMORY in ask.capacity.requests:
        fault = "can land twice on one GPU"
    elif version < (1, 37) and _kept_apart_from_another(ask, devices):
        fault = "defeats distinctAttribute"
    else:
        fault = ""
    if fault:
        raise GpufracError(f"{what} {fault} on Kubernetes {version[0]}.{version[1]}: {_ONE_EACH}")


def _kept_apart_from_another(ask: Ask, devices: Devices) -> bool:
    return any(
        constraint.distinct_attribute and constraint.covers(ask.name) and constraint.covers(other.name)
        for constraint in devices.constraints
        for other in devices.asks()
        if not _alternatives(ask, other)
    )


def _alternatives(one: Ask, other: Ask) -> bool:
    """Whether they belong to one request, which is met by only one of them."""
    return one.name.partition("/")[0] == other.name.partition("/")[0]


def _mixing(shares: list[_Share], devices: Devices, version: Version) -> str | None:
    """The guard would refuse two modes on one GPU, and the scheduler would choose that GPU for ever."""
    distinct = [each for each in devices.constraints if each.distinct_attribute in (_UUID, f"{DRIVER}/index")]
    for one, other in combinations(shares, 2):
        modes = (one.config.mode, other.config.mode)
        if modes[0] is modes[1] or _alternatives(one.ask, other.ask):
            continue
        names = (one.ask.name, other.ask.name)
        pair = f"requests {names[0]} ({modes[0]}) and {names[1]} ({modes[1]})"
        if version < (1, 34, 2):
            return f"{pair} get each other's class config before Kubernetes 1.34.2: use a claim for each mode"
        # A whole device takes all of its GPU's memory, which keeps any other request away.
        if Mode.WHOLE in modes or one.ask.admin_access or other.ask.admin_access:
            continue
        if not any(all(map(constraint.covers, names)) for constraint in distinct):
            return f"{pair} could land on one GPU: add {_DISTINCT}, or use a claim for each mode"
    return None


def _size_warnings(share: _Share, memory: int | None) -> Iterator[str]:
    kinds = share.reach.shareable
    if memory is None:
        if kinds and share.config.mode is not Mode.WHOLE and not share.ask.admin_access:
            yield f"with no memory request it takes all of a GPU: add {_AMOUNT} for a fraction"
        return
    size = format_size(memory)
    limits = [share.config.limit_on(kind.memory) for kind in kinds if kind.memory >= memory]
    if limits and all(limit is not None and limit < memory for limit in limits):
        yield f"portionLimit comes to less than the request of {size} on every GPU that fits it: raise it"
    if max(memory, share.config.limit_on(kinds[-1].memory if kinds else LARGEST_SIZE) or 0) < CONTEXT_SIZE:
        yield f"{size} may not hold a CUDA context, which takes hundreds of MiB: request 1Gi or more"
    if share.reach.kinds and memory > (largest := max(kind.slot_memory for kind in share.reach.kinds)):
        yield comparable(
            f"no GPU offers {size} now, so its pod will wait: the largest offers {format_size(largest)}",
            exact=False,
        )
    # A selector may keep it off the GPU that it would just miss.
    for kind in kinds if not share.ask.selectors else ():
        half = kind.memory // 2 // MIB * MIB
        if half < memory <= half * _NEAR_HALF:
            yield comparable(
                f"two shares of {size} do not fit one {kind.product}, "
                f"which offers {format_size(kind.memory)}: two of {format_size(half)} would",
                exact=False,
            )
            break
