from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.names import object_name, pool_name
from dra_driver.sizes import GIB, MIB, format_size, parse_decimal, parse_quantity, portion_of, round_up_to_mib


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("40Gi", 40 * GIB),
        (" 1500Mi\r\n", 1500 * MIB),
        ("1.5Gi", 1536 * MIB),
        ("1000M", 10**9),
        ("1e3", 1000),
        ("1E", 10**18),
        ("1Ei", 2**60),
        ("500m", 1),
        ("-1Ki", -1024),
    ],
)
def test_quantities(text, size):
    assert parse_quantity(text) == size


@pytest.mark.parametrize(
    "text", ["", "6GB", "4gi", "Gi", "1e3Gi", "NaN", "1e9999999", "1" * 100, "٤Gi", "1_0Gi"]
)
def test_what_is_not_a_quantity_is_refused_with_the_right_form(text):
    with pytest.raises(ValueError, match="like 40Gi"):
        parse_quantity(text)


def test_portions_are_exact_where_floating_point_is_not():
    assert int(0.29 * 100) == 28
    assert portion_of(parse_decimal("0.29"), 100 * MIB) == 29 * MIB
    assert round_up_to_mib(parse_quantity("1000M")) == 954 * MIB


@given(st.integers(0, 2**63))
def test_a_formatted_size_reads_back(size):
    assert parse_quantity(format_size(size)) == size


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=48), st.integers(1, 200_000))
def test_portions_that_add_up_to_one_fit(weights, mebibytes):
    portions = [Fraction(weight, sum(weights)) for weight in weights]
    assert sum(portion_of(portion, mebibytes * MIB) for portion in portions) <= mebibytes * MIB


@given(st.text("0123456789.+-eEKMGimk \n", max_size=12) | st.text())
def test_any_text_is_read_or_refused(text):
    with suppress(ValueError):
        assert isinstance(parse_quantity(text), int)
    with suppress(ValueError):
        assert isinstance(parse_decimal(text), Fraction)


def test_the_longest_node_names_give_valid_and_distinct_names():
    first, second = ("n" * 252 + last for last in "ab")
    assert len(pool_name(first, "gpu-1a2b3c4d")) == len(object_name(first, "modes")) == 253
    assert pool_name(first, "gpu-1a2b3c4d") != pool_name(second, "gpu-1a2b3c4d")
