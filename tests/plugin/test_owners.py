"""A share's use, as its claim's owner is told of it."""

from itertools import pairwise
from types import SimpleNamespace

from dra_driver.names import Mode
from dra_driver.sizes import GIB, MIB
from kubelet_plugin.monitoring.owners import Owners
from kubelet_plugin.monitoring.usage import Sample
from tests.plugin.test_reporting import RECORD, SHARE


def written(samples):
    """For a whole GPU that is read every 5 s: the time of each write, with the use and the peak in MiB."""
    record = RECORD.model_copy(update={"shares": (SHARE.model_copy(update={"mode": Mode.WHOLE}),)})
    offer = SimpleNamespace(capacity=GIB, gpu=SimpleNamespace(description=SimpleNamespace(index=0)))
    bookings = SimpleNamespace(
        get=lambda uid: record, records_on=lambda gpu: [record], holdings=lambda gpu: []
    )
    usage = SimpleNamespace(bookings=bookings, inventory=SimpleNamespace(offers={SHARE.gpu: offer}))
    writes, now = [], 0

    def describe_shares(record, more):
        writes.append((now, more[0]["use"]["usedBytes"] // MIB, more[0]["use"]["peakBytes"] // MIB))

    owners = Owners(usage, SimpleNamespace(describe_shares=describe_shares), lambda: now)
    for used, busy in samples:
        usage.of_gpu = {SHARE.gpu: Sample(used * MIB, used * MIB, busy)}.get
        owners.tell(SHARE.gpu)
        now += 5
    return writes


def test_steady_use_is_written_once_and_a_change_soon():
    assert written([(500, 0), (505, 0)] * 100) == [(0, 500, 500)]
    assert written([(0, 0), (900, 0), (100, 0)]) == [(0, 0, 0), (5, 900, 900), (10, 100, 900)]


def test_restless_use_is_written_at_a_bounded_rate():
    times = [at for at, *_ in written([(100 + turn * 37 % 800, 0) for turn in range(120)])]
    assert [later - earlier for earlier, later in pairwise(times)][-5:] == [60] * 5
    assert [at for at, *_ in written([(500, turn * 13 % 100) for turn in range(120)])] == [0, 300]
