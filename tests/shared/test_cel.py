"""The part of CEL that `explain` evaluates."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.cel import MissingAttributeError, NotUnderstoodError, selects
from tests.cli.insight_samples import gpu_slice

(DEVICE,) = gpu_slice("a", 3)["spec"]["devices"]
DEVICE["attributes"] |= {
    "driverVersion": {"version": "615.9.0"},
    "resource.kubernetes.io/pcieRoot": {"string": "pci0"},
}


def evaluate(expression):
    spelled = expression.replace("GPU", 'device.attributes["fractions.dra.internal"]')
    return selects(spelled.replace("SIZE", 'device.capacity["fractions.dra.internal"].memory'), DEVICE)


@pytest.mark.parametrize(
    "expression",
    [
        "GPU.index in [1, 3] && GPU.index >= 3 && GPU.index != -3",
        "cel.bind(not, GPU,\n not.offersWhole && !has(not.resourceName))",
        "true || false && false",
        "!false == true",
        "GPU.tier != 'a && b || !c'",
        'SIZE.compareTo(quantity("78.125Gi")) == 0 && SIZE.isLessThan(quantity("84G"))',
        'GPU.driverVersion.isLessThan(semver("615.10.0"))',
        'GPU.productName.lowerAscii().matches("^nvidia.*h100")',
        'device.attributes["resource.kubernetes.io"].pcieRoot.startsWith("pci")',
        '!has(device.attributes["other.example"].model) && "uuid" in GPU',
        "GPU.absent || true",
        "size(GPU.tier) == 7 || device.allowMultipleAllocations",
    ],
)
def test_what_holds_and_its_opposite(expression):
    assert evaluate(expression) is True
    assert evaluate(f"!({expression})") is False


@pytest.mark.parametrize(
    "expression",
    [
        "GPU.index % 2 == 1",
        "GPU.index == 3 ? true : false",
        "GPU.index == 3.0",
        "1 < 2 == true",
        r'GPU.tier == "d\145fault"',
        'GPU.tier.matches("(a+)+$")',
        'GPU.?tier.orValue("") == ""',
        'SIZE.isLessThan(quantity("much"))',
        "GPU.absent || size(GPU.tier) == 7",
        "true // a comment",
        "GPU.index",
        "(" * 190 + "[" * 100,
        "!" * 10_000 + "true",
    ],
    ids=lambda expression: expression[:40],
)
def test_the_rest_is_never_guessed(expression):
    with pytest.raises(NotUnderstoodError):
        evaluate(expression)


def test_a_missing_attribute_is_named():
    with pytest.raises(MissingAttributeError, match="model"):
        evaluate("true && GPU.model == 'x'")


WORDS = "GPU SIZE . index tier ( ) [ ] , ! - && || == < in 1 'a' true has cel.bind quantity compareTo"


@given(st.lists(st.sampled_from(WORDS.split()), max_size=8).map(" ".join) | st.text(max_size=20))
def test_any_text_gets_an_answer_or_an_admission(expression):
    with contextlib.suppress(NotUnderstoodError, MissingAttributeError):
        assert evaluate(expression) in (True, False)
