"""Sizes have one grammar wherever people write them, and what 0.1.0 accepted keeps its meaning."""

import json
from fractions import Fraction
from pathlib import Path

import pytest

from controller.translation.requests.values import Annotation
from dra_driver.charges import BUDGET_ANNOTATION, read_budget
from dra_driver.cluster.teams import Demands, assemble_teams
from dra_driver.errors import GpufracError
from dra_driver.fraction_config import parse_config
from dra_driver.names import CONFIG_API_VERSION, CONFIG_KIND
from dra_driver.policy import parse_policy
from dra_driver.sizes import MIB
from gpufrac.output.teams import describe_teams


def namespace(text):
    return {"metadata": {"name": "team", "annotations": {BUDGET_ANNOTATION: text}}}


def budget(text):
    if (found := read_budget(namespace(text))).problem:
        raise GpufracError(found.problem)
    return found.memory


def headroom(text):
    policy = {"apiVersion": CONFIG_API_VERSION, "kind": "SharingPolicy", "rules": [{"headroom": text}]}
    (rule,) = parse_policy(json.dumps(policy), name="policy").rules
    return rule.setting("headroom").value


def memory_limit(text):
    return parse_config(
        {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, "memoryLimit": text}
    ).memory_limit


PLACES = {
    "budget": budget,
    "headroom": headroom,
    "memoryLimit": memory_limit,
    "annotation": lambda text: Annotation("key", text).size(),
    "gpu-memory": lambda text: Annotation("key", text).size_in_mib(),
}


def mebibytes(text):
    """What each of PLACES makes of it; None where it is refused."""
    found = []
    for read in PLACES.values():
        try:
            found.append(Fraction(read(text), MIB))
        except GpufracError:
            found.append(None)
    return found


def released():
    """`mebibytes` of each spelling, as release 0.1.0 gave it."""
    return json.loads((Path(__file__).parents[1] / "fixtures/size-spellings.json").read_text())


def test_what_was_accepted_keeps_its_value():
    assert len(released()) > 300
    for text, before in released().items():
        now = mebibytes(text)
        assert all(old in (None, new) for old, new in zip(before, now, strict=True)), (text, before, now)


def test_a_size_with_a_unit_that_one_place_accepted_is_accepted_in_all():
    sound = {
        text: before[0]
        for text, before in released().items()
        if 1 <= (before[0] or 0) < 2**20 and text.strip()[-1] in "iIbBkMGT"
    }
    assert len(sound) > 50
    for text, size in sound.items():
        # A budget rounds down, so that it is never more than was granted.
        assert mebibytes(text) in ([size] * 5, [size] + [size + 1] * 4), text


@pytest.mark.parametrize("text", ["6GB", "6g", "6 gigs", "6,5Gi", "6GiBB", "Gi", ""])
def test_what_could_mean_two_things_or_nothing_is_refused_in_all(text):
    assert set(mebibytes(text)) == {None}


def test_a_bare_number_keeps_both_its_meanings_and_status_warns_of_it():
    assert mebibytes("2097152") == [2, 2, 2, None, 2097152]

    def shown(text):
        return " ".join(describe_teams(assemble_teams([namespace(text)], [], [], Demands()), None))

    assert "for MiB, write 2097152Mi" in shown("2097152")
    assert shown("2097152Mi") == shown(str(2097152 * MIB))
