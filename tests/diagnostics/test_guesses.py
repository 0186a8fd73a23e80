"""How each guess is read from a trial, and what the machine's verdict rests on."""

from dataclasses import replace

import pytest

from dra_driver.sizes import GIB
from gpufrac.doctor.findings import Finding, Status, Unreadable
from gpufrac.nodecheck import startup
from gpufrac.nodecheck.guess_trials import (
    EntriesTrial,
    EveryGpuTrial,
    PidsTrial,
    ProtocolTrial,
    Queries,
    SmiTrial,
)
from gpufrac.nodecheck.guesses import GUESSES, Outcome, settle
from gpufrac.nodecheck.judging import Verdict, verdict_of
from gpufrac.selftest.bench import Answer
from gpufrac.selftest.limit_trials import LIMIT, CallsTrial, Fill, ViewTrial
from gpufrac.selftest.mps_trials import Borrower, CommandsTrial, LossTrial, ReclaimTrial
from gpufrac.selftest.mps_trials import Outcome as CommandOutcome
from kubelet_plugin.devices.discovery import probe_limits
from kubelet_plugin.host.nvml import Limits
from kubelet_plugin.settings import Settings

BY_NAME = {guess.name: guess for guess in GUESSES}
SET, DONE = Limits(0, LIMIT), Answer(0, "", "")
YOUNGER_EVICTED = ReclaimTrial(
    0, Fill(GIB, 0), 1, [Borrower(GIB, 0, False, True), Borrower(GIB, 810, False, False)]
)
GPU = Queries(0, 0, 0, 0, loader_finds_cuda=False, processes_listed=0, compute_capability=(9, 0))
# A driver that differs from the simulator wherever it can.
OTHER_DRIVER = {
    "limit-calls": CallsTrial(SET, SET, Limits(0, LIMIT + 1), SET, 3, 3, 2, 999, 6, 17),
    "entries": EntriesTrial(never_set=6, inherited=None, on_plain_directory=2),
    "mig": 0,
    "view": ViewTrial(LIMIT, LIMIT, LIMIT - GIB // 2, LIMIT, GIB // 2, LIMIT),
    "queries": [GPU],
    "pids": PidsTrial(outside=1, inside=1),
    "smi": SmiTrial(
        "NVIDIA L4", ["| 0 NVIDIA L4 Off |", "| 0MiB / 23034MiB |"], Answer(0, "Timeslice : Default", "")
    ),
    "mps-help": Answer(0, "usage", ""),
    "mps-help-v3": Answer(0, "--protocol\nserver create NAME", ""),
    "mps-protocol": ProtocolTrial(
        statuses=["ACTIVE"],
        mistakes={"server delete absent": Answer(1, "", "no"), "server create selftest": DONE},
        without_protocol=DONE,
        namespaces=Answer(0, "own,selftest,Ready,,,\n", ""),
        clients=Answer(0, "selftest,10,0,own,python\n", ""),
        sharing_pid=10,
        own_context_pid=11,
        server_over_directory=DONE,
        namespace_over_directory=DONE,
        directory_was_replaced=False,
        row_with_comma="twice,0,12,Ready,/pipe,GPU-a,GPU-a",
        as_another_user=Answer(1, "", "not permitted"),
    ),
    "mps-stale-socket": True,
    "mps-stale-socket-v3": True,
    "mps-every-gpu": EveryGpuTrial(gpus=2, opened=1),
    "mps-commands": CommandsTrial({}, {"server list": CommandOutcome(0, "")}),
    "mps-loss": LossTrial(0, "no answer in 10 s", 999, 806, False, True, True),
    **{f"reclaim/{each}": YOUNGER_EVICTED for each in ("time-slicing", "no-mps", "no-limit", "orphans")},
}


def test_each_guess_with_a_trial_can_be_refuted():
    outcomes = {each.name: settle(each, OTHER_DRIVER, each.backend).outcome for each in GUESSES if each.read}
    # That no cgroup inherited an entry may only mean that the kernel reused no address.
    assert outcomes == dict.fromkeys(outcomes, Outcome.REFUTED) | {"limit-inherited": Outcome.NOT_TESTABLE}


@pytest.mark.parametrize(
    ("name", "observed", "why"),
    [
        ("limit-cleared", Unreadable("it needs root"), "it needs root"),
        ("limit-below-use-dmem", OTHER_DRIVER["limit-calls"], "in misc"),
        ("limit-never-set", EntriesTrial(None, None, 17), "may have inherited"),
        ("cuda-version", [replace(GPU, loader_finds_cuda=True)], "the loader finds"),
        ("fabric-state", [replace(GPU, fabric_state=2)], "joining"),
        ("foreign-processes", PidsTrial(0, 0), "own process"),
        ("mps-help", Answer(127, "", "error while loading shared libraries"), "could not be run"),
        (
            "mps-no-protocol",
            replace(OTHER_DRIVER["mps-protocol"], without_protocol=Answer(None, "", "")),
            "hung",
        ),
        ("mps-every-gpu", EveryGpuTrial(2, 0), "no memory"),
        ("victim-order", replace(YOUNGER_EVICTED, free_before=2 * GIB), "could not fill"),
    ],
)
def test_a_trial_that_proves_nothing_settles_nothing(name, observed, why):
    result = settle(BY_NAME[name], {BY_NAME[name].trial: observed}, "misc")
    assert result.outcome is Outcome.NOT_TESTABLE
    assert why in result.detail


@pytest.mark.parametrize(
    ("findings", "verdict"),
    [
        ("driver=pass slices=pass selftest/limit=pass", Verdict.WORKS),
        ("driver=warn slices=pass selftest/mps=pass", Verdict.WORKS),
        ("driver=pass slices=pass selftest/mps=pass", Verdict.UNKNOWN),
        ("driver=pass slices=skip selftest/limit=pass", Verdict.UNKNOWN),
        ("driver=pass slices=pass selftest/limit=pass selftest/view=fail", Verdict.FAILS),
    ],
)
def test_gpufrac_works_only_where_a_limit_was_seen_to_hold(findings, verdict):
    pairs = (each.split("=") for each in findings.split())
    assert verdict_of([Finding(check, Status(status), "", "fix") for check, status in pairs]) is verdict


def test_a_controller_that_is_not_enabled_stays_so_and_no_limit_is_tried_without_it(tmp_path, monkeypatch):
    (tmp_path / "cgroup.controllers").write_text("cpu misc")
    (switch := tmp_path / "cgroup.subtree_control").write_text("cpu")
    monkeypatch.setattr("kubelet_plugin.host.cgroups.cgroup2_mount", lambda _: tmp_path)
    monkeypatch.setattr("os.geteuid", lambda: 0)
    hierarchy = startup.find_hierarchy(Settings("node"), startup.UntouchedHierarchy)
    assert probe_limits(None, hierarchy) == "the misc controller is not enabled"
    reach = startup.find_reach(hierarchy)
    assert (reach.no_cgroups, switch.read_text()) == (None, "cpu")
    assert f"echo +misc | sudo tee {switch}" in reach.no_limits
