"""How often the eviction check asks after MPS."""

from unittest.mock import MagicMock

import pytest

from kubelet_plugin import evictions
from kubelet_plugin.mps.service import MpsState

UP = MpsState("first", {})
STOPPED_CONTAINER = MagicMock(is_running=lambda: False)


@pytest.mark.parametrize(
    ("state", "holdings", "looks"), [(UP, [], 2), (None, [], 10), (UP, [STOPPED_CONTAINER], 10)]
)
def test_mps_is_asked_less_often_only_while_it_is_up_and_unused(monkeypatch, state, holdings, looks):
    mps, bookings, clock = MagicMock(), MagicMock(holdings=lambda: holdings), MagicMock()
    mps.state.return_value = state
    monkeypatch.setattr(evictions, "time", clock)
    watcher = evictions.Evictions(MagicMock(), bookings, mps, MagicMock(), MagicMock(), restart=True)
    for second in range(10):
        clock.monotonic.return_value = second
        watcher.check()
    assert mps.state.call_count == looks
