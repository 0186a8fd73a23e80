"""`gpufrac nodecheck` as a process, against the simulated driver."""

import json
import os
import subprocess
import sys
from importlib import metadata

from packaging.utils import canonicalize_name

from gpufrac.nodecheck.guesses import GUESSES
from gpufrac.nodecheck.report import RAW_HEADING
from tests.simulator.rig import CGROUP_MOUNT, Rig, needs_root, wait_until
from tools.node_check import building

pytestmark = needs_root

READ_ONLY_CGROUPS = (
    "unshare",
    "-m",
    "sh",
    "-c",
    f'mount -o remount,bind,ro {CGROUP_MOUNT} && exec "$@"',
    "-",
)
NO_TRIAL = {guess.name for guess in GUESSES if guess.read is None}
ONLY_READING = {"numa-node", "fabric-state", "cuda-version", "mps-help", "smi-table", "smi-compute-policy"}


class Run:
    """It also sees that the driver, its files and the cgroups are left as they were."""

    def __init__(self, rig, *arguments, wrapper=()):
        def state():  # The driver keeps a cleared limit's entry for good.
            counts = {"limit_entries": None, "failed_calls": None}
            return rig.control.state() | counts, sorted(rig.root.glob("dev/*"))

        rig.control.fail_call("nvmlDeviceSetComputeMode", 999)  # So that even a passing change is counted.
        before = state()
        options = [f"--driver-root={rig.root}", f"--state-dir={rig.directory / 'state'}"]
        options += [f"--cgroup-backend={rig.spec.backend}", f"--host-root={rig.directory}", *arguments]
        line = [*wrapper, sys.executable, "-m", "gpufrac", "nodecheck", *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(line, cwd=rig.directory, text=True, **pipes)
        output, errors = process.communicate()
        assert errors == ""
        (path,) = rig.directory.glob("gpufrac-node-check-*.txt")
        assert output.endswith(f"The report is in {path}\n")
        assert not list(CGROUP_MOUNT.glob(f"gpufrac-probe-{process.pid}-*"))
        wait_until(lambda: state() == before)
        assert "SetComputeMode" not in str(rig.control.state()["failed_calls"])
        self.status, self.text = process.returncode, path.read_text()
        self.raw = json.loads(self.text.partition(RAW_HEADING)[2])
        self.guesses = {guess["name"]: guess for guess in self.raw["subject"]["guesses"]}
        path.unlink()

    def having(self, outcome):
        return {name for name, guess in self.guesses.items() if guess["outcome"] == outcome}

    def checks(self, status):
        return {each["check"] for each in self.raw["findings"] if each["status"] == status}


def test_the_simulator_confirms_each_guess_that_can_be_tried():
    with Rig("h100=1,l4=1") as rig:
        run = Run(rig)
    assert (run.status, run.having("refuted")) == (0, set()), run.text
    assert run.having("not testable") == NO_TRIAL | {"limit-below-use-dmem", "limit-on-mig"}
    (device,) = run.raw["subject"]["slices"][1]["devices"]
    assert device["attributes"]["uuid"] == {"string": rig.uuids[1]}
    assert device["attributes"]["memoryEnforcement"] == {"string": "cgroup"}
    assert run.raw["subject"]["observed"]["limit"]["first"]["code"] == 2


def test_a_gpu_in_use_keeps_its_work_its_limit_and_its_settings_and_its_user_is_not_named():
    with Rig("h100=1,h100-mig=1,gb10=1") as rig:
        rig.output("nvidia-smi", "compute-policy", "-i", 0, "--set-timeslice", 2)
        rig.hold("1Gi", cgroup=rig.limited_cgroup(0, 4096))
        run = Run(rig)
    assert (run.status, run.having("refuted")) == (3, set()), run.text
    assert run.having("confirmed") == ONLY_READING | {"mps-help-v3", "limit-on-mig"}
    assert "could be disturbed" in run.guesses["limit-cleared"]["detail"]
    assert "gpu-alloc" not in run.text
    assert f'"{os.uname().nodename}"' not in run.text


def test_a_driver_that_differs_is_refuted_and_that_is_no_fault_of_the_machine():
    with Rig("l4=2", backend="dmem") as rig:
        rig.control.fail_call("nvmlDeviceGetNumaNodeId", 999, 1)
        rig.output("nvidia-smi", "-i", 0, "-c", "EXCLUSIVE_PROCESS")
        run = Run(rig)
    assert (run.status, run.having("refuted")) == (0, {"numa-node"}), run.text
    assert run.guesses["numa-node"]["detail"] == "NOT_SUPPORTED; NVML error 999"
    assert "REFUTED  numa-node" in run.text
    assert "limit-below-use-dmem" in run.having("confirmed")


def test_an_older_driver_in_a_container_without_the_toolkit_still_has_its_mps_tried():
    with Rig("l4=1", version=580) as rig:
        (rig.root / "usr/bin/nvidia-ctk").unlink()
        run = Run(rig, wrapper=READ_ONLY_CGROUPS)
    assert (run.status, run.having("refuted"), run.checks("fail")) == (3, set(), set()), run.text
    assert run.having("confirmed") == ONLY_READING | {"mps-stale-socket", "foreign-processes"}
    assert "selftest/mps" in run.checks("pass")
    ((device,),) = run.raw["subject"]["heldBack"].values()
    assert device["attributes"]["uuid"] == {"string": rig.uuids[0]}


def test_no_device_file_is_made_and_nothing_runs_that_would_make_one():
    with Rig("l4=1") as rig:
        (rig.root / "dev/nvidia-uvm").unlink()
        run = Run(rig)
        assert run.status == 3, run.text
        assert not any(check.startswith("selftest/") for check in run.checks("pass"))
        assert "nvidia-modprobe" in run.guesses["limit-cleared"]["detail"]

        (rig.root / "dev/nvidiactl").unlink()
        run = Run(rig)
    assert (run.status, run.checks("fail")) == (1, {"driver"})
    assert run.having("not testable") == run.guesses.keys()


def test_the_built_file_carries_each_distribution_that_the_check_imports():
    others = {"sandbox", "controller"}
    carried = {*building.PORTABLE, *building.NATIVE}
    wanted = [
        name
        for name, owners in metadata.packages_distributions().items()
        if not carried & set(map(canonicalize_name, owners))
    ]
    hidden = sorted({*wanted, *others} - set(building.PACKAGES) - set(sys.stdlib_module_names))
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); "
    code += "import gpufrac.commands.nodecheck, gpufrac.nodecheck.report, rich.status"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert building.locked(carried).count("==") >= len(carried)
