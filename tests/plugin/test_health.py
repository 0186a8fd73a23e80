import threading
from concurrent.futures import Future
from unittest.mock import MagicMock

import pytest

from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.host import nvml
from kubelet_plugin.publish.health import Health
from kubelet_plugin.rpc.service import DraService
from tests.plugin.builders import machine


def health_in(directory, reporter):
    hardware, bookings = MagicMock(machine=machine()), ClaimStore(directory / "claims")
    return Health(directory / "health.json", hardware, bookings, reporter, 1, lambda: None)


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        (["reset-required", "xid-79"], "xid-79"),
        (["xid-79", "reset-required", "xid-119"], "xid-79"),
        (["ecc", "xid-48"], "ecc"),
        (["reset-required", "ecc", "xid-48"], "ecc"),
        (["reset-required", "remapping"], "remapping"),
        (["reset-required", "unresponsive"], "reset-required"),
    ],
)
def test_a_fault_is_named_after_its_cause_whether_the_poll_or_the_event_comes_first(tmp_path, seen, cause):
    reporter = MagicMock()
    health = health_in(tmp_path, reporter)
    for code in seen:
        health._fall_sick("gpu-0", code, "")
    assert health.codes() == {"gpu-0": cause}
    assert reporter.tell_node.call_count == 1


def test_a_faults_first_event_brings_the_next_poll_forward_and_its_repeats_do_not(tmp_path):
    health, event = health_in(tmp_path, MagicMock()), MagicMock(kind=nvml.EVENT_XID, xid=79)
    health._handle("gpu-0", event)
    assert health._poll_due.is_set()
    health._poll_due.clear()
    health._handle("gpu-0", event)
    assert not health._poll_due.is_set()


@pytest.mark.parametrize(("uuid", "blamed"), [("GPU-1", "gpu-1"), ("", "gpu-0")])
def test_an_event_is_blamed_on_the_gpu_that_it_names(tmp_path, uuid, blamed):
    health = health_in(tmp_path, MagicMock())
    health._handle("gpu-0", nvml.Event(uuid, nvml.EVENT_XID, 79))
    assert health.codes() == {blamed: "xid-79"}


def test_a_stopping_plugin_ends_the_wait_of_the_kubelets_health_stream(tmp_path):
    health, node = health_in(tmp_path, MagicMock()), Future()
    node.set_result(MagicMock(health=health))
    stream = threading.Thread(target=health.wait_for_change, args=({}, 3600), daemon=True)
    stream.start()
    DraService(node).end_streams()
    stream.join(30)
    assert not stream.is_alive()
