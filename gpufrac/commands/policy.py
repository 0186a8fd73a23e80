"""`gpufrac policy`: shows what a node policy means before any node gets it."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from controller.translation.model import MOST_SLOTS
from dra_driver.names import Mode
from dra_driver.policy import Policy, parse_policy, resource_class_name, tier_class_name
from dra_driver.policy.files import read_policy_text
from dra_driver.policy.matching import Match
from dra_driver.policy.own_format import HEADER, ONLY_ONE
from dra_driver.policy.rules import Rule
from dra_driver.policy.schema import policy_schema
from gpufrac.kubectl import output_option, print_json


@click.group("policy")
def command() -> None:
    """Check or convert a node policy file.

    A node policy says how each GPU is shared. These commands need no cluster.
    """


@command.command()
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@output_option
def check(file: str, output: str) -> None:
    """Print what a policy file means, or its first mistake.

    It lists the rules, tiers, resource names and DeviceClasses. For a mistake it gives the line and the fix,
    and exits 1.

    FILE is a SharingPolicy or a configuration of NVIDIA's device plugin, of up to 1 MiB, or - for standard
    input. The configuration may be inside its ConfigMap, Helm values or a HelmRelease.

    \b
    Example:
      gpufrac policy check policy.yaml
    """
    policy = _read(file)
    if output == "json":
        print_json(_as_json(policy))
    else:
        click.echo("\n".join(_as_text(policy)))


@command.command()
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--default",
    metavar="PROFILE",
    help="The profile for nodes without that label, or '' for none.  [default: the one that FILE implies]",
)
def convert(file: str, default: str | None) -> None:
    """Print a device plugin configuration as a SharingPolicy.

    Each profile becomes rules for the nodes whose label nvidia.com/device-plugin.config names it.

    FILE is the configuration of NVIDIA's device plugin, its ConfigMap, the values of the plugin's or the GPU
    Operator's chart, a HelmRelease or an Argo CD Application, of up to 1 MiB, or - for standard input.

    \b
    Example:
      gpufrac policy convert time-slicing-configmap.yaml --default small
    """
    from controller.translation.files.manifests import as_yaml

    rules = [_as_written(rule) for rule in _read(file, default).rules]
    click.echo(as_yaml([{**HEADER, "rules": rules}]), nl=False)


@command.command()
def schema() -> None:
    """Print the JSON schema of the policy file, for editors.

    The schema describes the usual spelling. `gpufrac policy check` has the last word on what is valid.

    \b
    Example:
      gpufrac policy schema > policy.schema.json
    """
    print_json(policy_schema())


def _read(file: str, default_profile: str | None = None) -> Policy:
    source, name = (sys.stdin.buffer, "<stdin>") if file == "-" else (Path(file), file)
    policy = parse_policy(read_policy_text(source, name=name), name=name, default_profile=default_profile)
    for warning in policy.warnings:
        click.echo(f"Warning: {warning}", err=True)
    return policy


def _as_written(rule: Rule) -> dict[str, Any]:
    match = {"match": criteria} if (criteria := _criteria(rule.match)) else {}
    only_one = {ONLY_ONE: True} if rule.resource and rule.resource.fail_requests_greater_than_one else {}
    return match | {setting.key: setting.written for setting in rule.settings} | only_one


def _criteria(match: Match) -> dict[str, Any]:
    criteria = {
        "nodeLabels": {key: sorted(values) for key, values in match.node_labels},
        "missingNodeLabels": sorted(match.missing_labels),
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
        amount = "one slot" if resource.fail_requests_greater_than_one else f"up to {MOST_SLOTS} slots"
        yield f"Resource {name}: {resource.mode}, {amount} a container, class {resource_class_name(name)}"
    if policy.ignored:
        yield f"No effect: {', '.join(map(repr, sorted(policy.ignored)))}"


def _subject(match: Match) -> str:
    criteria = _criteria(match)
    labels = [f"{key}={' or '.join(values)}" for key, values in criteria.pop("nodeLabels", {}).items()]
    nodes = " and ".join([*labels, *(f"no label {key}" for key in criteria.pop("missingNodeLabels", ()))])
    gpus = " and ".join(f"{key} {' or '.join(map(repr, values))}" for key, values in criteria.items())
    where = f"nodes with {nodes}" if nodes else "every node"
    return f"GPUs with {gpus}, on {where}" if gpus else f"all GPUs, on {where}"


def _effect(rule: Rule, attribute: str) -> str:
    replicas, modes = rule.setting("replicas"), rule.setting("modes")
    if attribute != "replicas" or replicas is None:
        return ""
    shares_sms = modes is None or Mode.SM_SHARING in modes.value
    sms = f" and, under sm-sharing, {100 // replicas.value}% of the SMs" if shares_sms else ""
    return f" (each has 1/{replicas.value} of the memory{sms})"
