"""Patches are checked by applying them with the jsonpatch library."""

import copy

import jsonpatch
from hypothesis import given
from hypothesis import strategies as st

from controller.serving.json_patch import editable, patch_between

# Few keys, so that two documents overlap; and the ones that a JSON pointer must escape.
keys = st.sampled_from(["a", "b", "", "0", "-", "a/b", "~", "~1"])
values = st.recursive(
    st.none() | st.integers(2, 4) | st.booleans() | keys,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=12,
)
documents = st.dictionaries(keys, values, max_size=4)


@given(documents, documents)
def test_a_patch_turns_the_one_into_the_other(before, after):
    assert jsonpatch.apply_patch(before, patch_between(before, after)) == after
    assert patch_between(before, copy.deepcopy(before)) == []


def test_a_patch_names_only_what_changed():
    before = {"labels": {"a/b~": "1", "c": "2"}, "containers": [{"name": "x"}, {"name": "y"}], "gone": [1, 2]}
    after = {"labels": {"c": "2"}, "containers": [{"name": "x"}, {"name": "y", "tty": True}, {}], "gone": [2]}
    assert patch_between(before, after) == [
        {"op": "remove", "path": "/labels/a~1b~0"},
        {"op": "add", "path": "/containers/1/tty", "value": True},
        {"op": "add", "path": "/containers/2", "value": {}},
        {"op": "replace", "path": "/gone", "value": [2]},
    ]


@given(documents)
def test_no_edit_of_a_copy_reaches_the_original(document):
    def empty(value):
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                empty(inner)
            value.clear()

    untouched, copied = copy.deepcopy(document), editable(document)
    assert copied == document
    empty(copied)
    assert document == untouched


def test_what_a_python_caller_put_in_a_tuple_is_copied_too():
    document = {"containers": ({"name": "x"},)}
    editable(document)["containers"][0].clear()
    assert document == {"containers": ({"name": "x"},)}
