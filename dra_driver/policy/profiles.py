"""Turns a device plugin's profiles, of which each node's label picks one, into rules on that label."""

from collections.abc import Iterator
from dataclasses import replace

import yaml

from dra_driver.documents import TEXT
from dra_driver.policy.device_plugin_format import FULL_GPU, read_device_plugin_config
from dra_driver.policy.embedded import Configs, is_own_policy, opened, usual_default
from dra_driver.policy.fields import read_label_value
from dra_driver.policy.own_format import read_sharing_policy
from dra_driver.policy.rules import MOST_RULES, Policy, Rule
from dra_driver.policy.values import Value, quoted

PROFILE_LABEL = "nvidia.com/device-plugin.config"


def read_profiles(configs: Configs, default: str | None = None) -> Policy:
    """`default` overrides the file's, and is empty for none. Raises DocumentError."""
    place = configs.place
    if len(configs.profiles) > MOST_RULES:
        raise place.error(f"more than {MOST_RULES} profiles: remove those that no node uses")
    # An entry that is only prose, such as a README, troubles the device plugin no more than an unused one.
    roots = {
        name: root
        for name, value in configs.profiles.items()
        if not (root := opened(value)) or root.is_mapping
    }
    if own := [root for root in roots.values() if root and is_own_policy(root)]:
        return read_sharing_policy(own[0])
    policies = {
        name: read_device_plugin_config(root, is_profile=True) if root else Policy()
        for name, root in roots.items()
    }
    warnings = [warning for policy in policies.values() for warning in policy.warnings]
    default = configs.default if default is None else default
    if default is None:
        default = usual_default(policies)
        taken = f"are taken to use {quoted(default)}" if default else "get no profile"
        warnings.append(
            place.located(
                f"a ConfigMap does not say which profile is the default, so nodes without the label "
                f"{PROFILE_LABEL} {taken}: to choose, run `gpufrac policy convert --default PROFILE`"
            )
        )
    if default and default not in policies:
        raise place.error(
            f"there is no profile {quoted(default)} to be the default: use {', '.join(policies):.200}"
        )

    if list(policies) == [default]:
        rules = policies[default].rules
    else:
        rules = tuple(
            rule
            for name, policy in policies.items()
            for rule in _for_its_nodes(policy, configs.profiles[name], is_default=name == default)
        )
    ignored = dict.fromkeys(section for policy in policies.values() for section in policy.ignored)
    merged = Policy(rules, place.source, tuple(ignored))
    unshared = [name for name, policy in policies.items() if not policy.rules]
    if FULL_GPU in merged.resources and (unshared or not default):
        nodes = f"of the profile {quoted(unshared[0])}" if unshared else "without a profile"
        warnings.append(
            place.located(
                f"{FULL_GPU} always means a slot here, so its pods no longer run on nodes {nodes}: "
                "set renameByDefault, and translate the plain name with --translate-whole-gpus"
            )
        )
    return replace(merged, warnings=tuple(warnings))


def _for_its_nodes(policy: Policy, profile: Value, *, is_default: bool) -> Iterator[Rule]:
    for rule in policy.rules:
        name = replace(profile, node=yaml.ScalarNode(TEXT, profile.name), name="this profile's name")
        labelled = ((PROFILE_LABEL, frozenset({read_label_value(name)})),)
        yield replace(rule, match=replace(rule.match, node_labels=labelled))
        if is_default:
            yield replace(rule, match=replace(rule.match, missing_labels=frozenset({PROFILE_LABEL})))
