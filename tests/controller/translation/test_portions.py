"""Which GPU sizes a portion is taken of."""

import pytest

from controller.translation.claims.fleet import Fleet, parse_declared_size
from controller.translation.model import TranslationError, UnknownSizeError
from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from tests.controller.translation.samples import H100, L40S, MIXED, QUEUE, admit, granted, node, pod

QUARTER = {"gpu-fraction": "0.25"}


def amounts(translated):
    (request,) = translated.templates[0].claim_spec["devices"]["requests"]
    choices = request.get("firstAvailable") or [request["exactly"]]
    assert ("exactly" in request) == (len(choices) == 1)
    return [choice["capacity"]["requests"]["memory"] for choice in choices]


def affinity(*terms):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
    return {"affinity": {"nodeAffinity": required}}


def term(key, operator, *values, of="matchExpressions"):
    return {of: [{"key": key, "operator": operator, "values": list(values)}]}


def test_each_size_gives_its_own_portion_and_a_size_that_joins_later_gives_none():
    mixed = admit(pod(QUARTER), MIXED)
    assert [granted(mixed, size)["app"]["requestMiB"] for size in (44000, 80000)] == [11000, 20000]
    plain = admit(pod(QUARTER))
    assert amounts(plain) == ["20000Mi"]
    assert [granted(plain, size)["app"] for size in (44000, 79900, 81700, 140000)] == [None] * 4


def test_sizes_within_two_percent_count_as_the_smallest_and_share_its_template():
    close = admit(pod(QUARTER), Fleet([node("a", 81600, 80000, 80100)]))
    assert close.templates == admit(pod(QUARTER)).templates
    assert amounts(admit(pod(QUARTER), Fleet([node("a", 80000, 81700)]))) == ["20000Mi", "20425Mi"]


def test_the_closest_sizes_merge_when_there_are_more_than_eight():
    sizes = [1000 * 2**power for power in range(8)] + [4400]
    assert amounts(admit(pod(QUARTER), Fleet([node("a", *sizes)]))) == [f"{250 * 2**n}Mi" for n in range(8)]


@pytest.mark.parametrize(
    "kind",
    [
        {"slots": 4},
        {"reserved": True},
        {"resource_name": "nvidia.com/gpu-light"},
        {"offers": frozenset({Mode.SM_SHARING})},
    ],
)
def test_a_gpu_that_would_not_take_the_claim_is_no_size(kind):
    assert amounts(admit(pod(QUARTER), Fleet([H100, node("other", 44000, **kind)]))) == ["20000Mi"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"nodeSelector": {"pool": "l40s"}}, ["11000Mi"]),
        ({"nodeName": "h100"}, ["20000Mi"]),
        (affinity(term("pool", "NotIn", "l40s")), ["5000Mi", "20000Mi"]),
        (affinity(term("pool", "In", "l40s"), term("year", "Exists")), ["5000Mi", "11000Mi"]),
        (affinity(term("year", "DoesNotExist")), ["11000Mi", "20000Mi"]),
        (affinity(term("year", "Gt", "2020"), term("pool", "Lt", "5"), {}), ["5000Mi"]),
        (affinity(term("metadata.name", "In", "h100", of="matchFields")), ["20000Mi"]),
        (affinity(term("pool", "NotIn", "h100")) | {"nodeSelector": {"year": "2023"}}, ["5000Mi"]),
        ({"nodeSelector": {"pool": "not-there-yet"}}, ["5000Mi", "11000Mi", "20000Mi"]),
    ],
)
def test_selectors_and_affinity_narrow_the_sizes(spec, expected):
    fleet = Fleet([H100, L40S, node("l4", 20000, labels={"year": "2023"})])
    assert amounts(admit(pod(QUARTER, **spec), fleet)) == expected


def test_a_declared_size_is_ruled_out_only_by_the_labels_that_it_has():
    fleet = Fleet([H100], [parse_declared_size("140000Mi, pool=h200")])
    selectors = [{}, {"pool": "h100"}, {"pool": "h200", "zone": "a"}]
    assert [amounts(admit(pod(QUARTER, nodeSelector=each), fleet)) for each in selectors] == [
        ["20000Mi", "35000Mi"],
        ["20000Mi"],
        ["35000Mi"],
    ]
    for text in ("80000", "80GB", "80Gi,pool"):
        with pytest.raises(GpufracError, match="like"):
            parse_declared_size(text)


def test_with_no_known_size_a_portion_is_refused_and_a_size_is_not():
    with pytest.raises(UnknownSizeError, match="--gpu-memory"):
        admit(pod(QUARTER), Fleet())
    assert amounts(admit(pod({"gpu-memory": "1024"}), Fleet())) == ["1Gi"]


def test_kueue_gets_a_plain_request_or_a_refusal():
    queued = pod(QUARTER)
    queued["metadata"]["labels"] = QUEUE
    with pytest.raises(TranslationError, match=r"\(44000Mi, 80000Mi\).*Kueue.*nodeSelector"):
        admit(queued, MIXED)
    queued["spec"]["nodeSelector"] = {"pool": "l40s"}
    assert amounts(admit(queued, MIXED)) == ["11000Mi"]
