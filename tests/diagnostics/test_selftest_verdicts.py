"""The selftests' decisions, for the ways in which a real driver could differ from the simulated one."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.devices import PublishedGpu
from dra_driver.errors import GpufracError
from dra_driver.names import Burst, Enforcement, Mode
from dra_driver.sizes import GIB, MIB
from gpufrac.selftest import node_verdicts as verdicts
from gpufrac.selftest.choosing import is_named
from gpufrac.selftest.cluster import WORKLOAD_IMAGE, choose_image
from gpufrac.selftest.cluster_trials import SHARE, Run, borrowed, owned, plan_mode
from gpufrac.selftest.cluster_verdicts import judge
from gpufrac.selftest.limit_trials import LIMIT, CallsTrial, Fill, LimitTrial, SurvivalTrial, ViewTrial
from gpufrac.selftest.mps_trials import (
    Borrower,
    CommandsTrial,
    LossTrial,
    Outcome,
    ReclaimTrial,
    SharingTrial,
)
from gpufrac.selftest.pods import Step, read_steps
from kubelet_plugin.host.nvml import Limits
from sandbox.workload import IMAGE

FULL = Fill(1232 * MIB, 2)
SET = Limits(0, LIMIT)
VICTIM, SPARED = Borrower(GIB, 810, False, False), Borrower(GIB, 0, False, True)
LISTS = {
    "server list --format=csv": Outcome(0, "Name,UID,PID,Status,Pipe Directory"),
    "namespace list --format=csv": Outcome(0, "name,server,status,limit,active-thread-percentage"),
}
GOOD = {
    "limit": (verdicts.judge_limit, LimitTrial(FULL, 2, 0, FULL, 0, FULL, 816 * MIB)),
    "view": (verdicts.judge_view, ViewTrial(LIMIT, 80 * GIB, LIMIT - 500 * MIB, LIMIT, 500 * MIB)),
    "calls": (verdicts.judge_calls, CallsTrial(SET, SET, SET, 2, 3, 3, 2, 999, 6, 17)),
    "survival": (verdicts.judge_survival, SurvivalTrial(SET, SET)),
    "sharing": (verdicts.judge_sharing, SharingTrial(3, None, True, 188, 94, FULL, None, 0)),
    "commands": (verdicts.judge_commands, CommandsTrial(LISTS, {"namespace delete other x": Outcome(1, "")})),
    "reclaim": (
        lambda trial: verdicts.judge_reclaim("reclaim", trial),
        ReclaimTrial(0, Fill(GIB, 0), 1, [SPARED, VICTIM]),
    ),
    "loss": (verdicts.judge_losses, LossTrial(0, "no answer in 10 s", 806, 0, False, True, True)),
}


def troubles(findings):
    return {
        f"{each.status} {each.check.partition('/')[0]}"
        for each in findings
        if each.status not in ("pass", "note")
    }


@pytest.mark.parametrize(
    ("trial", "change", "expected"),
    [
        ("limit", {"second_allocated": GIB}, "fail limit"),
        ("limit", {"after_restart": Fill(0, 2)}, "fail limit"),
        ("limit", {"first": Fill(GIB, 999)}, "fail limit"),
        ("limit", {"neighbour": Fill(0, 2)}, "fail isolation"),
        ("limit", {"first_afterwards": "the process ended"}, "fail isolation"),
        ("view", {"nvidia_smi": 80 * GIB}, "fail view"),
        ("view", {"nvidia_smi": None}, "skip view"),
        ("calls", {"whole_mib_read": Limits(0, LIMIT + MIB)}, "fail limit-calls"),
        ("survival", {"after": 3}, "warn survival"),
        ("sharing", {"client_under_mps": False}, "fail mps"),
        ("sharing", {"client_sms": 188}, "fail mps"),
        ("sharing", {"client_listed": False}, "fail mps"),
        ("sharing", {"client_listed": None}, "skip mps"),
        (
            "commands",
            {"as_administrator": LISTS | {"server list --format=csv": Outcome(0, "name,pid")}},
            "fail mps-commands",
        ),
        ("commands", {"as_client": {"namespace delete other x": Outcome(0, "")}}, "warn mps-commands"),
        ("reclaim", {"free_before": GIB}, "skip reclaim"),
        ("reclaim", {"borrowers": [SPARED, SPARED]}, "fail reclaim"),
        ("reclaim", {"borrowers": [replace(VICTIM, still_listed=True), SPARED]}, "fail reclaim"),
        ("loss", {"after_neighbour_killed": 806}, "fail mps-loss"),
        ("loss", {"time_sliced_after_daemon_killed": 806}, "fail mps-loss"),
        ("loss", {"new_client_under_mps": False}, "fail mps-loss"),
        ("loss", {"daemon_exits_when_input_ends": False}, "fail mps-loss"),
    ],
)
def test_each_assumption_about_the_driver_can_fail(trial, change, expected):
    judge_trial, good = GOOD[trial]
    assert troubles(judge_trial(good)) == set()
    assert troubles(judge_trial(replace(good, **change))) == {expected}


GPU = PublishedGpu(
    "a", "a/gpu-1", "GPU-1", 0, "H100", "default", None, frozenset(Mode), Enforcement.CGROUP, Burst.ALL,
    80000 * MIB, 48, None, False, None, None,
)  # fmt: skip
HOLDING = Step(0, "holding")
TENANT = {
    "info": Step(0, "GPU-1 total=2048 free=1500\nGPU-1 sms=132 mps=on"),
    "smi": Step(0, "2048"),
    "beyond": Step(2, "out of memory"),
    "hold": HOLDING,
}
NEIGHBOUR = {"info": Step(0, "GPU-1 sms=66 mps=on"), "within": Step(0, ""), "hold": HOLDING}
RUN = Run(TENANT, NEIGHBOUR, True, {"hold": HOLDING}, True)


@pytest.mark.parametrize(
    ("gpu", "change", "expected"),
    [
        ({}, {}, set()),
        ({}, {"tenant": TENANT | {"info": Step(127, "sh: gpu-alloc: not found")}}, {"fail pods"}),
        ({}, {"tenant": {"hold": Step(137, "")}}, {"fail pods"}),
        ({}, {"tenant": {"info": TENANT["info"], "hold": Step(137, "")}}, {"fail pods"}),
        (
            {},
            {"tenant": {"info": TENANT["info"], "smi": TENANT["smi"], "hold": Step(137, "")}},
            {"fail pods"},
        ),
        ({}, {"tenant": TENANT | {"beyond": Step(1, "error 999")}}, {"fail limit"}),
        ({}, {"tenant": TENANT | {"smi": Step(127, "")}}, {"skip smi"}),
        ({}, {"tenant": TENANT | {"smi": Step(0, "2048\n81559")}}, {"fail smi"}),
        (
            {},
            {"tenant": TENANT | {"info": Step(0, TENANT["info"].output + "\nGPU-2 total=1")}},
            {"fail view"},
        ),
        ({}, {"tenant_survived": False}, {"fail isolation"}),
        ({}, {"neighbour": NEIGHBOUR | {"info": Step(0, "sms=66 mps=off")}}, {"fail mps"}),
        ({}, {"neighbour": NEIGHBOUR | {"info": Step(0, "sms=132 mps=on")}}, {"fail mps"}),
        ({}, {"neighbour": NEIGHBOUR | {"hold": Step(2, "")}, "owner": None}, {"fail burst", "skip reclaim"}),
        ({}, {"borrower_was_told": False}, {"fail reclaim"}),
        (
            {"enforcement": Enforcement.NONE, "burst": Burst.NONE},
            {"owner": None},
            {"skip view", "skip smi", "skip burst", "skip reclaim"},
        ),
    ],
)
def test_what_pods_printed(gpu, change, expected):
    plan = plan_mode(Mode.SM_SHARING, [replace(GPU, **gpu)], {}, None)
    assert troubles(judge(plan, replace(RUN, **change))) == expected


@given(st.integers(1, 200), st.lists(st.integers(1, 40), max_size=3), st.sampled_from(list(Burst)))
def test_a_plan_takes_only_what_nobody_is_promised_and_overcommits_only_an_idle_gpu(size, others, burst):
    taken = [each * GIB for each in others]
    gpu = replace(GPU, memory=size * GIB, burst=burst)
    plan = plan_mode(Mode.TIME_SLICING, [gpu], {gpu.pool: taken}, None)
    spare = gpu.memory - sum(taken)
    if plan is None:
        assert spare < 2 * SHARE
    elif plan.no_reclaim:
        assert plan.share + (0 if plan.no_neighbour else borrowed(plan) + GIB) <= spare
    else:
        assert not taken
        assert borrowed(plan) + owned(plan) > gpu.memory + 2 * GIB


def test_the_gpu_on_which_most_can_be_tried_is_chosen():
    other = replace(GPU, pool="a/gpu-2")
    for worse in ({"fault": "xid-79"}, {"mode": Mode.WHOLE}, {"burst": Burst.NONE}, {"resource_name": "x/y"}):
        assert plan_mode(Mode.TIME_SLICING, [replace(other, **worse), GPU], {}, avoid=GPU).gpu == GPU
    assert plan_mode(Mode.TIME_SLICING, [GPU, other], {}, avoid=GPU).gpu == other


def test_a_log_is_read_only_once_it_is_complete():
    log = "GPU-1 total=2048\n@info 0\nno newline@beyond 2\nGPU-1 total=2048\n"
    assert read_steps(log, None) is None
    steps = read_steps(log + "holding\n", None)
    assert (steps["info"], steps["beyond"]) == (Step(0, "GPU-1 total=2048"), Step(2, "no newline"))
    assert (steps["hold"].status, read_steps(log, 2)["hold"].status) == (0, 2)


def test_the_image_is_the_plugins_or_else_the_sandboxs():
    def plugin(phase):
        return {"status": {"phase": phase}, "spec": {"containers": [{"image": phase}]}}

    sandbox = [{"status": {"images": [{"names": None}, {"names": [IMAGE]}]}}]
    assert choose_image([plugin("Pending"), plugin("Running")], sandbox) == "Running"
    assert choose_image([plugin("Pending")], sandbox) == WORKLOAD_IMAGE
    with pytest.raises(GpufracError, match="--image"):
        choose_image([], [{"status": {}}])


def test_a_gpu_is_named_as_people_write_it():
    for name in (None, " 3", "GPU-1A2B3C4D-00", "gpu-1a2b3c4d", "Node-A", "node-a/3", "node-a/gpu-1a2b3c4d"):
        assert is_named(name, "GPU-1a2b3c4d-00", 3, "node-a")
    for name in ("", "gpu-", "1", "node-b/3", "node-a/"):
        assert not is_named(name, "GPU-1a2b3c4d-00", 3, "node-a")
