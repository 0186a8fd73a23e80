"""What a policy means, whichever format it was written in: rules, and how they combine on one GPU."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dra_driver.documents import DocumentError
from dra_driver.names import Mode
from dra_driver.policy.matching import GpuFacts, Match
from dra_driver.sharing import DEFAULT_TIER, Sharing
from dra_driver.sizes import format_size

MOST_RULES = 256


class PolicyError(DocumentError):
    pass


@dataclass(frozen=True)
class Setting:
    """One field of `Sharing`, or a tier's `reserved_for` or `overflow`, as one rule sets it."""

    attribute: str
    value: Any
    line: int = field(compare=False)

    @property
    def key(self) -> str:
        first, *others = self.attribute.split("_")
        return first + "".join(map(str.title, others))

    @property
    def written(self) -> object:
        """The value as a policy file has it."""
        if self.attribute == "modes":
            return [mode.value for mode in Mode if mode in self.value]
        if self.attribute == "reserved_for":
            return sorted(self.value)
        if self.attribute == "burst":
            return self.value.value
        return format_size(self.value) if self.attribute == "headroom" else self.value

    def __str__(self) -> str:
        value = self.written
        if isinstance(value, list):
            value = f"[{', '.join(value)}]"
        return f"{self.key}: {str(value).lower() if isinstance(value, bool) else value}"


@dataclass(frozen=True)
class Resource:
    """How an extended resource, such as nvidia.com/gpu-light, is served."""

    mode: Mode
    fail_requests_greater_than_one: bool


@dataclass(frozen=True)
class Rule:
    match: Match
    settings: tuple[Setting, ...]
    line: int = field(compare=False)
    # Given exactly when the rule sets resource_name.
    resource: Resource | None = None

    def setting(self, attribute: str) -> Setting | None:
        return next((setting for setting in self.settings if setting.attribute == attribute), None)


@dataclass(frozen=True)
class Policy:
    """Two policies are equal when their rules are, whatever their files' names, comments and layout."""

    rules: tuple[Rule, ...] = ()
    source: str = field(default="policy", compare=False)
    # Sections of a device plugin's file that have no effect here.
    ignored: tuple[str, ...] = field(default=(), compare=False)
    # Where a device plugin's file means something else here than it did, or than its writer meant.
    warnings: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if len(self.rules) > MOST_RULES:
            problem = f"more than {MOST_RULES} rules: list several GPUs in one rule"
            raise PolicyError(self.source, self.rules[MOST_RULES].line, problem)
        for rule in self.rules:
            self._combine([rule], "one GPU")
        for pair in itertools.combinations(self.rules, 2):
            if pair[0].match.must_overlap(pair[1].match):
                self._combine(pair, "a GPU that both rules pick")
        self._check_resources()
        _ = self.overflowing

    @property
    def tiers(self) -> frozenset[str]:
        """The tiers that rules name. A reservation adds the default one, to ask for the common GPUs by."""
        named = frozenset(tier.value for rule in self.rules if (tier := rule.setting("tier")))
        return named | {DEFAULT_TIER} if self.reservations else named

    @cached_property
    def reservations(self) -> Mapping[str, frozenset[str]]:
        """The namespaces for which each reserved tier is kept."""
        found: dict[str, Setting] = {}
        for rule in self.rules:
            if (namespaces := rule.setting("reserved_for")) is None:
                continue
            tier = rule.setting("tier")
            if tier is None or tier.value == DEFAULT_TIER:
                problem = "reservedFor needs a tier of its own in the same rule: add, say, `tier: production`"
                raise PolicyError(self.source, namespaces.line, problem)
            if (earlier := found.setdefault(tier.value, namespaces)) != namespaces:
                raise self._disagreement(earlier, namespaces, f"the tier {tier.value}", "keep one list")
        return {tier: namespaces.value for tier, namespaces in found.items()}

    @cached_property
    def overflowing(self) -> frozenset[str]:
        """The reserved tiers whose namespaces may also use the GPUs that are not reserved."""
        found: dict[str, Setting] = {}
        for rule in self.rules:
            if (overflow := rule.setting("overflow")) is None:
                continue
            if not (rule.setting("reserved_for") and (tier := rule.setting("tier"))):
                problem = "overflow is for a reserved tier: move it to the rule that has reservedFor"
                raise PolicyError(self.source, overflow.line, problem)
            if (earlier := found.setdefault(tier.value, overflow)) != overflow:
                raise self._disagreement(earlier, overflow, f"the tier {tier.value}", "keep one")
        return frozenset(tier for tier, overflow in found.items() if overflow.value)

    @property
    def resources(self) -> dict[str, Resource]:
        """The extended resources that the policy serves, by name."""
        return {name.value: resource for name, resource in self._served()}

    @cached_property
    def has_open_slots(self) -> bool:
        """Whether some rule makes slots that it does not keep for a resource name."""
        return any(rule.setting("replicas") and not rule.resource for rule in self.rules)

    def resolve(self, gpus: Sequence[GpuFacts], node_labels: Mapping[str, str]) -> dict[str, Sharing]:
        """How each of a node's GPUs is shared, by UUID. Raises PolicyError where rules disagree."""
        return {
            gpu.uuid: self._combine(
                (rule for rule in self.rules if rule.match.picks(gpu, node_labels)),
                f"GPU {gpu.index} ({gpu.product}, {gpu.uuid})",
            )
            for gpu in gpus
        }

    def _combine(self, rules: Iterable[Rule], subject: str) -> Sharing:
        settings: dict[str, Setting] = {}
        for rule in rules:
            for setting in rule.settings:
                earlier = settings.setdefault(setting.attribute, setting)
                if earlier != setting:
                    fix = "make them agree, or have the rules pick different GPUs"
                    raise self._disagreement(earlier, setting, subject, fix)
        values = {
            attribute: each.value
            for attribute, each in settings.items()
            if attribute not in ("reserved_for", "overflow")
        }
        sharing = Sharing(**values, reserved=values.get("tier") in self.reservations)
        if sharing.reserved and sharing.resource_name:
            fix = (
                "a resource is for every namespace, so remove resourceName or use a tier that is not reserved"
            )
            raise self._disagreement(settings["tier"], settings["resource_name"], subject, fix)
        replicas = sharing.replicas or 1
        if replicas > sharing.max_shares:
            fix = "each replica is a share, so remove maxShares"
            raise self._disagreement(settings["max_shares"], settings["replicas"], subject, fix)
        if replicas > 1 and sharing.modes == {Mode.WHOLE}:
            fix = "a whole GPU cannot be shared, so allow another mode or remove replicas"
            raise self._disagreement(settings["modes"], settings["replicas"], subject, fix)
        return sharing

    def _disagreement(self, one: Setting, other: Setting, subject: str, fix: str) -> PolicyError:
        first, last = sorted((one, other), key=lambda setting: setting.line)
        problem = f"`{last}` on line {last.line} and `{first}` on line {first.line} disagree about {subject}"
        return PolicyError(self.source, last.line, f"{problem}: {fix}")

    def _served(self) -> list[tuple[Setting, Resource]]:
        return [
            (name, rule.resource)
            for rule in self.rules
            if rule.resource and (name := rule.setting("resource_name"))
        ]

    def _check_resources(self) -> None:
        """A resource has one class in the whole cluster, so it must mean the same on every GPU."""
        seen: dict[str, tuple[Setting, Resource]] = {}
        for name, resource in self._served():
            first_name, first = seen.setdefault(name.value, (name, resource))
            if first != resource:
                what = "mode" if first.mode != resource.mode else "failRequestsGreaterThanOne"
                raise PolicyError(
                    self.source,
                    name.line,
                    f"{name.value} has one {what} on line {first_name.line} and another on line {name.line}: "
                    "make them agree, or rename one of the two resources",
                )
