import pytest

from dra_driver.errors import GpufracError
from dra_driver.resize_annotations import ANNOTATION, Ask, read_asks, write_asks
from dra_driver.sizes import GIB, MIB


def asks(text):
    return read_asks({"metadata": {"annotations": {ANNOTATION: text}}})


@pytest.mark.parametrize(
    "text",
    [
        '{"main": {"request": "24Gi", "limit": "32Gi"}}',
        '\ufeff{" Main ":\r\n {"Request": " 24 gib", "LIMIT": "32768mi"}}\r\n',
        write_asks({"main": Ask(24 * GIB, 32 * GIB)}),
    ],
)
def test_spellings(text):
    assert asks(text) == {"main": Ask(24 * GIB, 32 * GIB)}


def test_a_size_is_rounded_up_to_mib_and_an_empty_annotation_asks_nothing():
    assert (asks('{"a": {"limit": "1000M"}}'), asks(" ")) == ({"a": Ask(None, 954 * MIB)}, {})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("24Gi", "is not JSON like"),
        ('{"main": "24Gi"}', "is not JSON like"),
        ("[" * 4000, "is not JSON like"),
        ("{}" + " " * 5000 + "x", "longer than 4096"),
        ('{"main": {}}', "needs a request, a limit or both"),
        ('{"main": {"memory": "24Gi"}}', "no field 'memory'"),
        ('{"main": {"request": "8Gi", "limit": "4Gi"}}', "below the request of 8Gi"),
        *(
            (f'{{"main": {{"request": {size}}}}}', "write it like 24Gi")
            for size in ("24", '"24GB"', '"-1Gi"', '"0Gi"', '"99Ti"', "true", "[]")
        ),
    ],
)
def test_refusals(text, said):
    with pytest.raises(GpufracError, match=said):
        asks(text)
