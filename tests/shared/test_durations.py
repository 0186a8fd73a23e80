import random

import pytest

from dra_driver.durations import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        (" 2H\r\n", 7200),
        ("1.5 hours", 5400),
        ("1 day 2 hrs", 93_600),
        ("45 Min", 2700),
        ("2w", 1_209_600),
        ("0s", 0),
    ],
)
def test_durations_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "2", "never", "-1h", "1h30", "500ms", "1 month", "1e3s", "1s" * 100_000]
)
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="write it like 90s"):
        parse_duration(text)


def test_a_formatted_duration_reads_back_as_the_same_or_a_little_less():
    assert [format_duration(each) for each in (0, 59.9, 3601, 5400, 100_000)] == [
        "0s",
        "59s",
        "1h",
        "1h30m",
        "1d3h",
    ]
    pick = random.Random(1)
    for seconds in (int(10 ** pick.uniform(0, 8)) for _ in range(500)):
        assert 0.95 * seconds <= parse_duration(format_duration(seconds)) <= seconds
