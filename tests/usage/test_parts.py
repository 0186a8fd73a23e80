"""Prices, periods, and what a controller exports."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from controller.usage.sources import read_bookings, read_tenant
from controller.usage.tally import Tally
from dra_driver.devices import read_slice
from dra_driver.errors import GpufracError
from dra_driver.usage_series import LINGER_SECONDS
from gpufrac.usage.periods import Span, outside, parse_moment, recorded
from gpufrac.usage.prices import load_prices
from tests.cli.insight_samples import gpu_slice, held

A100, BIG_A100, A10 = "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A10"


def prices(tmp_path, text, encoding="utf-8"):
    (tmp_path / "prices.yaml").write_bytes(text.encode(encoding))
    return load_prices(tmp_path / "prices.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_closest_name_gives_the_price(tmp_path, encoding):
    text = 'Currency: usd \r\nperGpuHour:\r\n  a100: 2\r\n  A100 80GB: " 3.5"\r\n  NVIDIA-A10: 0\r\n'
    found = prices(tmp_path, text, encoding).of([A100, BIG_A100, A10])
    assert (found.currency, found.per_hour) == ("USD", {A100: 2, BIG_A100: 3.5, A10: 0})


def test_two_names_that_fit_as_well_are_refused(tmp_path):
    with pytest.raises(GpufracError, match="price its whole name"):
        prices(tmp_path, "{currency: USD, perGpuHour: {A100 SXM4: 2, A100 80GB: 3}}").of([BIG_A100])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not one list of prices"),
        ("H100: 3", "'H100' is unknown"),
        ("perGpuHour: {H100: 3}", "give currency"),
        ("{currency: $, perGpuHour: {}}", "give currency"),
        ("{currency: USD, perGpuHour: [3]}", "must list the models"),
        ("{currency: USD, perGpuHour: {NVIDIA: 3}}", "names no model"),
        *(
            (f"currency: USD\nperGpuHour:\n  H100: {price}", ":3: the price of H100")
            for price in ("", "-1", "$3", "3,50", ".nan", "inf", "[1]", "true")
        ),
    ],
)
def test_a_bad_price_list_is_refused(tmp_path, text, said):
    with pytest.raises(GpufracError, match=said):
        prices(tmp_path, text)


def test_moments():
    march = 1772323200
    texts = (" 2D ", "2026-03", "2026-03-01", "2026-03-01t00:00z", "2026-03-01 01:00+01:00")
    assert {parse_moment(text, march + 2 * 86400) for text in texts} == {march}
    for text in ("30", "yesterday", "2026-02-30", "03/01/2026", "9999w", "1M", "0001-01-01"):
        with pytest.raises(GpufracError, match="write it like 30d"):
            parse_moment(text, march)


@given(st.lists(st.tuples(st.integers(-5, 25), st.integers(1, 9))))
def test_what_is_outside_some_spans_is_all_that_they_leave(pieces):
    spans = [(start, start + length) for start, length in pieces]
    left = [second for span in outside(Span(0, 20), spans) for second in range(*span)]
    assert left == [second for second in range(20) if not any(a <= second < b for a, b in spans)]


def test_an_hour_that_the_rules_added_up_twice_or_never_is_left_to_the_scrapes():
    ends = [3600 * hour for hour in (1, 2, 3, 4, 4, 6, 7)]
    assert recorded(Span(10, 7 * 3600 - 1), ends) == [(3600, 3 * 3600), (5 * 3600, 6 * 3600)]


def test_an_hour_with_a_gap_is_left_to_the_scrapes_which_know_what_outlasted_it():
    ends, gap = [3600 * hour for hour in range(1, 6)], Span(3600 + 60, 3 * 3600)
    assert recorded(Span(0, 5 * 3600), ends, [gap]) == [(0, 3600), (3 * 3600, 5 * 3600)]


class Replica:
    def __init__(self):
        self.now = 100
        self.tally = Tally(lambda: self.now)
        self.tally.gpu_changed("", None, read_slice(gpu_slice("a", 0)))

    def values(self, name):
        families = text_string_to_metric_families(self.tally.text())
        return [
            sample.value for each in families if each.name == f"gpufrac_{name}" for sample in each.samples
        ]


def reserved_for(claim, *pods):
    consumers = [{"resource": "pods", "name": pod, "uid": pod} for pod in pods]
    return read_bookings(claim | {"status": claim["status"] | {"reservedFor": consumers}})


def test_a_claim_that_is_allocated_before_it_is_reserved_is_one_booking_of_its_pod():
    claim = held("a", 0, "20000Mi")
    claim["metadata"]["ownerReferences"] = [{"kind": "Pod", "name": "urgent", "uid": "urgent"}]
    assert reserved_for(claim) == reserved_for(claim, "urgent")


def test_a_shared_claim_is_booked_once_by_the_pod_that_has_had_it_longest():
    replica, claim, before = Replica(), held("a", 0, "20000Mi"), None
    for replica.now, pods in ((100, "a"), (110, "ab"), (130, "b")):
        replica.tally.claim_changed("", before, after := reserved_for(claim, *pods))
        before = after
    replica.now = 170
    times = [replica.values(f"share_{name}_time_seconds") for name in ("start", "end")]
    assert (times, replica.values("share_gpus")) == ([[100, 130], [130, 170]], [0.25, 0.25])
    assert len(replica.values("share_memory_bytes")) == 1
    replica.now = 131 + LINGER_SECONDS
    replica.tally.tick(0)
    assert replica.values("share_start_time_seconds") == [130]


def test_a_replica_that_cannot_watch_counts_no_further():
    replica, bookings = Replica(), reserved_for(held("a", 0, "20000Mi"), "a")
    replica.tally.claim_changed("", None, bookings)
    replica.tally.tick(0)
    replica.now = 200
    replica.tally.tick(blind_for=50)
    assert (replica.values("share_end_time_seconds"), replica.values("usage_watched_since_seconds")) == (
        [150],
        [],
    )
    replica.tally.claim_changed("", bookings, None)
    replica.tally.tick(0)
    assert replica.values("share_end_time_seconds") == [150]
    assert replica.values("usage_watched_since_seconds") == [200]


def test_a_claim_is_the_first_containers_that_uses_it():
    containers = [{"name": name, "resources": {"claims": [{"name": "gpu"}]}} for name in ("app", "other")]
    pod = {
        "metadata": {"labels": {"team": "red", "pod-template-hash": "abc"}},
        "spec": {"containers": [{"name": "proxy"}, *containers], "resourceClaims": [{"name": "gpu"}]},
        "status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "made"}]},
    }
    assert (read_tenant(pod).labels, read_tenant(pod).containers) == ({"team": "red"}, {"made": "app"})
    assert read_tenant({"metadata": {}, "spec": {"containers": [{"name": "plain"}]}}) is None


def test_a_mig_instance_is_charged_as_its_part_of_its_gpu_which_is_offered_once():
    tally = Replica()
    of_parent = {"slots": 1, "profile": "2g.20gb", "parentUUID": "GPU-parent", "parentMemoryMiB": 80000}
    for index in (1, 2):
        tally.tally.gpu_changed("", None, read_slice(gpu_slice("a", index, "20000Mi", **of_parent)))
    tally.tally.claim_changed("", None, reserved_for(held("a", 1, None, "whole"), "one"))
    assert (tally.values("share_gpus"), len(tally.values("offer_start_time_seconds"))) == ([0.25], 2)
