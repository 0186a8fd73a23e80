import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dra_driver.names import Mode
from dra_driver.policy import PolicyError, resource_class_name, tier_class_name
from dra_driver.sharing import Sharing
from tests.policy.samples import GPUS, own, parse, plugin, resolve


@pytest.mark.parametrize(
    ("match", "picked"),
    [
        ("", [0, 1, 2]),
        ("index: [0, 2, 7]", [0, 2]),
        (f"uuid: {GPUS[1].uuid.upper()}", [1]),
        ("productName: '*h100*'", [0, 1]),
        ("productName: NVIDIA-H100-80GB-HBM3", [0, 1]),
        ("productName: [L40S, '[N]VIDIA*', NVIDIA L40]", []),
        ("productName: [other, nvidia l40?]", [2]),
        ("productName: '*H100*', index: [1, 2]", [1]),
        ("nodeLabels: {pool: [a, b], ready: true, version: 1.10}", [0, 1, 2]),
        ("nodeLabels: {pool: a, absent: ''}", []),
        ("nodeLabels: {pool: A}", []),
    ],
)
def test_a_rule_picks_gpus_that_meet_every_criterion(match, picked):
    shared = resolve(own(f"match: {{{match}}}, tier: x"), {"pool": "a", "ready": "true", "version": "1.10"})
    assert [index for index, sharing in enumerate(shared) if sharing.tier == "x"] == picked


def test_rules_that_agree_or_set_different_fields_combine_in_any_order():
    rules = [
        "headroom: 0",
        "match: {index: 0}, tier: a",
        "match: {productName: '*H100*'}, tier: a, maxShares: 2",
    ]
    expected = [Sharing(tier="a", max_shares=2, headroom=0)] * 2 + [Sharing(headroom=0)]
    assert resolve(own(*rules)) == resolve(own(*reversed(rules))) == expected


def rival_rules(one, other):
    return own(f"match: {{{one}}}, tier: a", f"match: {{{other}}}, tier: b")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("", ""),
        ("", "productName: x"),
        ("index: [0, 1]", "index: [1, 2]"),
        ("nodeLabels: {a: b}", "index: 0"),
        ("nodeLabels: {a: b}", "nodeLabels: {a: [b, c]}, index: 3"),
        ("productName: '*H100*'", "productName: NVIDIA H100 *"),
        (f"uuid: {GPUS[0].uuid}", f"uuid: {GPUS[0].uuid.lower()}"),
    ],
)
def test_a_disagreement_that_needs_no_node_is_found_at_load(one, other):
    for text in (rival_rules(one, other), rival_rules(other, one)):
        with pytest.raises(PolicyError, match="p:5: `tier: b` on line 5 and `tier: a` on line 4 disagree"):
            parse(text)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("index: 0", "index: 1"),
        ("index: 0", "productName: '*L40S'"),
        ("nodeLabels: {a: b}", "nodeLabels: {a: c}"),
        ("nodeLabels: {a: b}", "nodeLabels: {c: d}"),
        ("nodeLabels: {a: b}", "index: 7"),
        ("productName: '*H100*'", "productName: '*L40S*'"),
    ],
)
def test_rules_that_may_never_meet_are_accepted(one, other):
    assert resolve(rival_rules(one, other), {"a": "b"})[0].tier == "a"


def test_a_disagreement_on_one_node_names_the_gpu_and_both_lines():
    policy = parse(rival_rules("index: 2", "productName: '*L40S'"))
    assert len(policy.resolve(GPUS[:2], {})) == 2
    with pytest.raises(PolicyError, match=r"line 5 and .* line 4 disagree about GPU 2 \(NVIDIA L40S"):
        policy.resolve(GPUS, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (own("replicas: 8", "maxShares: 2"), "`maxShares: 2` on line 5 and `replicas: 8` on line 4"),
        (own("replicas: 2, modes: whole"), "a whole GPU cannot be shared"),
        (plugin("replicas: 2", "replicas: 4, devices: [1]"), "line 6 and `replicas: 2` on line 5"),
        (
            plugin("replicas: 2, devices: [0]")
            + "  mps: {resources: [{name: gpu, replicas: 2, devices: [1]}]}",
            "nvidia.com/gpu has one mode on line 5 and another on line 7",
        ),
    ],
)
def test_settings_that_cannot_both_hold_are_refused(text, message):
    with pytest.raises(PolicyError, match=message):
        parse(text)


def test_class_names_never_change():
    assert tier_class_name(Mode.TIME_SLICING, "batch") == "fraction-time-slicing-batch"
    assert resource_class_name("nvidia.com/gpu-light") == "fraction-slot-light-758121f0"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text("gpuGPU-_.1", min_size=1, max_size=58))
@example("ggpupu")
@example("a" * 58)
def test_each_resource_has_a_valid_class_of_its_own_without_gpu(word):
    name = resource_class_name(f"a.io/{word}")
    assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)
    assert len(name) <= 63
    assert "gpu" not in name
    assert name not in (resource_class_name(f"b.io/{word}"), resource_class_name(f"a.io/gpu{word}"))
