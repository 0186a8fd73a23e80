from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.fraction_config import ConfigError, FractionConfig, combine, parse_config
from dra_driver.names import CONFIG_API_VERSION, Mode
from dra_driver.sizes import GIB


def parse(**fields):
    return parse_config({"apiVersion": CONFIG_API_VERSION, "kind": "FractionConfig", **fields})


def test_values_as_people_write_them_equal_clean_ones():
    clean = parse(computeMode="sm-sharing", portionLimit="0.8", computePercent=50)
    assert parse(computeMode=" SM-Sharing\n", portionLimit=0.8, computePercent="50") == clean
    assert clean.limit_on(100 * GIB) == 80 * GIB


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "GpuConfig"}, "kind: FractionConfig"),
        ({"memory_limit": "1Gi"}, "did you mean memoryLimit"),
        ({"colour": 1}, "its fields are computeMode, memoryLimit"),
        ({"memoryLimit": "60GB"}, "memoryLimit: '60GB' is not a quantity"),
        ({"memoryLimit": "0"}, "above zero"),
        ({"portionLimit": "1.5"}, "at most 1"),
        ({"memoryLimit": "1Gi", "portionLimit": "0.5"}, "keep one"),
        ({"computePercent": 0}, "from 1 to 100"),
        ({"computePercent": True}, "from 1 to 100"),
        ({"computePercent": 50.5}, "from 1 to 100"),
        ({"computeMode": "mps"}, "time-slicing or sm-sharing"),
    ],
)
def test_mistakes_are_named(fields, message):
    with pytest.raises(ConfigError, match=message):
        parse(**fields)


def test_later_entries_win_and_a_claim_lowers_but_never_raises_what_its_class_sets():
    from_class = [parse(computeMode="sm-sharing", computePercent=50, memoryLimit="20Gi")]
    lower = combine(from_class, [parse(portionLimit="0.01"), parse(memoryLimit="10Gi", computePercent=25)])
    higher = combine(from_class, [parse(portionLimit="0.9", computePercent=100)])
    assert (lower.mode, lower.compute_percent, lower.limit_on(80 * GIB)) == (Mode.SM_SHARING, 25, 10 * GIB)
    assert (higher.compute_percent, higher.limit_on(80 * GIB)) == (50, 20 * GIB)


@pytest.mark.parametrize(
    ("mode", "fields", "message"),
    [
        ("time-slicing", {"computeMode": "sm-sharing"}, "contradicts the class"),
        ("time-slicing", {"computeMode": "whole"}, "contradicts the class"),
        ("time-slicing", {"computePercent": 10}, "use the class fraction-sm-sharing"),
        ("whole", {"memoryLimit": "1Gi"}, "no memory limit"),
    ],
)
def test_a_claim_cannot_contradict_its_class(mode, fields, message):
    with pytest.raises(ConfigError, match=message):
        combine([parse(computeMode=mode)], [parse(**fields)])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4
)


@given(
    st.dictionaries(st.sampled_from(["computeMode", "memoryLimit", "portionLimit", "computePercent"]), JSON)
)
def test_any_values_are_read_or_refused(fields):
    with suppress(ConfigError):
        assert isinstance(parse(**fields), FractionConfig)
