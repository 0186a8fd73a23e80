"""`gpufrac policy`: shows what a node policy means before any node gets it."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from dra_driver.names import Mode
from dra_driver.policy import Policy, parse_policy, resource_class_name, tier_class_name
from dra_driver.policy.files import read_policy_text
from dra_driver.policy.matching import Match
from dra_driver.policy.rules import Rule
from dra_driver.policy.schema import policy_schema
from gpufrac.kubectl import output_option, print_json


@click.group("policy")
def command() -> None:
    """Check a node policy file, which says how each GPU is shared."""


@command.command()
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@output_option
def check(file: str, output: str) -> None:
    """Print what FILE means, or its first mistake. No cluster is needed.

    FILE is a SharingPolicy or the configuration of NVIDIA's device plugin; - is standard input.
    """
    source, name = (sys.stdin.buffer, "<stdin>") if file == "-" else (Path(file), file)
    policy = parse_policy(read_policy_text(source, name=name), name=name)
    if output == "json":
        print_json(_as_json(policy))
    else:
        click.echo("\n".join(_as_text(policy)))


@command.command()
def schema() -> None:
    """Print the JSON schema of the policy file."""
    print_json(policy_schema())


def _criteria(match: Match) -> dict[str, Any]:
    criteria = {
        "nodeLabels": {key: sorted(values) for key, values in match.node_labels},
        "index": sorted(match.indices),
        "uuid": sorted(match.uuids),
        "productName": sorted(match.products),
    }
    return {key: values for key, values in criteria.items() if values}


def _tier_classes(tier: str) -> list[str]:
    return [tier_class_name(mode, tier) for mode in Mode]


def _as_json(policy: Policy) -> dict[str, Any]:
    return {
        "rules": [
            {"match": _criteria(rule.match), **{setting.key: setting.written for setting in rule.settings}}
            for rule in policy.rules
        ],
        "tiers": {tier: {"classes": _tier_classes(tier)} for tier in sorted(policy.tiers)},
        "resources": {
            name: {
                "mode": resource.mode,
                "failRequestsGreaterThanOne": resource.fail_requests_greater_than_one,
                "class": resource_class_name(name),
            }
            for name, resource in sorted(policy.resources.items())
        },
        "ignored": sorted(policy.ignored),
    }


def _as_text(policy: Policy) -> Iterator[str]:
    for rule in policy.rules:
        yield f"Line {rule.line}: {_subject(rule.match)}"
        yield from (f"  {setting}{_effect(rule, setting.attribute)}" for setting in rule.settings)
    yield (
        "Whatever no rule sets keeps its default."
        if policy.rules
        else "No rules: every GPU has the defaults."
    )
    for tier in sorted(policy.tiers):
        yield f"Tier {tier}: classes {', '.join(_tier_classes(tier))}"
    for name, resource in sorted(policy.resources.items()):
        amount = "one slot a container" if resource.fail_requests_greater_than_one else "any number of slots"
        yield f"Resource {name}: {resource.mode}, {amount}, class {resource_class_name(name)}"
    if policy.ignored:
        yield f"No effect: {', '.join(map(repr, sorted(policy.ignored)))}"


def _subject(match: Match) -> str:
    criteria = _criteria(match)
    labels = criteria.pop("nodeLabels", {})
    gpus = " and ".join(f"{key} {' or '.join(map(repr, values))}" for key, values in criteria.items())
    nodes = " and ".join(f"{key}={' or '.join(values)}" for key, values in labels.items())
    where = f"nodes with {nodes}" if nodes else "every node"
    return f"GPUs with {gpus}, on {where}" if gpus else f"all GPUs, on {where}"


def _effect(rule: Rule, attribute: str) -> str:
    replicas, modes = rule.setting("replicas"), rule.setting("modes")
    if attribute != "replicas" or replicas is None:
        return ""
    shares_sms = modes is None or Mode.SM_SHARING in modes.value
    sms = f" and, under sm-sharing, {100 // replicas.value}% of the SMs" if shares_sms else ""
    return f" (each has 1/{replicas.value} of the memory{sms})"
