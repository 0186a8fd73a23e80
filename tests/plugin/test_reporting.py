"""A prepared claim's status, as the plugin writes it in the background."""

import json

from dra_driver.names import DRIVER
from kubelet_plugin import events
from kubelet_plugin.events import Reporter
from kubelet_plugin.records import Record, Share
from tests.shared.api_server import ApiServer
from tests.simulator.rig import wait_until

SHARE = Share(
    request="gpu",
    pool="node/gpu-1",
    device="gpu-1",
    share_id=None,
    gpu="gpu-1",
    uuid="GPU-1",
    mode="time-slicing",
    memory=1 << 30,
    limit=1 << 30,
    enforcement="cgroup",
)
RECORD = Record(uid="u", namespace="team", name="claim", pods=(), shares=(SHARE,))
NIC = {"driver": "nic.example.com", "pool": "node", "device": "eth1"}


def claim(version, *devices):
    status = {"allocation": {}, "devices": list(devices)}
    return {"metadata": {"uid": "u", "resourceVersion": version}, "status": status}


def report(fetched, stored, *, behind=0):
    """The methods of the requests that were made, and the drivers in the status that was written."""
    written = []

    def answer(request):
        if request.command == "PATCH":
            patch = json.loads(request.body)
            if patch["metadata"]["resourceVersion"] != stored["metadata"]["resourceVersion"]:
                return 409, {"message": "the object has been modified"}
            written.append([device["driver"] for device in patch["status"]["devices"]])
        return 200, stored

    with ApiServer(answer) as server:
        reporter = Reporter(server.kube(), "node")
        for _ in range(behind):
            reporter.log_later(events.log, "earlier")
        reporter.describe_shares(RECORD, json.dumps(fetched).encode())
        reporter.start()
        wait_until(lambda: written)
        return [request.command for request in server.requests], written[0]


def test_a_claim_that_prepare_has_just_read_is_not_read_again():
    assert report(claim("1"), claim("1")) == (["PATCH"], [DRIVER])


def test_what_another_driver_has_written_since_is_kept_and_holds_up_no_other_report(monkeypatch):
    monkeypatch.setattr(events, "_PAUSES", (0,))  # One try, so the second write must be part of it.
    assert report(claim("1"), claim("2", NIC)) == (["PATCH", "GET", "PATCH"], [NIC["driver"], DRIVER])


def test_a_report_far_back_in_the_queue_keeps_no_copy_of_its_claim():
    assert report(claim("1"), claim("1"), behind=500) == (["GET", "PATCH"], [DRIVER])


def test_a_claim_whose_status_can_never_be_written_is_tried_once_and_holds_up_no_idle_report():
    def answer(request):
        refusal = {"message": "ResourceClaim claim is invalid: status.allocation: field is immutable"}
        return (422, refusal) if request.command == "PATCH" else (200, claim("1"))

    with ApiServer(answer) as server:
        reporter = Reporter(server.kube(), "node")
        for since in ("then", "now"):
            reporter.amend_shares(RECORD, "idle", {0: {"since": since}})
        assert [request.command for request in server.requests].count("PATCH") == 1
