"""How `status` and `top` draw what they know, and what they do not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.cluster.snapshot import read_shares
from dra_driver.sizes import GIB, MIB, parse_quantity
from dra_driver.wording import short_size
from gpufrac.cluster.usage import combine, read_metrics
from gpufrac.output.status import bar_cells, draw_status, status_json
from gpufrac.output.top import draw_top
from tests.cli.insight_samples import gpu_slice, held, node, snapshot, text

LONG = "a-deployment-with-a-name-that-goes-on-and-on-and-on-7d9f8b6c5d-x2x9q"
SLICES = [
    gpu_slice("a", 0),
    gpu_slice("a", 1, shares=1),
    gpu_slice("a", 2, fault="reset-required"),
    gpu_slice("a", 3, "10Gi", slots=4),
    gpu_slice("a", 4),
]
CLAIMS = [
    held("a", 0, "10Gi", pod=LONG, memoryLimit="20Gi"),
    held("a", 0, "30Gi", pod="theirs", namespace="other"),
    held("a", 1, "1Gi", "sm-sharing"),
    held("a", 3, None),
    held("a", 4, "80000Mi", "whole", pod="trainer"),
]
METRICS = f"""\
gpufrac_gpu_info{{gpu="0",device="gpu-0"}} 1.0
gpufrac_gpu_info{{gpu="4",device="gpu-4"}} 1.0
gpufrac_gpu_memory_used_bytes{{gpu="4"}} {3 * GIB}
gpufrac_container_memory_request_bytes{{gpu="0",namespace="team",pod="{LONG}",container="app"}} 1.0737419e10
gpufrac_container_memory_peak_bytes{{gpu="0",namespace="team",pod="{LONG}",container="app"}} {2000 * MIB}
gpufrac_container_memory_used_bytes{{gpu="0",namespace="team",pod="{LONG}",container="app"}} NaN
"""


def drawn(cluster, namespace=None):
    return text(draw_status(cluster, namespace, 80, ascii_only=True))


def test_the_largest_fit_heeds_memory_shares_health_slots_and_mode():
    found = status_json(snapshot(SLICES, CLAIMS), None)
    assert [gpu["largestFitBytes"] for gpu in found["nodes"][0]["gpus"]] == [39040 * MIB, 0, 0, 30 * GIB, 0]
    assert found["largestFitBytes"] == {"time-slicing": 39040 * MIB, "sm-sharing": 0}
    cordoned = snapshot(SLICES, CLAIMS, [node("a", unschedulable=True)])
    assert set(status_json(cordoned, None)["largestFitBytes"].values()) == {0}


def test_status_fits_80_columns_and_names_one_namespace_on_request():
    cluster = snapshot(SLICES, CLAIMS)
    assert max(map(len, drawn(cluster).splitlines())) <= 80
    assert "x2x9q  10Gi, up to 20Gi" in drawn(cluster)
    assert drawn(cluster).isascii()
    assert set(drawn(cluster, "team").splitlines()) ^ set(drawn(cluster).splitlines()) == {
        "     # other/theirs  30Gi"
    }


def test_what_others_may_hold_is_not_shown_as_free():
    cluster = snapshot(SLICES[:1], CLAIMS[:1], sees_all_claims=False, unseen=("claims",))
    assert drawn(cluster).splitlines()[2].split()[-3:] == ["?/78.1Gi", "?", "ok"]
    assert drawn(cluster).endswith("Could not see: claims")
    assert status_json(cluster, None)["nodes"][0]["gpus"][0]["largestFitBytes"] is None


def test_a_slice_of_another_version_hides_nothing_else():
    strange = gpu_slice("a", 1, computeMode="quantum")
    gpus = status_json(snapshot([SLICES[0], strange]), None)["nodes"][0]["gpus"]
    assert [gpu["health"] for gpu in gpus] == ["ok", None]


@given(st.lists(st.integers(1, 100), max_size=48), st.integers(0, 500), st.integers(8, 40))
def test_a_bar_is_full_or_empty_only_when_the_gpu_is(sizes, free, width):
    cells = bar_cells(sizes, max(1, sum(sizes) + free), width)
    assert sum(cells) <= width
    assert (sum(cells) == width, sum(cells) == 0) == (bool(sizes) and not free, not sizes)
    assert min(cells, default=1) >= (len(sizes) < width)


@given(st.integers(0, 300 * GIB))
def test_a_rounded_size_can_be_asked_for(size):
    assert parse_quantity(short_size(size)) <= size <= parse_quantity(short_size(size, up=True))


@pytest.mark.parametrize("width", [80, 200])
def test_top_shows_an_unknown_reading_as_unknown(width):
    shares = [share for claim in (CLAIMS[0], CLAIMS[4]) for share in read_shares(claim)]
    uses = combine(shares, {"a": read_metrics("a", METRICS)})
    lines = text(draw_top(uses, (), width, everywhere=True)).splitlines()
    assert [line.split()[-8:] for line in lines] == [
        ["GPU", "REQUEST", "LIMIT", "USED", "PEAK", "SM", "IDLE", "SUGGESTED"],
        ["0", "10Gi", "?", "?", "1.9Gi", "?", "?", "2.3Gi"],
        ["4", "78.1Gi", "78.1Gi", "3Gi", "?", "?", "?", "?"],
    ]
    assert uses[0].suggested == 2300 * MIB
    assert max(map(len, lines)) <= width
