"""`selftest --node`: chooses a GPU, and runs each trial that cannot disturb the work on it."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from dra_driver.sizes import MIB
from gpufrac.doctor.findings import Finding, Report, failed, skipped, warned
from gpufrac.doctor.node_checks import FIRST_BRANCH_WITH_LIMITS, UPGRADE_DRIVER, has_limits
from gpufrac.doctor.node_facts import examine
from gpufrac.selftest import limit_trials, mps_trials
from gpufrac.selftest import node_verdicts as verdicts
from gpufrac.selftest.bench import Bench, Target
from gpufrac.selftest.choosing import is_named
from gpufrac.selftest.interruption import pause
from gpufrac.selftest.verdicts import mib, require_a_test
from kubelet_plugin.devices.discovery import Gpu, Hardware, Machine
from kubelet_plugin.devices.offers import why_no_reclaim
from kubelet_plugin.host.cgroups import Hierarchy
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.nvml import Nvml
from kubelet_plugin.records import Record
from kubelet_plugin.settings import Settings

T = TypeVar("T")

# An idle GPU shows a few MiB in use, and even an MPS server takes more than this.
_IDLE_USE = 16 * MIB
_DEFAULT_COMPUTE_MODE = 0
_BEYOND_REACH = (
    "Limits set by the hook under runc or crun, and a /dev/shm apart from MPS's (the cluster selftest tries "
    "those); the other cgroup backend; MIG; a client killed mid-kernel and use per MPS client, which need "
    "kernels; and limits that outlive their cgroup, which would leave one behind."
)


@dataclass(frozen=True)
class Occupancy:
    # Free, and promised to no container.
    room: int
    in_use: bool
    shareable: bool


@dataclass(frozen=True)
class Trial:
    checks: Sequence[str]
    run: Callable[[Bench], Iterable[Finding]]
    # Why this machine cannot run it; None if it can.
    obstacle: str | None
    needs_idle_gpu: bool = False
    needs_cgroups: bool = True


def run_node_selftest(
    settings: Settings, wanted: str | None, stop: threading.Event, progress: Callable[[str], None]
) -> Report:
    if os.geteuid() != 0:
        raise GpufracError(
            "--node makes cgroups and sets limits on them: run it as root, or in the plugin's pod"
        )
    root = DriverRoot.find(settings.driver_root)
    nvml = Nvml(root.library)
    nvml.answering_devices()  # A GPU shows in dmem.capacity only once it has been opened.
    hardware = examine(root, nvml, Hierarchy.find(settings.cgroup_backend))
    machine = hardware.machine
    occupancy = partial(read_occupancy, hardware, settings.state_dir)
    gpu = choose_gpu([(each, occupancy(each)) for each in machine.gpus.values()], wanted)

    findings = list(_support(machine, gpu))
    findings += run_trials(Target(hardware, gpu, stop), plan_trials(machine, gpu, nvml), occupancy, progress)
    findings += require_a_test(
        findings, ("limit", "mps"), "Fix the cause of the skipped checks, or choose another --gpu."
    )
    findings.append(skipped("not-tried", _BEYOND_REACH))

    description = gpu.description
    subject = {
        "gpu": description,
        "usableMemory": gpu.usable_memory,
        "driverVersion": machine.driver_version,
        "cudaVersion": machine.cuda_text,
        "kernel": os.uname().release,
        "cgroupBackend": machine.backend,
        "mpsProtocol": machine.mps_protocol,
    }
    title = f"GPU {description.index}, {description.product}, driver {machine.driver_version}"
    return Report("NodeSelftest", title, tuple(findings), subject)


def run_trials(
    target: Target,
    trials: Iterable[Trial],
    occupancy: Callable[[Gpu], Occupancy],
    progress: Callable[[str], None],
) -> list[Finding]:
    """A trial that is not run, or breaks off, gives each of its checks a finding that observed nothing."""
    findings: list[Finding] = []
    was_idle = False
    for trial in trials:
        progress(", ".join(trial.checks))
        pause(target.stop)
        try:
            with Bench(target) as bench:
                if was_idle:  # The driver may take a moment to free what the last trial had.
                    bench.wait(lambda: not occupancy(target.gpu).in_use, 3)
                latest = occupancy(target.gpu)
                was_idle = not latest.in_use
                if reason := why_not(trial, latest):
                    findings += (skipped(check, reason) for check in trial.checks)
                else:
                    findings += trial.run(bench)
        except Exception as error:  # An answer that nobody foresaw must not cost the other trials.
            pause(target.stop)  # Ctrl-C also ends the driver's programs.
            message = f"The trial broke off: {cause_of(error)}."
            findings += (failed(check, message, verdicts.REPORT) for check in trial.checks)
    return findings


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, GpufracError | OSError) else repr(error)


def choose_gpu(gpus: Sequence[tuple[Gpu, Occupancy]], wanted: str | None) -> Gpu:
    """The one on which the most can be tried."""
    named = [each for each in gpus if is_named(wanted, each[0].uuid, each[0].description.index)]
    if not named and wanted:
        known = ", ".join(f"{gpu.description.index} ({gpu.name})" for gpu, _ in gpus) or "none"
        raise GpufracError(
            f"--gpu {wanted!r:.60} matches no GPU that gpufrac can share; this machine has {known}"
        )
    if not named:
        raise GpufracError("this machine has no GPU that gpufrac can share: `gpufrac doctor --node` says why")
    return max(named, key=lambda each: (each[1].shareable, not each[1].in_use, each[1].room))[0]


def why_not(trial: Trial, occupancy: Occupancy) -> str | None:
    if trial.obstacle:
        return f"Not tried: {trial.obstacle}."
    if not occupancy.shareable:
        return "Not tried: the GPU's compute mode admits no second process."
    if occupancy.room < limit_trials.ROOM:
        needed, spare = mib(limit_trials.ROOM), mib(occupancy.room)
        return f"Not tried: it takes {needed}, and the GPU has {spare} to spare."
    if trial.needs_idle_gpu and occupancy.in_use:
        return "Not tried: a share, a process or an MPS server is on this GPU, and could be disturbed."
    return None


def _support(machine: Machine, gpu: Gpu) -> Iterator[Finding]:
    if not has_limits(machine.driver_version):
        message = f"Per-container limits need driver r{FIRST_BRANCH_WITH_LIMITS}, so only MPS's are tried."
        yield warned("driver", message, UPGRADE_DRIVER)
    elif gpu.limits_problem:
        yield failed("driver", f"No limit can be set: {gpu.limits_problem}.", verdicts.REPORT)


def why_no_limits(gpu: Gpu) -> str | None:
    return gpu.limits_problem and "there are no per-container limits"


def why_no_mps(machine: Machine, *, v3: bool = False) -> str | None:
    if not machine.mps_protocol:
        return "the driver came without MPS"
    return "the driver has only legacy MPS" if v3 and machine.mps_protocol != 3 else None


def plan_trials(machine: Machine, gpu: Gpu, nvml: Nvml) -> Iterator[Trial]:
    """The last closes `nvml`."""
    no_limits, no_mps, no_v3 = why_no_limits(gpu), why_no_mps(machine), why_no_mps(machine, v3=True)
    no_reclaim = why_no_reclaim(machine, gpu)
    outsiders = partial(mps_trials.try_reclaim, mode=Mode.TIME_SLICING, borrowers_use_mps=False)

    yield _trial("limit isolation", limit_trials.try_limit, verdicts.judge_limit, no_limits)
    yield _trial("view", limit_trials.try_view, verdicts.judge_view, no_limits)
    yield _trial("limit-calls", limit_trials.try_calls, verdicts.judge_calls, no_limits)
    yield _trial("managed-memory", limit_trials.try_managed, verdicts.judge_managed, no_limits)
    of_mps = partial(_trial, needs_idle_gpu=True)
    yield of_mps("mps", mps_trials.try_sharing, verdicts.judge_sharing, no_mps, needs_cgroups=False)
    yield of_mps("mps-commands", mps_trials.try_commands, verdicts.judge_commands, no_v3, needs_cgroups=False)
    yield of_mps("mps-loss", mps_trials.try_losses, verdicts.judge_losses, no_v3)
    for mode in (Mode.SM_SHARING, Mode.TIME_SLICING):
        check, reclaim = f"reclaim/{mode}", partial(mps_trials.try_reclaim, mode=mode)
        yield of_mps(check, reclaim, partial(verdicts.judge_reclaim, check), no_reclaim)
    yield of_mps("reclaim/no-mps", outsiders, verdicts.judge_outsiders, no_reclaim)
    survive = partial(limit_trials.try_survival, nvml=nvml)
    yield _trial("survival", survive, verdicts.judge_survival, no_limits)


def _trial(
    checks: str,
    observe: Callable[[Bench], T],
    judge: Callable[[T], Iterable[Finding]],
    obstacle: str | None,
    **needs: bool,
) -> Trial:
    return Trial(checks.split(), lambda bench: judge(observe(bench)), obstacle, **needs)


def read_occupancy(hardware: Hardware, state_dir: Path, gpu: Gpu) -> Occupancy:
    """A container that has not touched its share yet is still owed it."""
    device = hardware.device(gpu.name)
    records = filter(None, map(Record.load, (state_dir / "claims").glob("*.json")))
    promised = sum(share.memory for record in records for share in record.shares if share.uuid == gpu.uuid)
    memory = device.memory()
    return Occupancy(
        room=max(0, memory.free - promised),
        in_use=bool(promised or memory.used > _IDLE_USE or device.processes()),
        shareable=device.compute_mode() == _DEFAULT_COMPUTE_MODE,
    )
