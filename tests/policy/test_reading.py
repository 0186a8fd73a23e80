import contextlib
import copy
import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.names import Burst, Mode
from dra_driver.policy import Policy, PolicyError, Resource, load_policy
from dra_driver.policy.schema import policy_schema
from dra_driver.sharing import Sharing
from dra_driver.sizes import MIB
from tests.policy.samples import EXAMPLES, GPUS, HEADER, MALFORMED, ROOT, own, parse, plugin, resolve

SCHEMA = jsonschema.Draft7Validator(policy_schema())
EVERY_FIELD = own(
    f"match: {{nodeLabels: {{a: b}}, index: [0], uuid: {GPUS[0].uuid}, productName: '*H100*'}}, tier: fast, "
    "modes: [sm-sharing], maxShares: 4, headroom: 1.5Gi, burst: none, timeSlice: long, replicas: 3, "
    "resourceName: a.io/b, failRequestsGreaterThanOne: true, exclude: true"
)
DOCUMENTED = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/reference/policy.md").read_text(), re.DOTALL)
GOOD = [EVERY_FIELD, *DOCUMENTED, *(path.read_text() for path in EXAMPLES)]


def slots(mode, replicas, name):
    return Sharing(modes=frozenset({mode}), replicas=replicas, resource_name=name)


def test_every_field_reaches_the_gpu():
    modes = frozenset({Mode.SM_SHARING})
    expected = Sharing("fast", modes, 4, 1536 * MIB, Burst.NONE, "long", 3, "a.io/b", exclude=True)
    assert resolve(EVERY_FIELD, {"a": "b"}) == [expected, Sharing(), Sharing()]
    assert parse(EVERY_FIELD).tiers == {"fast"}
    assert parse(EVERY_FIELD).resources == {"a.io/b": Resource(Mode.SM_SHARING, True)}


def test_spelling_and_layout_do_not_change_a_policy(tmp_path):
    untidy = "# comment\n" + own(
        "Exclude: 'Yes', TIER: ' Fast ', modes: SM-Sharing, maxshares: '4', headroom: 1536 mi, burst: None, "
        "timeSlice: Long, replicas: 3.0, resourceName: a.io/b, failRequestsGreaterThanOne: on, "
        f"match: {{productName: ['*h100*'], uuid: {GPUS[0].uuid.swapcase()}, index: '0', "
        "nodeLabels: {a: [b]}}"
    )
    for text in (untidy, json.dumps(yaml.safe_load(EVERY_FIELD), indent="\t")):
        (tmp_path / "p").write_text(text, encoding="utf-16", newline="\r\n")
        assert {load_policy(tmp_path / "p")} == {parse(EVERY_FIELD)}
    assert parse(EVERY_FIELD) != parse(EVERY_FIELD.replace("replicas: 3", "replicas: 2"))


@pytest.mark.parametrize(
    "text", [HEADER + "rules: []", "sharing: {}", "version: v1\nflags: {migStrategy: none}"]
)
def test_a_policy_may_have_no_rules(text):
    assert parse(text) == Policy()
    assert resolve(text) == [Sharing()] * 3
    assert SCHEMA.is_valid(yaml.safe_load(text))


def test_both_of_the_device_plugins_methods_work_on_one_node():
    assert resolve(DOCUMENTED[1]) == [
        slots(Mode.TIME_SLICING, 2, "nvidia.com/gpu-light"),
        slots(Mode.SM_SHARING, 8, "nvidia.com/gpu-heavy"),
        Sharing(),
    ]


@pytest.mark.parametrize(
    ("devices", "picked"),
    [("all", [0, 1, 2]), ("2", [0, 1]), ("9", [0, 1, 2]), ("[2]", [2]), (f"['0', {GPUS[2].uuid}]", [0, 2])],
)
def test_devices_picks_gpus(devices, picked):
    text = plugin(f"replicas: 4, devices: {devices}")
    shared = slots(Mode.TIME_SLICING, 4, "nvidia.com/gpu")
    assert resolve(text) == [shared if gpu.index in picked else Sharing() for gpu in GPUS]
    assert SCHEMA.is_valid(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("method", "options", "rename", "name", "only_one"),
    [
        ("timeSlicing", "", "", "nvidia.com/gpu", False),
        ("mps", "", "", "nvidia.com/gpu", True),
        ("timeSlicing", "failRequestsGreaterThanOne: true", "", "nvidia.com/gpu", True),
        ("mps", "failRequestsGreaterThanOne: false", "", "nvidia.com/gpu", False),
        ("timeSlicing", "renameByDefault: true", "", "nvidia.com/gpu.shared", False),
        ("timeSlicing", "renameByDefault: true", "rename: small", "nvidia.com/small", False),
    ],
)
def test_the_device_plugins_defaults_hold(method, options, rename, name, only_one):
    policy = parse(plugin(f"replicas: 2, {rename}", method=method, options=options))
    mode = Mode.SM_SHARING if method == "mps" else Mode.TIME_SLICING
    assert policy.resources == {name: Resource(mode, only_one)}


@pytest.mark.parametrize(("text", "message"), MALFORMED, ids=range(len(MALFORMED)))
def test_the_reader_and_the_schema_refuse_the_same_mistakes(text, message):
    with pytest.raises(PolicyError, match=message):
        parse(text)
    assert not SCHEMA.is_valid(yaml.load(text, yaml.CSafeLoader))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# soon\n", "p: is empty"),
        pytest.param("- 1\n" * 50_000, "more than 50000 keys and values", id="many"),
        (own("tier: a") + "---\n" + own("tier: b"), "p:6: a second document"),
        (own("tier: a, Tier: b"), "p:4: tier is also set on line 4"),
        (own("replicas: 010"), "p:4: replicas is '010'"),
        (own("tier: [a"), "p:4: not YAML"),
    ],
)
def test_the_reader_refuses_what_a_schema_cannot_see(text, message):
    with pytest.raises(PolicyError, match=message):
        parse(text)


def test_the_published_schema_is_fresh_and_accepts_the_samples():
    published = json.loads((ROOT / "docs/policy.schema.json").read_text())
    assert published == policy_schema(), "run: gpufrac policy schema > docs/policy.schema.json"
    SCHEMA.check_schema(published)
    for text in GOOD:
        SCHEMA.validate(yaml.safe_load(text))
        assert parse(text).rules


PIECES = [
    *"{}[]:,-?!&*#|>'\"\n\t %\\\0é",
    "<<: ",
    "&a ",
    "*a ",
    "!!int ",
    "!!map ",
    "null",
    "9" * 5000,
    "---\n",
]
SAMPLES = [yaml.safe_load(text) for text in GOOD]


def only_policy_errors(text):
    with contextlib.suppress(PolicyError):
        assert len(resolve(text, {"a": "b"})) == len(GPUS)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(GOOD),
    st.lists(
        st.tuples(st.integers(0, 500), st.integers(0, 9), st.sampled_from(PIECES)), min_size=1, max_size=3
    ),
)
def test_damaged_text_raises_only_policy_errors(text, edits):
    for start, length, piece in edits:
        start %= len(text)
        text = text[:start] + piece + text[start + length :]
    only_policy_errors(text)


def places(data):
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(SAMPLES),
    st.integers(0, 100),
    st.sampled_from([None, True, [], {}, [[]], [None], {"a": {}}, "1e999Gi", "[", "whole"])
    | st.integers()
    | st.floats()
    | st.text(max_size=5),
)
def test_any_value_anywhere_raises_only_policy_errors(sample, position, value):
    data = copy.deepcopy(sample)
    everywhere = list(places(data))
    parent, key = everywhere[position % len(everywhere)]
    parent[key] = value
    only_policy_errors(json.dumps(data))
