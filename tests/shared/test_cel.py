"""The part of CEL that gpufrac evaluates, checked against Google's own implementation."""

import contextlib
import random
import re
from collections import Counter

import pytest
from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_strings
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.cel import MissingAttributeError, NotUnderstoodError, selects
from dra_driver.devices import read_slice
from dra_driver.names import DRIVER, Mode
from dra_driver.selector_terms import allows, leaves_out_reserved, means_another_driver, means_slots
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
        "cel.bind(unused, GPU.absent, true)",
        r'GPU.index % 2 == 1.0 || GPU.tier == "\"" || true',
        r'GPU.tier.matches(r"\d && \") || true',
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
        'GPU.tier.matches(".*.*.*b")',
        'GPU.?tier.orValue("") == ""',
        'SIZE.isLessThan(quantity("much"))',
        "GPU.absent || size(GPU.tier) == 7",
        "true // a comment",
        "GPU.index",
        'SIZE == quantity("83886079999.5")',
        'quantity("8Ei") == quantity("9Ei")',
        "cel.bind(gpu, GPU, [].all(gpu, gpu.absent))",
        "[1] == [true]",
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


SLICES = [
    gpu_slice("a", 0),
    gpu_slice("a", 1, tier="fast", productName="NVIDIA  L40S", reserved=True, offers=[Mode.WHOLE]),
    gpu_slice("a", 2, slots=4, computeMode="sm-sharing"),
    gpu_slice("a", 3, slots=2, tier="fast", resourceName="example.com/half"),
]
# Google's library has no quantities or versions, so the examples above hold those.
GRAMMAR = {
    "BOOL": [
        *("BOOL && BOOL", "BOOL || BOOL", "(BOOL) && (BOOL)", "!(BOOL)", "(BOOL) == (BOOL)", "TEST"),
        *("cel.bind(x, VALUE, BOOL)", "cel.bind(x, VALUE, x == VALUE || BOOL)", "cel.bind(g, GPU, BOOL)"),
    ],
    "TEST": [
        *("TEXT SIGN TEXT", "INT SIGN INT", "VALUE == VALUE", "TEXT in [TEXT, TEXT]", "INT in [INT, VALUE]"),
        *("has(g.NAME)", "!has(GPU.NAME)", "'NAME' in g", "GPU.FLAG", "!g.FLAG", "true", "false"),
        *("device.allowMultipleAllocations", "!device.allowMultipleAllocations", "device.driver SIGN TEXT"),
        *("TEXT.startsWith(TEXT)", "TEXT.endsWith('t')", "TEXT.contains(TEXT)", "TEXT.matches('^N.*S$|as')"),
        *("g.tier == TEXT", "g.slots SIGN INT", "[].all(g, g.absent)", "[1].exists(x, x == INT)"),
    ],
    "VALUE": ["TEXT", "INT", "g.FLAG"],
    "TEXT": [
        *("g.tier", "GPU.productName", "g['resourceName']", "g.computeMode", "g.productName.lowerAscii()"),
        *("'fast'", '"default"', "'NVIDIA  L40S'", "'example.com/half'", "'a || b'", r"'f\141st'", "''"),
    ],
    "INT": ["g.index", "GPU.slots", "0", "2", "4", "-1", "g.index % 2", "size(g.tier)", "dyn(2.0)", "0x4"],
    "SIGN": ["==", "!=", "<", "<=", ">", ">="],
    "NAME": ["slots", "fallback", "resourceName", "reserved", "tier", "uuid", "absent"],
    "FLAG": ["offersWhole", "offersSmSharing", "reserved", "fallback", "absent"],
    "GPU": [f'device.attributes["{DRIVER}"]'],
}


def generate(text, chance, depth=0):
    def expand(match):
        choices = ["TEST"] if match[0] == "BOOL" and depth >= chance.randint(0, 3) else GRAMMAR[match[0]]
        return generate(chance.choice(choices), chance, depth + 1)

    return re.sub("|".join(GRAMMAR), expand, text)


def as_the_scheduler_sees(device):
    attributes = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
    shareable = device.get("allowMultipleAllocations", False)
    return {"driver": DRIVER, "allowMultipleAllocations": shareable, "attributes": {DRIVER: attributes}}


def test_no_answer_contradicts_googles_and_no_gpu_that_it_selects_is_ruled_out():
    extensions = [ext_bindings.ExtBindings(), ext_strings.ExtStrings()]
    google = cel.NewEnv(variables={"device": cel.Type.DYN}, extensions=extensions)
    chance, seen = random.Random(1), Counter()
    for _ in range(1500):
        expression = generate("cel.bind(g, GPU, BOOL)", chance)
        try:
            program = google.compile(expression)
        except RuntimeError:  # The API server would refuse it.
            continue
        for resource_slice in SLICES:
            device, gpu = resource_slice["spec"]["devices"][0], read_slice(resource_slice)
            answer = program.eval(data={"device": as_the_scheduler_sees(device)})
            truth = answer.value() if answer.type() == cel.Type.BOOL else "fails"
            try:
                ours = selects(expression, device)
            except MissingAttributeError:
                ours = "fails"
            except NotUnderstoodError:
                ours = "unknown"
            assert ours in (truth, "unknown"), expression
            ruled_out = {
                "kind": not allows(expression, gpu),
                "driver": means_another_driver(expression),
                "slots": means_slots(expression) and not gpu.slots,
                "reserved": leaves_out_reserved(expression) and gpu.reserved,
            }
            assert truth is not True or not any(ruled_out.values()), (expression, ruled_out)
            seen.update([ours, *(why for why, is_out in ruled_out.items() if is_out)])
    # Neither passes by never answering.
    assert min(seen[each] for each in (True, False, "fails", "unknown", *ruled_out)) > 100, seen


@pytest.mark.parametrize(
    ("expression", "indices"),
    [
        ('gpu.tier in ["fast"]', [1, 3]),
        ('gpu.productName == "NVIDIA  L40S" || gpu.slots == 4', [1, 2]),
        ('gpu.computeMode == "idle" && gpu.resourceName == "example.com/half"', [3]),
        ('gpu.tier == "fast" && gpu.index % 2 == 0.5', [1, 3]),
        ('gpu.tier == "fast" || gpu.index == 7', [0, 1, 2, 3]),
        ("gpu.offersWhole ? false : false", [0, 1, 2, 3]),
    ],
)
def test_a_kind_of_gpu_is_ruled_out_by_what_is_known_of_it(expression, indices):
    selector = f'cel.bind(gpu, device.attributes["{DRIVER}"], {expression})'
    assert [gpu.index for gpu in map(read_slice, SLICES) if allows(selector, gpu)] == indices
