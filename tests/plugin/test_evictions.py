"""How often the eviction check asks after MPS."""

import os
from unittest.mock import MagicMock

import pytest

from dra_driver.names import Mode
from kubelet_plugin.limits import reclaim
from kubelet_plugin.mps.control import Server
from kubelet_plugin.mps.service import MpsState
from kubelet_plugin.records import MpsAccess

UP = MpsState("first", {})
STOPPED_CONTAINER = MagicMock(is_running=lambda: False)


@pytest.mark.parametrize(
    ("state", "holdings", "looks"), [(UP, [], 2), (None, [], 10), (UP, [STOPPED_CONTAINER], 10)]
)
def test_mps_is_asked_less_often_only_while_it_is_up_and_unused(monkeypatch, state, holdings, looks):
    mps, bookings, clock = MagicMock(), MagicMock(holdings=lambda: holdings), MagicMock()
    mps.state.return_value = state
    monkeypatch.setattr(reclaim, "time", clock)
    watcher = reclaim.ReclaimMonitor(MagicMock(), bookings, mps, MagicMock(), MagicMock(), restart=True)
    for second in range(10):
        clock.monotonic.return_value = second
        watcher.check()
    assert mps.state.call_count == looks


NO_PROCESS = 2**22 + 1


@pytest.mark.parametrize(
    ("pid", "instance", "xids", "questions"),
    [
        (os.getpid(), "first/{pid}", {}, 2),
        (os.getpid(), "first/{pid}", {"gpu-0": 0}, 11),
        (os.getpid(), "first/1", {}, 20),
        (NO_PROCESS, "first/{pid}", {}, 20),
    ],
    ids=["all well", "after an Xid", "another server", "server gone"],
)
def test_the_daemon_is_seldom_asked_about_servers_unless_in_doubt(
    monkeypatch, pid, instance, xids, questions
):
    share = MagicMock(mode=Mode.SM_SHARING, mps=MpsAccess(directory=""))
    holding = MagicMock(shares=[share], mps_share=share, may_borrow=False, gpus=set())
    holding.container.mps_instance = instance.format(pid=pid)
    mps, clock = MagicMock(), MagicMock()
    mps.state.side_effect = lambda with_servers: (
        MpsState("first", {"": Server(pid, "active")}) if with_servers else UP
    )
    monkeypatch.setattr(reclaim, "time", clock)
    monkeypatch.setattr(reclaim.cgroups, "processes", lambda _: set())
    bookings, health = MagicMock(holdings=lambda: [holding]), MagicMock(application_faults=xids)
    watcher = reclaim.ReclaimMonitor(MagicMock(), bookings, mps, health, MagicMock(), restart=True)
    for second in range(20):
        clock.monotonic.return_value = second
        watcher.check()
    assert sum(call.kwargs["with_servers"] for call in mps.state.call_args_list) == questions
