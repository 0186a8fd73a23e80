"""Reads `kind: SharingPolicy`."""

from dra_driver.names import CONFIG_API_VERSION
from dra_driver.policy.fields import MATCH_FIELDS, SETTING_FIELDS
from dra_driver.policy.matching import Match
from dra_driver.policy.rules import Policy, Resource, Rule, Setting
from dra_driver.policy.values import Value, closest

KIND = "SharingPolicy"
HEADER = {"apiVersion": CONFIG_API_VERSION, "kind": KIND}
ONLY_ONE = "failRequestsGreaterThanOne"
_RULE_KEYS = ("match", *SETTING_FIELDS, ONLY_ONE)


def read_sharing_policy(root: Value) -> Policy:
    fields = root.fields([*HEADER, "rules"])
    for key, wanted in HEADER.items():
        if key not in fields:
            raise root.error(f"{key} is missing: add `{key}: {wanted}`")
        if fields[key].text(wanted).lower() != wanted.lower():
            raise fields[key].wrong(wanted)
    if "rules" not in fields:
        raise root.error("rules is missing: add it, as `rules: []` if there are none")
    rules = fields["rules"].items("a rule", "a list with a - before each rule, or [] if there are none")
    return Policy(tuple(map(_rule, rules)), root.source)


def _rule(rule: Value) -> Rule:
    def refuse(field: Value) -> None:
        guess = closest(field.name, [*_RULE_KEYS, *MATCH_FIELDS])
        if guess in MATCH_FIELDS:
            raise field.error(f"a rule picks its GPUs under match: write `match: {{{guess}: ...}}`")
        raise rule.unknown(field, _RULE_KEYS)

    fields = rule.fields(_RULE_KEYS, refuse)
    match = _match(fields["match"]) if "match" in fields else Match()
    settings = {
        key: Setting(field.attribute, field.read(fields[key]), fields[key].line)
        for key, field in SETTING_FIELDS.items()
        if key in fields
    }
    resource = _resource(fields, settings)
    if not settings:
        raise rule.error(f"this rule sets nothing: add one of {', '.join(SETTING_FIELDS)}")
    return Rule(match, tuple(settings.values()), rule.line, resource)


def _match(match: Value) -> Match:
    def refuse(field: Value) -> None:
        if field.name in _RULE_KEYS:
            raise field.error(f"{field.name} does not pick GPUs: indent it as far as match, not further")
        raise match.unknown(field, MATCH_FIELDS)

    fields = match.fields(MATCH_FIELDS, refuse)
    return Match(**{MATCH_FIELDS[key].attribute: MATCH_FIELDS[key].read(fields[key]) for key in fields})


def _resource(fields: dict[str, Value], settings: dict[str, Setting]) -> Resource | None:
    """The controller makes a resource's class without seeing a node, so one rule must say all of it."""
    if "resourceName" not in fields:
        if ONLY_ONE in fields:
            raise fields[ONLY_ONE].error(f"{ONLY_ONE} needs a resourceName in the same rule: add one")
        return None
    name = fields["resourceName"]
    if "replicas" not in settings:
        raise name.error("resourceName needs replicas in the same rule: add, say, `replicas: 4`")
    if "modes" not in settings or len(settings["modes"].value) != 1:
        raise name.error(
            "resourceName needs exactly one mode in the same rule: write `modes: [time-slicing]`"
        )
    (mode,) = settings["modes"].value
    return Resource(mode, ONLY_ONE in fields and fields[ONLY_ONE].boolean())
