"""Both commands with --node, as processes, against the simulated driver."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kubelet_plugin.records import Record, Share
from tests.simulator.rig import CGROUP_MOUNT, GIB, MIB, Rig, needs_root, wait_until

pytestmark = needs_root

RECLAIMS = {"reclaim/sm-sharing", "reclaim/time-slicing"}
OF_LIMITS = {"limit", "isolation", "view", "limit-calls"}
OF_MPS = {"mps", "mps-commands", "mps-loss"}


def start(rig, command, *arguments):
    options = [f"--driver-root={rig.root}", f"--state-dir={rig.directory / 'state'}", "--cgroup-backend=misc"]
    if command == "doctor":
        options.append(f"--host-root={rig.directory}")
    line = [sys.executable, "-m", "gpufrac", command, "--node", *options, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(line, text=True, env=os.environ | {"COLUMNS": "80"}, **pipes)


def assert_nothing_left(rig, process, before):
    assert not list(CGROUP_MOUNT.glob(f"gpufrac-probe-{process.pid}-*"))
    # The driver keeps a cleared limit's entry for good.
    wait_until(lambda: rig.control.state() | {"limit_entries": before["limit_entries"]} == before)


def run(rig, command, *arguments):
    """The first finding of each check, after seeing that the driver is as it was."""
    before = rig.control.state()
    process = start(rig, command, "-o", "json", *arguments)
    output, errors = process.communicate()
    assert errors == ""
    report = json.loads(output)
    assert process.returncode == report["failed"]
    assert_nothing_left(rig, process, before)
    return {finding["check"]: finding for finding in reversed(report["findings"])}


def having(status, findings):
    return {check for check, finding in findings.items() if finding["status"] == status}


def test_selftest_passes_and_reports_what_the_driver_did_on_the_idle_gpu():
    with Rig("h100=2") as rig:
        rig.hold("1Gi", gpus="0")
        findings = run(rig, "selftest")
    assert having("pass", findings) == OF_LIMITS | OF_MPS | RECLAIMS, findings
    assert having("skip", findings) == {"not-tried"}
    observed = {check: finding["observed"] for check, finding in findings.items()}
    assert observed["limit"]["contextCharged"] == 640 * MIB
    assert observed["limit"]["first"] == {"allocated": 2 * GIB - 640 * MIB, "code": 2}
    assert observed["view"]["nvmlV1"] == 81559 * MIB
    assert observed["limit-calls"]["getAfterClearing"] == {"soft": 0, "hard": 2**64 - 1}
    assert observed["managed-memory"]["takenFromGpu"] == 3 * GIB
    assert observed["mps"]["serverMemory"] == 30 * MIB
    assert observed["mps-loss"]["afterServerKilled"] == 806
    assert [each["afterwards"] for each in observed["reclaim/time-slicing"]["borrowers"]] == [810, 0]
    assert observed["reclaim/no-mps"]["owner"]["code"] == 2


def test_selftest_fails_when_the_driver_does_not_enforce():
    with Rig("l4=1", enforce=False) as rig:
        findings = run(rig, "selftest")
    assert having("fail", findings) == {"limit", "isolation", "view", "mps"} | RECLAIMS


def test_selftest_tries_what_an_older_driver_and_dmem_promise():
    with Rig("l4=1", version=580) as rig:
        findings = run(rig, "selftest")
    assert (having("pass", findings), having("warn", findings)) == ({"mps"}, {"driver"}), findings
    with Rig("l4=1", backend="dmem") as rig:
        findings = run(rig, "selftest", "--cgroup-backend=DMEM")
    assert having("pass", findings) == OF_LIMITS | OF_MPS, findings
    assert "dmem" in findings["reclaim/sm-sharing"]["message"]


def test_selftest_keeps_off_memory_that_is_promised_and_does_not_call_that_success():
    with Rig("l4=1") as rig:
        names = dict.fromkeys(("request", "pool", "device", "gpu"), "x")
        sizes = {"memory": 20 * GIB, "limit": 20 * GIB}
        share = Share(
            **names, **sizes, share_id=None, uuid=rig.uuids[0], mode="time-slicing", enforcement="cgroup"
        )
        (claims := rig.directory / "state/claims").mkdir(parents=True)
        Record(uid="u", namespace="n", name="c", pods=(), shares=(share,)).save(claims / "u.json")
        findings = run(rig, "selftest")
    assert (having("pass", findings), having("fail", findings)) == (set(), {"selftest"})
    assert "to spare" in findings["limit"]["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupted_selftest_removes_what_it_made(number):
    with Rig("l4=1") as rig:
        before = rig.control.state()
        process = start(rig, "selftest")
        daemon = wait_until(lambda: (state := rig.control.state())["processes"] and state["mps"], 120)[0]
        process.send_signal(number)
        output, errors = process.communicate()
        assert (process.returncode, output) == (130, ""), errors
        assert_nothing_left(rig, process, before)
    assert not Path(daemon["pipe_directory"]).parent.exists()


def test_doctor_says_why_the_plugin_would_withhold_a_gpu():
    with Rig("h100=2") as rig:
        rig.control.fabric(0, False)
        (rig.root / "dev/nvidia0").unlink()
        report = json.loads(start(rig, "doctor", "-o", "json").communicate()[0])
    failures = [each for each in report["findings"] if (each["check"], each["status"]) == ("gpus", "fail")]
    assert [each["fix"] for each in failures] == [
        "See that nvidia-fabricmanager runs on the node.",
        "Run `nvidia-modprobe -c=0` there, which creates it.",
    ]


def test_doctor_finds_what_is_wrong_with_a_machine():
    with Rig("h100=1,h100-mig=1", backend="off") as rig:
        (rig.root / "dev/nvidia-uvm").unlink()
        findings = run(rig, "doctor")
        assert having("fail", findings) == {"limits", "toolkit", "mps"}
        assert having("skip", findings) == {"cgroups", "hook", "cdi", "bypass"}
        assert "/dev/nvidia-uvm" in findings["toolkit"]["message"]

        text = start(rig, "doctor").communicate()[0]
        assert "GPU 1 is left out: MIG is enabled" in text
        assert max(map(len, text.splitlines())) <= 80

        findings = run(rig, "doctor", f"--driver-root={rig.directory}")
        assert having("fail", findings) == {"driver"}
        assert not having("pass", findings)
