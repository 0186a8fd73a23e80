"""Judges the trials on one GPU. A finding fails only where gpufrac depends on what was not so."""

from collections.abc import Iterator

from dra_driver.sizes import MIB
from gpufrac.doctor.findings import Finding, failed, noted, passed, skipped, warned
from gpufrac.selftest.limit_trials import (
    LARGEST_CONTEXT,
    LIMIT,
    STEP,
    CallsTrial,
    Fill,
    LimitTrial,
    ManagedTrial,
    SurvivalTrial,
    ViewTrial,
)
from gpufrac.selftest.mps_trials import (
    PERCENT,
    RECLAIMED,
    CommandsTrial,
    LossTrial,
    ReclaimTrial,
    SharingTrial,
)
from gpufrac.selftest.probe import OUT_OF_MEMORY
from gpufrac.selftest.verdicts import is_capped, mib
from kubelet_plugin.host.nvml import Limits

REPORT = "If `gpufrac doctor --node` finds no cause, send the output of -o json to gpufrac's maintainers."

_NO_FRACTIONS = f"Do not rely on fractions on this node. {REPORT}"
_NO_SHARING = f"Take sm-sharing out of this node's policy. {REPORT}"
_NO_BURST = f"Turn burst off in this node's policy. {REPORT}"
# The cells that the plugin reads from each list, by position.
_COLUMNS = {"server": {0: "name", 2: "pid", 3: "status"}, "namespace": {0: "name", 4: "thread"}}


def _verdict(check: str, trial: object, faults: list[str], success: str, fix: str) -> Finding:
    if faults:
        return failed(check, " ".join(faults), fix, trial)
    return passed(check, success, observed=trial)


def _overrun(who: str, fill: Fill) -> list[str]:
    if fill.allocated > LIMIT:
        return [f"{who} allocated {mib(fill.allocated)} under a limit of {mib(LIMIT)}."]
    if fill.code != OUT_OF_MEMORY:
        return [f"{who} got CUDA error {fill.code} at its limit, not out of memory."]
    if fill.allocated < LIMIT - LARGEST_CONTEXT - STEP:
        return [f"{who} could allocate only {mib(fill.allocated)} of its {mib(LIMIT)}."]
    return []


def judge_limit(trial: LimitTrial) -> Iterator[Finding]:
    faults = _overrun("A process", trial.first) or _overrun("A restarted process", trial.after_restart)
    if not faults and (together := trial.first.allocated + trial.second_allocated) > LIMIT:
        faults = [f"Two processes in one cgroup allocated {mib(together)} under a limit of {mib(LIMIT)}."]
    success = (
        f"Under a limit of {mib(LIMIT)}, a process got {mib(trial.first.allocated)} beside its context "
        f"({mib(trial.context_charged)}). The limit held for a second process, and after a restart."
    )
    yield _verdict("limit", trial, faults, success, _NO_FRACTIONS)

    faults = _overrun("A neighbour", trial.neighbour)
    if trial.first_afterwards != 0:
        faults.append(
            f"A process's next call gave {trial.first_afterwards} once its neighbour had filled up."
        )
    success = f"Beside a full cgroup, another got its own {mib(trial.neighbour.allocated)} and harmed nobody."
    yield _verdict("isolation", None, faults, success, _NO_FRACTIONS)


def judge_view(trial: ViewTrial) -> Iterator[Finding]:
    """How the driver counts its reserved memory in a limited total is not documented."""
    shown = {"CUDA": trial.cuda, "NVML": trial.nvml_v2, "nvidia-smi": trial.nvidia_smi}
    faults = [
        f"{name} shows {mib(total)} under a limit of {mib(LIMIT)}."
        for name, total in shown.items()
        if total is not None and abs(total - LIMIT) > (0 if name == "CUDA" else trial.reserved + MIB)
    ]
    seen = ", ".join(f"{name} {mib(total)}" for name, total in shown.items() if total is not None)
    success = f"The GPU's size shows as the limit: {seen}. NVML's older call shows {mib(trial.nvml_v1)}."
    yield _verdict(
        "view", trial, faults, success, f"Size workloads by hand, not from the GPU's total. {REPORT}"
    )
    for name in (name for name, total in shown.items() if total is None):
        yield skipped("view", f"{name} gave no size.")


def judge_calls(trial: CallsTrial) -> Iterator[Finding]:
    faults = []
    if trial.whole_mib_read != trial.whole_mib_set:
        faults = [
            f"{trial.whole_mib_set} read back as {trial.whole_mib_read}, so the plugin would refuse it."
        ]
    odd = "are kept" if trial.odd_bytes_read == trial.odd_bytes_set else "are rounded or refused"
    success = (
        f"Whole MiB read back exactly; odd bytes {odd}. NVML's codes: {trial.set_below_use} for a limit "
        f"below use, {trial.set_above_total} above the GPU's size, {trial.set_without_controller} without "
        f"the controller, {trial.set_on_missing_cgroup} for a missing cgroup."
    )
    yield _verdict("limit-calls", trial, faults, success, REPORT)


def judge_managed(trial: ManagedTrial) -> Iterator[Finding]:
    if trial.code:
        message = (
            f"{mib(trial.asked)} of managed memory was refused under the limit, with CUDA error {trial.code}."
        )
    else:
        unwritten = "" if trial.written == 0 else " The GPU did not write to it, so more may escape."
        message = (
            f"Under a limit of {mib(LIMIT)}, {mib(trial.asked)} of managed memory was granted. It took "
            f"{mib(trial.taken_from_gpu)} of the GPU, and {mib(trial.charged)} counted.{unwritten}"
        )
    yield noted("managed-memory", message, observed=trial)


def judge_survival(trial: SurvivalTrial) -> Iterator[Finding]:
    if trial.after == trial.before:
        message = (
            "A limit outlived this process closing NVML. Others may have held the driver open meanwhile."
        )
        yield noted("survival", message, observed=trial)
        return
    read = trial.after if isinstance(trial.after, Limits) else f"NVML error {trial.after}"
    fix = "Turn persistence mode on, so that limits last while gpufrac's pods restart."
    yield warned("survival", f"Once NVML had been closed, a limit read as {read}.", fix, trial)


def judge_sharing(trial: SharingTrial) -> Iterator[Finding]:
    faults = _overrun("An MPS client", trial.fill)
    if trial.client_under_mps is False:
        faults.append("A client of the daemon ran without MPS.")
    if not is_capped(trial.client_sms, trial.all_sms, PERCENT):
        faults.append(f"At {PERCENT}%, a client had {trial.client_sms} of {trial.all_sms} SMs.")
    if trial.client_listed is False:
        faults.append(
            "NVML does not list an MPS client as one, so the plugin could mistake it for a lost one."
        )
    success = (
        f"At {PERCENT}% and {mib(LIMIT)}, a client had {trial.client_sms} of {trial.all_sms} SMs and "
        f"{mib(trial.fill.allocated)} beside its context. The server took {mib(trial.server_memory)}."
    )
    yield _verdict("mps", trial, faults, success, _NO_SHARING)
    if trial.client_listed is None:
        yield skipped(
            "mps", "NVML does not list this process's children.", "Run this in the host's PID namespace."
        )


def judge_commands(trial: CommandsTrial) -> Iterator[Finding]:
    faults = []
    for module, columns in _COLUMNS.items():
        outcome = trial.as_administrator[f"{module} list --format=csv"]
        header = outcome.output.partition("\n")[0]
        cells = dict(enumerate(header.lower().split(",")))
        if outcome.status != 0 or any(word not in cells.get(place, "") for place, word in columns.items()):
            faults.append(
                f"`{module} list` lacks the columns that the plugin reads: {header or 'no output'}."
            )
    yield _verdict(
        "mps-commands", trial, faults, "The lists have the columns that the plugin reads.", _NO_SHARING
    )
    if harmful := [
        line for line, outcome in trial.as_client.items() if " other " in line and outcome.status == 0
    ]:
        message = (
            f"Through its own socket, a root container can change a neighbour's namespace: `{harmful[0]}`."
        )
        yield warned("mps-commands", message, "Run sm-sharing containers as a user other than root.")


def judge_reclaim(check: str, trial: ReclaimTrial) -> Iterator[Finding]:
    if trial.free_before >= RECLAIMED:
        message = (
            f"The processes above their request left {mib(trial.free_before)} free, so nothing had to be "
            "taken back."
        )
        yield skipped(check, message, observed=trial)
        return
    victims = [each for each in trial.borrowers if each.afterwards != 0]
    faults = []
    if trial.owner.code:
        faults.append(
            f"A process got CUDA error {trial.owner.code} within its request, while others were above theirs."
        )
    elif not victims:
        faults.append("A process got memory on a full GPU, yet no process above its request lost any.")
    elif any(each.still_listed and not each.exited for each in victims):
        faults.append("NVML still lists an evicted process, so the plugin would not notice and restart it.")
    success = ""
    if victims:
        which = "older" if victims[0] is trial.borrowers[0] else "younger"
        how_many = f"the {which} of two" if len(victims) == 1 else len(victims)
        who = f"{how_many} processes above their request"
        fate = (
            "The evicted process exited"
            if victims[0].exited
            else f"The evicted process's next call gave {victims[0].afterwards}"
        )
        success = f"A process reclaimed {mib(RECLAIMED)} from {who} in {trial.seconds * 1000:.0f} ms. {fate}."
    yield _verdict(check, trial, faults, success, _NO_BURST)


def judge_outsiders(trial: ReclaimTrial) -> Iterator[Finding]:
    evicted = any(each.afterwards != 0 for each in trial.borrowers)
    message = (
        f"A process above its request that avoids MPS was {'' if evicted else 'not '}evicted. gpufrac "
        "assumes it cannot be."
    )
    yield noted("reclaim/no-mps", message, observed=trial)


def judge_losses(trial: LossTrial) -> Iterator[Finding]:
    faults = []
    if trial.after_neighbour_killed != 0:
        faults.append(
            f"A client's next call gave {trial.after_neighbour_killed} after an idle neighbour was killed."
        )
    if trial.time_sliced_after_daemon_killed != 0:
        faults.append(
            f"A time-sliced client's next call gave {trial.time_sliced_after_daemon_killed} after the daemon "
            "was killed, but the plugin expects it to carry on."
        )
    if trial.new_client_under_mps is False:
        faults.append("After a restart of the daemon, a new client ran without MPS.")
    if not trial.daemon_exits_when_input_ends:
        faults.append("The daemon outlives its input, and so could outlive its supervisor.")
    success = (
        f"A client's next call gave {trial.after_server_killed} once its server was killed, and "
        f"{trial.sharing_after_daemon_killed} once the daemon was. A new daemon "
        f"{'kept' if trial.directory_kept_inode else 'replaced'} the namespace's directory."
    )
    yield _verdict("mps-loss", trial, faults, success, REPORT)
