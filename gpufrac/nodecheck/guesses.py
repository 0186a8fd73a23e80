"""Where NVIDIA's sources are silent: what the simulator does, and how to read the real answer from a trial.

Many guesses are the worse answer on purpose, so a refuted one is news for gpufrac's maintainers, and no
fault of the machine.
"""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gpufrac.doctor.findings import Unreadable
from gpufrac.nodecheck.guess_trials import (
    EntriesTrial,
    EveryGpuTrial,
    PidsTrial,
    ProtocolTrial,
    Queries,
    SmiTrial,
)
from gpufrac.selftest.bench import Answer
from gpufrac.selftest.limit_trials import LIMIT, CallsTrial, ViewTrial
from gpufrac.selftest.mps_trials import RECLAIMED, SERVER, CommandsTrial, ReclaimTrial
from gpufrac.selftest.verdicts import mib
from kubelet_plugin.host.nvml import NOT_SUPPORTED, UNLIMITED, Limits

_NVML_CODES = {
    0: "SUCCESS",
    2: "INVALID_ARGUMENT",
    3: "NOT_SUPPORTED",
    4: "NO_PERMISSION",
    6: "NOT_FOUND",
    12: "LIBRARY_NOT_FOUND",
    13: "FUNCTION_NOT_FOUND",
    17: "OPERATING_SYSTEM",
}
_INVALID_ARGUMENT, _OPERATING_SYSTEM = 2, 17
_MPS_RPC_FAILURE = 806
_FABRIC_STATES = ("not supported", "not started", "in progress", "completed")
_HOPPER = (9, 0)
_NEEDS_A_LOST_GPU = "it takes a GPU that is lost, and this check harms none"
_NEEDS_A_LAYOUT = "it takes a change of a GPU's MIG mode or layout, and this check makes none"

# Whether the driver did as the simulator does, and what it did.
Seen = tuple[bool, str]


class Outcome(StrEnum):
    CONFIRMED = "confirmed"
    REFUTED = "refuted"
    NOT_TESTABLE = "not testable"


class NotTestableError(Exception):
    pass


@dataclass(frozen=True)
class Guess:
    name: str
    simulator: str
    # The trial that settles it, and how to read what that observed. Or else, why none can.
    trial: str | Unreadable
    read: Callable[[Any], Seen] | None = None
    # The only cgroup backend that it is about.
    backend: str | None = None


@dataclass(frozen=True)
class Result:
    name: str
    simulator: str
    outcome: Outcome
    # What was seen, or why nothing could be.
    detail: str


def settle(guess: Guess, observed: Mapping[str, object], backend: str | None) -> Result:
    """`observed` has, by its name, what each trial observed or an Unreadable."""
    trial = observed[guess.trial] if isinstance(guess.trial, str) else guess.trial
    try:
        if isinstance(trial, Unreadable):
            raise NotTestableError(trial.reason)
        if guess.backend not in (None, backend):
            raise NotTestableError(f"this driver keeps limits in {backend}")
        assert guess.read is not None
        holds, seen = guess.read(trial)
    except NotTestableError as error:
        return Result(guess.name, guess.simulator, Outcome.NOT_TESTABLE, str(error))
    return Result(guess.name, guess.simulator, Outcome.CONFIRMED if holds else Outcome.REFUTED, seen)


def _nvml(answer: Limits | int) -> str:
    if isinstance(answer, Limits):
        return f"soft {answer.soft} and hard {'MAX' if answer.hard == UNLIMITED.hard else answer.hard}"
    return _NVML_CODES.get(answer, f"NVML error {answer}")


def _answers(seen: Limits | int, expected: Limits | int) -> Seen:
    return seen == expected, _nvml(seen)


def _require_an_end(answer: Answer) -> None:
    if answer.status is None or not 0 <= answer.status < 126:
        raise NotTestableError("the program hung, crashed or could not be run")


def _said(answer: Answer) -> str:
    _require_an_end(answer)
    streams = {"standard output": answer.output, "standard error": answer.errors}
    printed = [f"{text.strip()[:120]!r} on {name}" for name, text in streams.items() if text.strip()]
    return f"status {answer.status}, and {' and '.join(printed) or 'no output'}"


def _is_refused(answer: Answer) -> Seen:
    return answer.status != 0, _said(answer)


def _rounding(trial: CallsTrial) -> Seen:
    read = trial.odd_bytes_read
    return read == trial.odd_bytes_set, f"{_nvml(trial.odd_bytes_set)} gave {_nvml(read)}"


def _never_set(trial: EntriesTrial) -> Seen:
    if trial.never_set is None:
        raise NotTestableError("every new cgroup read as having limits, and each may have inherited them")
    return _answers(trial.never_set, NOT_SUPPORTED)


def _inherited(trial: EntriesTrial) -> Seen:
    if trial.inherited is None:
        raise NotTestableError(
            "no new cgroup was seen to inherit, but the kernel need not reuse an address soon"
        )
    return True, f"a new cgroup read as {_nvml(trial.inherited)}, where another had no entry"


def _limited_view(trial: ViewTrial) -> Seen:
    shown = {"NVML less reserved": trial.nvml_v2, "nvidia-smi": trial.nvidia_smi, "CUDA": trial.cuda_device}
    if silent := [name for name, size in shown.items() if size is None]:
        raise NotTestableError(f"{silent[0]} gave no size")
    seen = ", ".join(f"{name} {mib(size)}" for name, size in shown.items())
    return set(shown.values()) == {LIMIT}, f"under a limit of {mib(LIMIT)}: {seen}"


def _older_view(trial: ViewTrial) -> Seen:
    if trial.nvml_v1 is None:
        raise NotTestableError("the call gave no size")
    return trial.nvml_v1 > LIMIT + trial.reserved, f"{mib(trial.nvml_v1)} under a limit of {mib(LIMIT)}"


def _on_each(seen: Sequence[Seen], otherwise: str) -> Seen:
    if not seen:
        raise NotTestableError(otherwise)
    return all(holds for holds, _ in seen), "; ".join(dict.fromkeys(text for _, text in seen))


def _numa(gpus: Sequence[Queries]) -> Seen:
    seen = [_answers(gpu.numa_code, 0 if gpu.unified_memory else NOT_SUPPORTED) for gpu in gpus]
    return _on_each(seen, "no GPU answers")


def _fabric(gpus: Sequence[Queries]) -> Seen:
    seen = []
    for gpu in gpus:
        state = dict(enumerate(_FABRIC_STATES)).get(gpu.fabric_state, str(gpu.fabric_state))
        answer = _nvml(gpu.fabric_code) if gpu.fabric_code else f"the state {state!r}"
        has_fabric = bool(gpu.compute_capability and gpu.compute_capability >= _HOPPER)
        if gpu.fabric_code or state not in ("not started", "in progress"):
            seen.append((answer == ("the state 'completed'" if has_fabric else _nvml(NOT_SUPPORTED)), answer))
    return _on_each(seen, "no GPU has finished joining its fabric")


def _cuda_version(gpus: Sequence[Queries]) -> Seen:
    seen = [
        ((gpu.cuda_version_code == 0) == gpu.loader_finds_cuda, _nvml(gpu.cuda_version_code))
        for gpu in gpus
        if gpu.cuda_version_code or not gpu.loader_finds_cuda
    ]
    return _on_each(seen, "the loader finds libcuda.so.1 on this machine" if gpus else "no GPU answers")


def _pids(trial: PidsTrial) -> Seen:
    if not trial.outside or trial.inside is None:
        raise NotTestableError("NVML does not list even this check's own process")
    return trial.inside == 0, f"{trial.inside} of {trial.outside} listed"


def _smi_table(trial: SmiTrial) -> Seen:
    if not trial.table:
        raise NotTestableError("no part of its table is known to be free of other people's processes")
    line = next((line for line in trial.table if "MiB /" in line), "no line with memory")
    return trial.product in line, " ".join(line.split())


def _compute_policy(trial: SmiTrial) -> Seen:
    answer = trial.compute_policy
    layout = re.fullmatch(r"\s*GPU\s+Timeslice\s+\d+\s+\w+\s*", answer.output)
    return bool(layout), _said(answer)


def _help(answer: Answer) -> Seen:
    _require_an_end(answer)
    streams = "standard output" if answer.output.strip() else "standard error"
    return (answer.status, streams) == (1, "standard error"), f"status {answer.status}, on {streams}"


def _v3_help(answer: Answer) -> Seen:
    _require_an_end(answer)
    words = re.findall(r"--protocol|\b(?:namespace|server (?:create|list))\b", answer.output + answer.errors)
    return set(words) == {"--protocol"}, f"it names {', '.join(dict.fromkeys(words)) or 'neither'}"


def _mistakes(trial: ProtocolTrial) -> Seen:
    seen = [
        (answer.status == 1 and bool(answer.errors.strip()), f"`{line}`: {_said(answer)}")
        for line, answer in trial.mistakes.items()
    ]
    return next((each for each in seen if not each[0]), seen[0])


def _rows(answer: Answer) -> list[list[str]]:
    if answer.status != 0:
        raise NotTestableError(f"the list gave {_said(answer)}")
    return [[cell.strip() for cell in row] for row in csv.reader(answer.output.splitlines())]


def _unset_value(trial: ProtocolTrial) -> Seen:
    """The trial's namespace has no percentage."""
    row = next((row for row in _rows(trial.namespaces) if row[:1] == ["own"]), [])
    return row[4:5] == ["-"], ",".join(row) or "no row for the namespace"


def _quoting(trial: ProtocolTrial) -> Seen:
    if trial.row_with_comma is None:
        raise NotTestableError("no cell could be given a comma")
    return any("," in cell for cell in next(csv.reader([trial.row_with_comma]))), trial.row_with_comma


def _client_row(trial: ProtocolTrial, pid: int, server: str, namespace: str) -> Seen:
    rows = [row for row in _rows(trial.clients) if str(pid) in row]
    holds = [(len(row), row[:2], row[3:4]) for row in rows] == [(5, [str(pid), server], [namespace])]
    return holds, "; ".join(",".join(row)[:60] for row in rows) or "no row for the client"


def _statuses(trial: ProtocolTrial) -> Seen:
    return trial.statuses in (["Initializing", "Ready"], ["Ready"]), ", then ".join(trial.statuses) or "none"


def _namespace_directory(trial: ProtocolTrial) -> Seen:
    if trial.namespace_over_directory.status != 0:
        return False, _said(trial.namespace_over_directory)
    return trial.directory_was_replaced, "it was replaced" if trial.directory_was_replaced else "it was kept"


def _stale_socket(started: bool) -> Seen:
    return not started, "it started" if started else "it exited"


def _every_gpu(trial: EveryGpuTrial) -> Seen:
    if not trial.opened:
        raise NotTestableError("the server took no memory by which to tell")
    return trial.opened == trial.gpus, f"it took memory on {trial.opened} of {trial.gpus}"


def _namespace_socket(trial: CommandsTrial) -> Seen:
    allowed = [line for line, outcome in trial.as_client.items() if outcome.status == 0]
    holds = [line.split()[:3] for line in allowed] == [["namespace", verb, "own"] for verb in ("get", "set")]
    return holds, f"it allowed {', '.join(f'`{line}`' for line in allowed) or 'nothing'}"


def _daemon_socket(trial: ProtocolTrial) -> Seen:
    if trial.as_another_user is None:
        raise NotTestableError("the program cannot be run as another user here")
    return trial.as_another_user.status == 0, _said(trial.as_another_user)


def _next_call(seen: int | str, expected: int) -> Seen:
    return seen == expected, f"its next call gave {seen}"


def _evicted(trial: ReclaimTrial, expected: Sequence[bool]) -> Seen:
    if trial.free_before >= RECLAIMED:
        raise NotTestableError("the processes above their request could not fill the GPU")
    evicted = [each.afterwards != 0 for each in trial.borrowers]
    who = " and the ".join(name for name, was in zip(("older", "younger"), evicted, strict=True) if was)
    seen = (
        f"{f'the {who}' if who else 'nobody'} was evicted, and an allocation within the request gave "
        f"{trial.owner.code}"
    )
    return evicted == expected and (trial.owner.code == 0) == any(expected), seen


GUESSES = (
    Guess(
        "limit-below-use",
        "On `misc`, a hard limit below current use gives `INVALID_ARGUMENT`",
        "limit-calls",
        lambda trial: _answers(trial.set_below_use, _INVALID_ARGUMENT),
        "misc",
    ),
    Guess(
        "limit-below-use-dmem",
        "On `dmem`, a hard limit below current use is accepted",
        "limit-calls",
        lambda trial: _answers(trial.set_below_use, 0),
        "dmem",
    ),
    Guess(
        "limit-never-set",
        "On `misc`, Get with no limit set gives `NOT_SUPPORTED`",
        "entries",
        _never_set,
        "misc",
    ),
    Guess(
        "limit-cleared",
        "On `misc`, a cleared limit reads back as 0 and MAX",
        "limit-calls",
        lambda trial: _answers(trial.get_after_clearing, UNLIMITED),
        "misc",
    ),
    Guess(
        "limit-inherited",
        "On `misc`, the next new cgroup gets a dead cgroup's address, and so its limit, cleared or not",
        "entries",
        _inherited,
        "misc",
    ),
    Guess("limit-rounding", "A limit is never rounded", "limit-calls", _rounding),
    Guess(
        "limit-on-mig",
        "A limit on a GPU with MIG on gives `NOT_SUPPORTED`",
        "mig",
        lambda code: _answers(code, NOT_SUPPORTED),
    ),
    Guess(
        "limit-on-directory",
        "A limit call on a directory that is no cgroup gives `OPERATING_SYSTEM`",
        "entries",
        lambda trial: _answers(trial.on_plain_directory, _OPERATING_SYSTEM),
    ),
    Guess(
        "limited-view",
        "In a limited cgroup, `nvmlDeviceGetMemoryInfo_v2`, `nvidia-smi` and `cuDeviceTotalMem` show the "
        "limit, with nothing reserved",
        "view",
        _limited_view,
    ),
    Guess(
        "limited-view-v1",
        "In a limited cgroup, the older `nvmlDeviceGetMemoryInfo` shows the whole GPU",
        "view",
        _older_view,
    ),
    Guess(
        "numa-node",
        "`nvmlDeviceGetNumaNodeId` gives `NOT_SUPPORTED`, except with unified memory",
        "queries",
        _numa,
    ),
    Guess(
        "fabric-state",
        "Hopper and later report a completed fabric state. Older GPUs, and those with unified memory, give "
        "`NOT_SUPPORTED`",
        "queries",
        _fabric,
    ),
    Guess(
        "cuda-version",
        "`nvmlSystemGetCudaDriverVersion_v2` fails unless `libcuda.so.1` is on the loader's path",
        "queries",
        _cuda_version,
    ),
    Guess(
        "foreign-processes",
        "A process outside the caller's pid namespace is missing from process lists",
        "pids",
        _pids,
    ),
    Guess(
        "foreign-samples",
        "A process outside the caller's pid namespace has pid 0 in utilisation samples",
        Unreadable("only a process that runs kernels has samples, and this check runs none"),
    ),
    Guess("smi-table", "`nvidia-smi` shows a GPU's name and its memory on one line", "smi", _smi_table),
    Guess(
        "smi-compute-policy",
        "`nvidia-smi compute-policy -l` prints `GPU Timeslice`, and then a line for each GPU",
        "smi",
        _compute_policy,
    ),
    Guess(
        "smi-reset",
        "`nvidia-smi --gpu-reset` refuses while any process has an NVML handle",
        Unreadable("if the guess is wrong, trying it resets the GPU"),
    ),
    Guess("mps-help", "MPS's help is on standard error, with status 1", "mps-help", _help),
    Guess("mps-help-v3", "With v3, the help names `--protocol`, and no command", "mps-help-v3", _v3_help),
    Guess(
        "mps-no-protocol",
        "A v3 command that names no protocol is refused, although NVIDIA's guide says that it follows the "
        "running daemon",
        "mps-protocol",
        lambda trial: _is_refused(trial.without_protocol),
    ),
    Guess(
        "mps-errors",
        "An MPS error is exit status 1 and a line on standard error, also for a repeated create or delete",
        "mps-protocol",
        _mistakes,
    ),
    Guess("mps-unset-value", "In MPS's lists, an unset value is `-`", "mps-protocol", _unset_value),
    Guess("mps-quoting", "In MPS's lists, a CSV cell with commas is quoted", "mps-protocol", _quoting),
    Guess(
        "mps-client-list",
        "`client list` has a row for each client and GPU: pid, server, device, namespace, command",
        "mps-protocol",
        lambda trial: _client_row(trial, trial.sharing_pid, SERVER, "own"),
    ),
    Guess(
        "mps-own-context",
        "In `client list`, a client with its own context has `-` as server and namespace",
        "mps-protocol",
        lambda trial: _client_row(trial, trial.own_context_pid, "-", "-"),
    ),
    Guess(
        "mps-server-status",
        "A new server is `Ready`, after a moment of `Initializing` at most",
        "mps-protocol",
        _statuses,
    ),
    Guess(
        "mps-server-directory",
        "`server create` refuses a directory that exists",
        "mps-protocol",
        lambda trial: _is_refused(trial.server_over_directory),
    ),
    Guess(
        "mps-namespace-directory",
        "`namespace create` replaces a directory that exists",
        "mps-protocol",
        _namespace_directory,
    ),
    Guess(
        "mps-stale-socket",
        "A stale `<pipe>/control` stops a legacy daemon from starting",
        "mps-stale-socket",
        _stale_socket,
    ),
    Guess(
        "mps-stale-socket-v3",
        "A stale `<pipe>/control` stops a v3 daemon from starting",
        "mps-stale-socket-v3",
        _stale_socket,
    ),
    Guess(
        "mps-every-gpu",
        "A v3 server without `--allowed-devices` opens every GPU",
        "mps-every-gpu",
        _every_gpu,
    ),
    Guess(
        "mps-bad-gpu",
        "A v3 server without `--allowed-devices` fails if a GPU is lost or has MIG on",
        Unreadable("it would start a server on a GPU of which nobody can tell that it is idle"),
    ),
    Guess(
        "mps-namespace-socket",
        "Through a namespace's socket, root may `namespace get` and `set` that namespace, and nothing else",
        "mps-commands",
        _namespace_socket,
    ),
    Guess(
        "mps-daemon-socket",
        "Any user may do anything through the daemon's own socket",
        "mps-protocol",
        _daemon_socket,
    ),
    Guess(
        "mps-dead-server",
        "When their server dies, sharing clients lose their memory and get 806",
        "mps-loss",
        lambda trial: _next_call(trial.after_server_killed, _MPS_RPC_FAILURE),
    ),
    Guess(
        "mps-dead-daemon",
        "When the daemon dies with its servers, sharing clients lose their memory and get 806",
        "mps-loss",
        lambda trial: _next_call(trial.sharing_after_daemon_killed, _MPS_RPC_FAILURE),
    ),
    Guess(
        "mps-outlived-daemon",
        "When the daemon dies, clients with their own context carry on",
        "mps-loss",
        lambda trial: _next_call(trial.time_sliced_after_daemon_killed, 0),
    ),
    Guess(
        "mps-faulted-server",
        "A faulted server shows as `FAULT`. Its clients get 719, and keep their memory and their place in "
        "lists until they exit",
        Unreadable("it takes a kernel that faults, which would raise an Xid on this machine"),
    ),
    Guess(
        "victim-order",
        "Reclaim evicts the oldest process first, at once",
        "reclaim/time-slicing",
        lambda trial: _evicted(trial, [True, False]),
    ),
    Guess(
        "victim-outside-mps",
        "A process outside MPS is never evicted",
        "reclaim/no-mps",
        lambda trial: _evicted(trial, [False, False]),
    ),
    Guess(
        "victim-without-limit",
        "A process whose cgroup never had a limit is never evicted",
        "reclaim/no-limit",
        lambda trial: _evicted(trial, [False, False]),
    ),
    Guess(
        "victim-after-restart",
        "A process that has outlived its daemon is never evicted",
        "reclaim/orphans",
        lambda trial: _evicted(trial, [False, False]),
    ),
    Guess(
        "lost-gpu",
        "A lost GPU's handle, and every event wait that includes it, give `GPU_IS_LOST`. Its processes get "
        "999. It comes back without limits or settings",
        Unreadable(_NEEDS_A_LOST_GPU),
    ),
    Guess(
        "lost-gpu-toolkit",
        "A lost or hung GPU fails `nvidia-ctk cdi generate`",
        Unreadable(_NEEDS_A_LOST_GPU),
    ),
    Guess(
        "xid-recovery",
        "Any Xid but 8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 94 and 109 sets the recovery action to a GPU "
        "reset",
        Unreadable("it takes a real fault, and this check causes none"),
    ),
    Guess(
        "mig-index-gap",
        "MIG device indexes have a gap, and an index stays with its device when another is destroyed",
        Unreadable(_NEEDS_A_LAYOUT),
    ),
    Guess(
        "mig-wrong-handle",
        "A call that is only for a GPU gives `INVALID_ARGUMENT` on a MIG device, as does every call on a"
        " destroyed one",
        Unreadable(_NEEDS_A_LAYOUT),
    ),
    Guess(
        "mig-same-uuid",
        "A new MIG device in the place of an old one gets its UUID, even with another profile",
        Unreadable(_NEEDS_A_LAYOUT),
    ),
    Guess(
        "mig-cap-nodes",
        "A new instance has no nodes in `/dev/nvidia-caps` until `nvidia-smi` runs on the host, whatever"
        " else calls NVML",
        Unreadable(_NEEDS_A_LAYOUT),
    ),
    Guess(
        "mig-no-event",
        "No event tells of a change of layout: `nvmlEventMigConfigChange` is not supported",
        Unreadable(_NEEDS_A_LAYOUT),
    ),
    Guess(
        "mig-mode-in-use",
        "MIG cannot be turned on or off while any process has an NVML handle",
        Unreadable(_NEEDS_A_LAYOUT),
    ),
)
