from unittest.mock import MagicMock

import pytest

from kubelet_plugin.bookings import Bookings
from kubelet_plugin.health import Health
from tests.plugin.builders import machine


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        (["reset-required", "xid-79"], "xid-79"),
        (["xid-79", "reset-required", "xid-119"], "xid-79"),
        (["ecc", "xid-48"], "ecc"),
    ],
)
def test_a_fault_is_named_after_its_cause_whether_the_poll_or_the_event_comes_first(tmp_path, seen, cause):
    hardware, reporter = MagicMock(machine=machine()), MagicMock()
    health = Health(
        tmp_path / "health.json", hardware, Bookings(tmp_path / "claims"), reporter, 1, lambda: None
    )
    for code in seen:
        health._fall_sick("gpu-0", code, "")
    assert health.codes() == {"gpu-0": cause}
    assert reporter.tell_node.call_count == 1
