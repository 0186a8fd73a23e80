import io
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.documents import DEEPEST, compose_documents, entries, line_of, read_text, to_data
from dra_driver.errors import GpufracError


def load(text):
    return [to_data(node) for node in compose_documents(text, name="f")]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    list(itertools.product(["", "\ufeff"], ["utf-8", "utf-16-le", "utf-16-be"])),
)
def test_every_encoding_and_line_end_gives_the_same_text(mark, encoding, newline):
    data = f"{mark}a: é{newline}b: 1{newline}".encode(encoding)
    assert read_text(io.BytesIO(data), name="f", limit=100) == "a: é\nb: 1\n"


def test_reading_stops_just_past_the_limit():
    assert read_text(io.BytesIO(b"x" * 10), name="f", limit=10) == "x" * 10
    source = io.BytesIO(b"x" * 1000)
    with pytest.raises(GpufracError, match="f: is larger than the limit of 10"):
        read_text(source, name="f", limit=10)
    assert source.tell() == 11


def test_unreadable_input_is_refused(tmp_path):
    with pytest.raises(GpufracError, match="f:2: this is not UTF-8"):
        read_text(io.BytesIO(b"a\n\xe9"), name="f", limit=10)
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(GpufracError, match="f: cannot be read"):
            read_text(path, name="f", limit=10)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2024-01-01T00:00:00Z", "2024-01-01T00:00:00Z"),
        ("12:30", "12:30"),
        ("=", "="),
        ("1e3", 1000.0),
        ("1e999", "1e999"),
        ("0644", 420),
        ("0o644", 420),
        ("0x1F", 31),
        ("1_000", 1000),
        ("n", False),
        ("On", True),
        ("'on'", "on"),
        ("!!str 1", "1"),
        ("~", None),
        ("{1: a, yes: b}", {"1": "a", "true": "b"}),
    ],
)
def test_scalars_mean_what_they_mean_to_kubectl(written, meant):
    assert repr(load(f"a: {written}")) == repr([{"a": meant}])


def test_merges_apply_and_aliases_share_nothing():
    (data,) = load("a: &a {p: [1], q: 1}\nb: &b {q: 2, r: 2}\nc: {<<: [*a, *b], r: 3}")
    assert data["c"] == {"p": [1], "q": 1, "r": 3}
    assert data["c"]["p"] is not data["a"]["p"]


def test_streams_keep_their_lines_and_lose_empty_documents():
    assert [line_of(node) for node in compose_documents("---\n# c\n---\na: 1\n---\nb: 2\n---", name="f")] == [
        4,
        6,
    ]
    first, second = compose_documents('\t{\n\t"a": 1\n}\n\n{\n\t"b": 2}\n', name="f")
    assert (line_of(entries(first)["a"][0]), line_of(entries(second)["b"][0])) == (2, 6)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\n'a': 3", "f:3: 'a' is also set on line 1"),
        ('{"a": 1,\n"a": 2}', "f:2: 'a' is also set on line 1"),
        ("a:\n\tb: 1", "f:2: .*not tabs"),
        ("a:\xa01\nb: 2", "f:2: .*no-break spaces"),
        ("```yaml\na: 1\n```", "f:1: .*Markdown fence"),
        ("a: *H100*", "f:1: .*put quotes"),
        ("a: [1\nb: 2", "f:2: not YAML or JSON .* on line 1"),
        ("a: 1\nb: \0", "f:2: this is not plain text"),
        ("a: {{ .Values.x }}", "f:1: .*render it first"),
        ("a: !!python/name:os.system", "f:1: the tag"),
        ("a: !!int x", "f:1: the tag"),
        ("a: {<<: 1}", "f:1: << merges only mappings"),
        ("a: 1\n<<: {a: 2}", "f:2: .*put << first"),
        ("&a [*a]", "f:1: .*no finished anchor"),
        pytest.param("[" * 1_000_000, "nested more than", id="deep"),
        pytest.param("- " * 500_000, "nested more than", id="deep-block"),
        pytest.param(CHAIN, "nested more than", id="deep-by-alias"),
        pytest.param(BOMB, "aliases repeat more than", id="bomb"),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a,' * 20}]", "aliases repeat", id="long-alias"),
    ],
)
def test_refusals_name_the_line_and_the_cause(text, message):
    with pytest.raises(GpufracError, match=message):
        load(text)


def test_the_deepest_nesting_allowed_can_be_read():
    text = "[" * DEEPEST + "]" * DEEPEST
    assert load(text) == [json.loads(text)]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(JSON, max_size=2), max_size=2), st.sampled_from([None, "\t"]), st.booleans())
def test_json_means_what_it_means_to_a_json_parser(values, indent, ascii_only):
    values = [*values, ["\U0001f600 \u2028\x85\x7f \\ud83d\\ude00"]]
    assert (
        load("".join(json.dumps(value, indent=indent, ensure_ascii=ascii_only) for value in values)) == values
    )


@pytest.mark.parametrize(
    ("text", "meaning", "warns"),
    [
        ("a: 1\na: 1", {"a": 1}, False),
        ("a: {b: 1}\na: {c: 2}", {"a": {"c": 2}}, True),
        ("a: 1\n<<: {a: 2}", {"a": 2}, True),
        ("<<: {a: 1}\n<<: {b: 2}\nb: 3", {"a": 1, "b": 3}, False),
        ("a: &x 1\nb: *x\nc: &x 2\nd: *x", {"a": 1, "b": 1, "c": 2, "d": 2}, False),
        ("a: !mine 1\nb: !mine [1]", {"a": "1", "b": [1]}, False),
    ],
)
def test_what_kubectl_accepts_means_what_it_means_there(text, meaning, warns):
    warnings = []
    (document,) = compose_documents(text, name="f", warn=warnings.append)
    assert to_data(document) == meaning
    assert [each.startswith("f:2: ") for each in warnings] == [True] * warns
