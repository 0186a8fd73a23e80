"""Who is idle, what the plugin says of that, and for how long the controller believes it."""

import json
from contextlib import suppress
from unittest.mock import Mock, create_autospec

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.cluster.snapshot import Share, assemble
from dra_driver.idleness import BELIEVED_SECONDS, Idleness, read_idleness
from dra_driver.kube import ApiError
from dra_driver.names import Mode
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.host import nvml
from kubelet_plugin.monitoring.idle import IdleClocks, who_computed
from kubelet_plugin.monitoring.idle_reports import IdleReports
from kubelet_plugin.monitoring.usage import Usage
from tests.observability.test_readings import GPU, store_claim

START = 1_800_000_000
SERVER = 99


@pytest.mark.parametrize(
    ("active", "apart", "expected"),
    [
        ([1], True, {"a": True, "b": False}),
        ([1], False, {"a": True}),
        ([1, SERVER], True, {"a": True}),
        ([SERVER], False, {}),
        ([], True, {}),
    ],
)
def test_a_tenant_of_a_busy_gpu_is_idle_only_if_all_use_is_anothers(active, apart, expected):
    assert who_computed(active, {"a": {1, 2}, "b": {3}}, can_tell_apart=apart) == expected


@pytest.mark.parametrize(
    ("by_process", "of_gpu", "is_known"),
    [({}, False, True), ({}, True, False), ({SERVER: 50}, True, False), ({}, nvml.NvmlError(3, "no"), False)],
)
def test_under_mps_only_an_idle_gpu_makes_a_client_idle(tmp_path, by_process, of_gpu, is_known):
    (tmp_path / "cgroup.events").write_text("populated 1\n")
    (tmp_path / "cgroup.procs").write_text("10\n")
    store_claim(tmp_path / "claims", "one", tmp_path)
    device = create_autospec(nvml.Device, instance=True)
    device.processes.return_value, device.sm_percent_by_process.return_value = {}, by_process
    device.was_busy.side_effect = [of_gpu]
    usage = Usage(
        "node", Mock(device=lambda _: device), Mock(), ClaimStore(tmp_path / "claims"), Mock(), Mock()
    )
    usage.sample(GPU)
    assert usage.idle.seconds(GPU, "one") == (0 if is_known else None)


class Node:
    """A plugin's clocks and reports on a clock of our own, and the claims' status that results."""

    def __init__(self, folder, names):
        self.folder, self.names, self.now = folder, names, START
        self.status, self.writes, self.refused = {}, 0, set()
        for name in names:
            store_claim(folder / "claims", name, folder)
        self.restart()

    def restart(self):
        self.clocks = IdleClocks(self.folder / "idle", lambda: self.now)
        bookings = ClaimStore(self.folder / "claims")
        self.reports = IdleReports(bookings, self.clocks, self.write, 60, lambda: self.now)

    def write(self, record, key, values):
        if record.uid in self.refused:
            raise ApiError(500, "refused")
        self.writes += 1
        self.status[record.uid] = {key: values.get(0)}

    def run(self, seconds, busy=(), unknown=()):
        for _ in range(seconds // 5):
            self.now += 5
            self.clocks.note(GPU, self.now, {n: n in busy for n in self.names if n not in unknown})
            with suppress(ApiError):
                self.reports.turn()

    def believed(self):
        shares = [
            Share(
                "ml", name, "gpu", (), "node", f"node/{GPU}", Mode.SM_SHARING, 1, idleness=read_idleness(data)
            )
            for name, data in self.status.items()
        ]
        assembled = (share for node in assemble([], [], shares) for share in node.gpus[0].shares)
        return {share.claim: since for share in assembled if (since := share.idle_since(self.now))}


def test_thirty_idle_shares_cost_one_write_a_minute_until_the_plugin_dies(tmp_path):
    node = Node(tmp_path, [f"c{number}" for number in range(30)])
    node.run(60)
    assert node.believed() == {}
    node.run(5)
    node.writes = 0
    node.run(600)
    assert (node.writes, node.believed()) == (10, dict.fromkeys(node.names, START + 5))
    node.now += BELIEVED_SECONDS + 1
    assert node.believed() == {}


@pytest.mark.parametrize("cause", ["busy", "unknown"])
def test_use_or_doubt_ends_idleness_at_once_and_starts_the_clock_again(tmp_path, cause):
    node = Node(tmp_path, ["a", "b"])
    node.run(100)
    node.run(5, **{cause: ["a"]})
    assert node.believed() == {"b": START + 5}
    node.run(130)
    assert node.believed()["a"] >= START + 105


@pytest.mark.parametrize(("gap", "since"), [(100, START + 5), (200, START + 305)])
def test_the_clock_survives_a_restart_but_not_an_outage(tmp_path, gap, since):
    node = Node(tmp_path, ["a"])
    node.run(100)
    node.now += gap
    node.restart()
    node.run(70)
    assert node.believed() == {"a": since}


def test_a_gpu_that_is_no_longer_read_has_nobody_idle(tmp_path):
    node = Node(tmp_path, ["a"])
    node.run(100)
    node.now += 25
    node.reports.turn()
    assert (node.believed(), node.clocks.seconds(GPU, "a")) == ({}, None)


def test_a_server_with_a_request_every_few_minutes_soon_costs_no_writes(tmp_path):
    node = Node(tmp_path, ["a"])
    for _ in range(10):
        node.writes = 0
        node.run(200)
        node.run(5, busy=["a"])
    assert node.writes == 0


NAMES = st.sets(st.sampled_from("abc"))


@given(st.lists(st.tuples(st.sampled_from([5, 70, 160]), NAMES, NAMES, st.booleans()), max_size=8))
def test_use_is_never_believed_idle_for_longer_than_a_confirmation_lasts(tmp_path_factory, steps):
    node, uses = Node(tmp_path_factory.mktemp("node"), "abc"), []
    for seconds, busy, node.refused, restarts in steps:
        if restarts:
            node.restart()
        uses += [(name, node.now + 5) for name in busy]
        node.run(5, busy=busy)
        node.run(seconds)
        believed = node.believed()
        for name, at in uses:
            if not node.refused or node.now - at > BELIEVED_SECONDS:
                assert believed.get(name, at) >= at


@pytest.mark.parametrize("report", [None, "yes", [1], {"since": "soon"}, {"since": 3, "confirmedAt": 4}])
def test_a_report_that_cannot_be_read_is_unknown(report):
    assert read_idleness({"idle": report}) is None


def test_a_report_from_a_clock_far_ahead_is_not_believed():
    report = read_idleness(json.loads(json.dumps({"idle": Idleness(1, START, "run").to_json()})))
    assert [report.holds_at(START - ahead) for ahead in (10, 1000)] == [True, False]
