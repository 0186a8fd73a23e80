"""A device plugin's configuration where people keep it, and `gpufrac policy convert`."""

import json
import textwrap

import pytest
import yaml
from click.testing import CliRunner

from dra_driver.policy import PolicyError, load_policy
from gpufrac.cli import main
from tests.policy.samples import EXAMPLES, ROOT, own, parse, plugin, resolve

INPUTS = ROOT / "tests/fixtures/moving-in"
LABEL = "nvidia.com/device-plugin.config"
PROFILES = {"small": plugin("replicas: 3"), "large": plugin("replicas: 6"), "plain": "version: v1\n"}
OPERATOR = {"devicePlugin": {"config": {"create": True, "name": "c", "default": "small", "data": PROFILES}}}
CHART = {"config": {"default": "small", "map": PROFILES}}


def gpufrac(*args, text=None):
    return CliRunner().invoke(main, ["policy", *map(str, args)], input=text, catch_exceptions=False)


def config_map(data, name="c"):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def of_kind(kind, **spec):
    return {"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "gpus"}, "spec": spec}


def replicas(text):
    """On a node with no label, and then on one of each profile."""
    return [resolve(text, labels)[0].replicas for labels in ({}, *({LABEL: name} for name in PROFILES))]


def test_a_config_maps_profiles_are_rules_on_the_nodes_label():
    assert load_policy(INPUTS / "operator-configmap.yaml") == load_policy(INPUTS / "profiles-as-rules.yaml")
    checked = gpufrac("check", INPUTS / "operator-configmap.yaml")
    assert f"Line 7: all GPUs, on nodes with {LABEL}=small" in checked.stdout
    assert "get no profile" in checked.stderr


@pytest.mark.parametrize(
    "documents",
    [
        [OPERATOR],
        [CHART],
        [{"version": "v25.3.0", **OPERATOR}],
        [{"gpu-operator": OPERATOR}],
        [of_kind("HelmRelease", values=OPERATOR)],
        [of_kind("HelmRepository"), of_kind("HelmRelease", values=CHART)],
        [of_kind("HelmChart", valuesContent=yaml.dump(CHART))],
        [of_kind("Application", sources=[{"helm": {"values": yaml.dump(OPERATOR)}}])],
        [of_kind("Application", source={"helm": {"valuesObject": OPERATOR}})],
        [config_map({"values.yaml": yaml.dump(OPERATOR)})],
        [
            of_kind("ClusterPolicy", devicePlugin={"config": {"name": "c", "default": "small"}}),
            config_map(PROFILES),
        ],
        [
            {
                "apiVersion": "v1",
                "kind": "List",
                "items": [config_map({"a": "b"}, "other"), of_kind("X", values=CHART)],
            }
        ],
    ],
)
@pytest.mark.parametrize("write", [yaml.dump, json.dumps])
def test_each_way_of_keeping_it_gives_each_node_its_profile(documents, write):
    text = "\n---\n".join(map(write, documents))
    assert replicas(text) == [3, 3, 6, None]
    assert replicas(gpufrac("convert", "-", text=text).stdout) == [3, 3, 6, None]


@pytest.mark.parametrize(
    ("document", "unlabelled", "says"),
    [
        ({"config": {"map": {"any": plugin("replicas: 4")}}}, 4, None),
        ({"config": {"map": {"default": plugin("replicas: 4"), "b": plugin("replicas: 2")}}}, 4, None),
        ({"devicePlugin": {"config": {"data": {"any": plugin("replicas: 4")}}}}, None, "without a profile"),
        (config_map({"any": plugin("replicas: 4")}), 4, "taken to use 'any'"),
        (config_map({"policy.yaml": own("replicas: 4")}), 4, None),
        (OPERATOR, 3, "no longer run on nodes of the profile 'plain'"),
    ],
)
def test_nodes_without_the_label_get_what_they_got(document, unlabelled, says):
    text = yaml.dump(document)
    assert resolve(text)[0].replicas == unlabelled
    assert [says in each for each in parse(text).warnings] == ([True] if says else [])


def test_convert_takes_the_default_that_a_config_map_cannot_say():
    text = yaml.dump(config_map(PROFILES))
    assert replicas(gpufrac("convert", "-", "--default", "large", text=text).stdout) == [6, 3, 6, None]
    assert replicas(gpufrac("convert", "-", "--default", "", text=text).stdout) == [None, 3, 6, None]
    refused = gpufrac("convert", "-", "--default", "huge", text=text)
    assert (refused.exit_code, refused.stdout) == (1, "")
    assert "no profile 'huge'" in refused.stderr


@pytest.mark.parametrize("path", [*EXAMPLES, INPUTS / "ten-slots-policy.yaml"], ids=lambda path: path.name)
def test_a_converted_policy_means_the_same(path):
    converted = parse(gpufrac("convert", path).stdout)
    assert (converted, converted.warnings) == (load_policy(path), ())


def test_a_mistake_in_a_profile_is_named_by_its_line_in_the_file():
    text = "kind: ConfigMap\ndata:\n  any: |\n" + textwrap.indent(plugin("replicas: 99"), "    ")
    with pytest.raises(PolicyError, match="p:8: replicas is '99'"):
        parse(text)
    with pytest.raises(PolicyError, match="a second configuration"):
        parse(yaml.dump_all([config_map(PROFILES), config_map(PROFILES, "another")]))


def test_a_profile_for_mig_is_left_out_with_a_warning():
    mig = plugin("replicas: 2").replace("/gpu", "/mig-1g.5gb") + "flags: {migStrategy: mixed}"
    policy = parse(yaml.dump(config_map({"t4": plugin("replicas: 4"), "a100": mig})))
    assert [rule.setting("replicas").value for rule in policy.rules] == [4]
    assert "migStrategy has no effect" in policy.warnings[0]
    assert "nvidia.com/mig-1g.5gb is left out" in policy.warnings[1]


def test_a_setting_under_flags_is_told_where_it_belongs():
    checked = gpufrac("check", INPUTS / "rename-under-flags.yaml")
    assert "rename-under-flags.yaml:2: renameByDefault has no effect under flags" in checked.stderr
    assert "belongs under sharing.timeSlicing" in checked.stderr
    assert "Resource nvidia.com/gpu:" in checked.stdout


def test_check_states_the_most_slots_that_a_container_gets():
    assert "up to 8 slots a container" in gpufrac("check", INPUTS / "ten-slots-policy.yaml").stdout


def test_only_our_own_format_refuses_a_repeated_key():
    policy = parse(plugin("replicas: 2, replicas: 4"))
    assert policy == parse(plugin("replicas: 4"))
    assert "p:5: 'replicas' is also set on line 5" in policy.warnings[0]
    with pytest.raises(PolicyError, match="also set"):
        parse(own("replicas: 2, replicas: 4"))


def test_rules_for_nodes_without_a_label_disagree_only_where_they_must():
    missing = "match: {missingNodeLabels: pool}, replicas: 2"
    assert (
        resolve(own(missing, "match: {nodeLabels: {pool: a}}, replicas: 3"), {"pool": "a"})[0].replicas == 3
    )
    with pytest.raises(PolicyError, match="disagree"):
        parse(own(missing, "replicas: 3"))
