"""Runs the start-up path, and then each trial that this machine allows and that can disturb nobody."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dra_driver.devices import WithheldReason
from gpufrac.doctor.findings import Finding, Unreadable, noted
from gpufrac.doctor.node_checks import FIRST_BRANCH_WITH_LIMITS, has_limits
from gpufrac.nodecheck import guess_trials
from gpufrac.nodecheck.guesses import GUESSES
from gpufrac.nodecheck.startup import Reach, Startup, has_own_limit
from gpufrac.selftest.bench import Bench, Target, ask
from gpufrac.selftest.interruption import pause
from gpufrac.selftest.node import (
    Occupancy,
    Trial,
    cause_of,
    choose_gpu,
    plan_trials,
    read_occupancy,
    run_trials,
    why_no_limits,
    why_no_mps,
)
from kubelet_plugin.devices.discovery import Gpu, Hardware
from kubelet_plugin.devices.offers import why_no_reclaim
from kubelet_plugin.host.mps_protocol import PROGRAM
from kubelet_plugin.prepare.cdi import missing_device_file
from kubelet_plugin.prepare.readiness import NO_CUDA

_NOT_IDLE = Occupancy(room=0, in_use=True, shareable=False)


@dataclass(frozen=True)
class Observations:
    # The one that the trials were for.
    gpu: Gpu | None
    selftest: Sequence[Finding]
    # What each trial observed, or an Unreadable.
    by_trial: Mapping[str, object]


def nothing_observed(reason: str) -> Observations:
    return Observations(
        None, [], {each.trial: Unreadable(reason) for each in GUESSES if isinstance(each.trial, str)}
    )


def observe(
    startup: Startup,
    reach: Reach,
    state_dir: Path,
    wanted: str | None,
    stop: threading.Event,
    progress: Callable[[str], None],
) -> Observations:
    hardware = startup.hardware
    by_trial = dict(nothing_observed("the driver shows no GPU that can be shared").by_trial)
    for name, obstacle, look in _looks(startup, reach):
        progress(name)
        pause(stop)
        try:
            by_trial[name] = Unreadable(obstacle) if obstacle else look()
        except Exception as error:
            by_trial[name] = Unreadable(f"the trial broke off: {cause_of(error)}")
    if not hardware.machine.gpus:
        return Observations(None, [], by_trial)

    unfit = {name: why for name, each in hardware.machine.gpus.items() if (why := _why_unfit(startup, each))}

    def occupancy(gpu: Gpu) -> Occupancy:
        return _NOT_IDLE if gpu.name in unfit else read_occupancy(hardware, state_dir, gpu)

    def all_are_idle() -> bool:
        gpus = hardware.machine.gpus.values()
        return not (wanted or hardware.left_out or any(occupancy(each).in_use for each in gpus))

    gpu = choose_gpu([(each, occupancy(each)) for each in hardware.machine.gpus.values()], wanted)

    def run(trials: Iterator[Trial]) -> list[Finding]:
        planned = [_within_reach(each, reach, gpu, hardware, unfit.get(gpu.name)) for each in trials]
        return run_trials(Target(hardware, gpu, stop, not reach.no_cgroups), planned, occupancy, progress)

    of_guesses = run(_guess_trials(hardware, gpu, all_are_idle))
    selftest = run(plan_trials(hardware.machine, gpu, startup.nvml))
    for finding in reversed([*of_guesses, *selftest]):  # A check's first finding has what it observed.
        reason = finding.message.removeprefix("Not tried: ").removesuffix(".")
        by_trial[finding.check] = Unreadable(reason) if finding.observed is None else finding.observed
    return Observations(gpu, selftest, by_trial)


def _why_unfit(startup: Startup, gpu: Gpu) -> str | None:
    if gpu.name in startup.faults:
        return f"the GPU is unhealthy: {startup.faults[gpu.name][1]}"
    # CUDA would make device files, or would not start.
    if (why := startup.withheld.get(gpu.name)) and why.reason in NO_CUDA:
        return why.message
    if has_own_limit(startup.hardware, startup.hardware.device(gpu.name)):
        return "this process has a GPU memory limit, and so cannot see whether others use the GPU"
    return None


def _within_reach(trial: Trial, reach: Reach, gpu: Gpu, hardware: Hardware, unfit: str | None) -> Trial:
    """Unlike the selftest, this leaves a GPU alone that has any work on it, however much room there is."""
    obstacle = trial.obstacle
    if obstacle in (why_no_limits(gpu), why_no_reclaim(hardware.machine, gpu)) and gpu.limits_problem:
        obstacle = obstacle and _why_no_limits_here(hardware, reach, obstacle)
    out_of_reach = reach.no_cgroups if trial.needs_cgroups else reach.no_root
    return replace(trial, obstacle=obstacle or out_of_reach or unfit, needs_idle_gpu=True)


def _why_no_limits_here(hardware: Hardware, reach: Reach, otherwise: str) -> str:
    if not has_limits(hardware.machine.driver_version):
        return f"per-container limits need driver r{FIRST_BRANCH_WITH_LIMITS}"
    return reach.no_limits or otherwise


def _looks(startup: Startup, reach: Reach) -> Iterator[tuple[str, str | None, Callable[[], object]]]:
    """Trials that take nothing of a GPU, each with what stands in its way."""
    hardware = startup.hardware
    root, machine = hardware.root, hardware.machine
    gpus = list(machine.gpus.values())
    yield "queries", None, partial(guess_trials.try_queries, hardware, startup.faults)
    # Without a pipe directory of its own, an older program could take -h to a running daemon.
    read_help = partial(ask, root, PROGRAM, "-h", {"CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"})
    yield "mps-help", why_no_mps(machine), read_help
    yield "mps-help-v3", why_no_mps(machine, v3=True), read_help
    if gpus:
        missing = missing_device_file(root, gpus[0])
        smi = partial(guess_trials.try_smi, root, gpus[0].uuid, gpus[0].description.product)
        yield "smi", missing and f"nvidia-smi could create {missing}", smi

    with_mig = guess_trials.left_out_for(hardware, WithheldReason.MIG)
    obstacle = None
    if not with_mig:
        obstacle = "no GPU has MIG on"
    elif all(gpu.limits_problem for gpu in gpus):
        obstacle = _why_no_limits_here(hardware, reach, "no other GPU shows that limits work at all")
    yield "mig", obstacle, lambda: guess_trials.try_limit_on_mig(hardware, startup.nvml.device(with_mig[0]))


def _guess_trials(hardware: Hardware, gpu: Gpu, all_are_idle: Callable[[], bool]) -> Iterator[Trial]:
    machine = hardware.machine
    no_v3, no_reclaim = why_no_mps(machine, v3=True), why_no_reclaim(machine, gpu)

    def trial(name: str, run: Callable[[Bench], object], obstacle: str | None, *, cgroups: bool) -> Trial:
        return Trial([name], lambda on: [noted(name, "", observed=run(on))], obstacle, True, cgroups)

    def every_gpu(bench: Bench) -> object:
        if len(machine.gpus) > 1 and all_are_idle():
            return guess_trials.try_every_gpu(bench, hardware)
        return Unreadable("it takes several GPUs, all of them idle, and no --gpu")

    stale_socket = guess_trials.try_stale_socket
    yield trial("entries", guess_trials.try_entries, why_no_limits(gpu), cgroups=True)
    yield trial("pids", guess_trials.try_pids, None, cgroups=False)
    yield trial("mps-stale-socket", partial(stale_socket, protocol=2), why_no_mps(machine), cgroups=False)
    yield trial("mps-stale-socket-v3", partial(stale_socket, protocol=3), no_v3, cgroups=False)
    yield trial("mps-protocol", guess_trials.try_protocol, no_v3, cgroups=False)
    yield trial("mps-every-gpu", every_gpu, no_v3, cgroups=False)
    yield trial("reclaim/no-limit", guess_trials.try_unlimited_borrowers, no_reclaim, cgroups=True)
    yield trial("reclaim/orphans", guess_trials.try_orphaned_borrowers, no_reclaim, cgroups=True)
