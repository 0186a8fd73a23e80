"""Trials that only the simulator's guesses need. They only observe: an int is an NVML code."""

import csv
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.devices import WithheldReason
from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from gpufrac.nodecheck import nvml_probe
from gpufrac.selftest.bench import Answer, Bench, DaemonExitedError, ask
from gpufrac.selftest.interruption import pause
from gpufrac.selftest.limit_trials import LIMIT, opened, or_code
from gpufrac.selftest.mps_trials import SERVER, ReclaimTrial, namespace, try_reclaim
from kubelet_plugin.devices.discovery import Hardware, scratch_cgroup
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.mps_protocol import PROGRAM
from kubelet_plugin.host.nvml import UNLIMITED, Device, Limits
from kubelet_plugin.mps.control import control_for

_MOST_CGROUPS = 64
# The kernel frees a cgroup a moment after its removal.
_FREEING_SECONDS = 0.05
_NOBODY = 65534
_SECONDS = 20


@dataclass(frozen=True)
class Queries:
    """See `nvml_probe`."""

    numa_code: int
    fabric_code: int
    fabric_state: int
    cuda_version_code: int
    loader_finds_cuda: bool
    processes_listed: int | None
    # None for a GPU that discovery left out.
    compute_capability: tuple[int, int] | None = None
    unified_memory: bool = False


@dataclass(frozen=True)
class SmiTrial:
    product: str
    # Without its list of processes.
    table: Sequence[str]
    compute_policy: Answer


@dataclass(frozen=True)
class EntriesTrial:
    # By the first new cgroup that had no entry; None if all had one.
    never_set: int | None
    # By a new cgroup, after one with a cleared limit had been removed; None if none had an entry.
    inherited: Limits | None
    on_plain_directory: Limits | int


@dataclass(frozen=True)
class PidsTrial:
    """How many processes NVML lists while there is one."""

    outside: int | None
    inside: int | None


@dataclass(frozen=True)
class ProtocolTrial:
    # Each status of a new server, until it had started.
    statuses: Sequence[str]
    mistakes: Mapping[str, Answer]
    without_protocol: Answer
    namespaces: Answer
    clients: Answer
    sharing_pid: int
    own_context_pid: int
    server_over_directory: Answer
    namespace_over_directory: Answer
    directory_was_replaced: bool
    # Of a server whose cell of devices has a comma; None if there can be no such server.
    row_with_comma: str | None
    # None if the program cannot be run as another user, or in that way.
    as_another_user: Answer | None


@dataclass(frozen=True)
class EveryGpuTrial:
    gpus: int
    opened: int


def query(root: DriverRoot, index: int, wrapper: Sequence[str] = ()) -> Queries:
    command = [*wrapper, sys.executable, "-I", "-S", nvml_probe.__file__, str(root.library), str(index)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    if done.returncode:
        raise GpufracError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    return Queries(**json.loads(done.stdout))


def try_queries(hardware: Hardware, unhealthy: Collection[str]) -> list[Queries]:
    """They only read, so a GPU in use is asked too."""
    descriptions = [gpu.description for gpu in hardware.machine.gpus.values() if gpu.name not in unhealthy]
    return [
        replace(query(hardware.root, each.index), compute_capability=each.compute_capability)
        for each in descriptions
    ] + [
        replace(query(hardware.root, index), unified_memory=True)
        for index in left_out_for(hardware, WithheldReason.UNIFIED_MEMORY)
    ]


def left_out_for(hardware: Hardware, reason: WithheldReason) -> list[int]:
    return [index for index, each in hardware.left_out.items() if each.why.reason is reason]


def try_smi(root: DriverRoot, uuid: str, product: str) -> SmiTrial:
    """Only the lines that are known to name no process are kept."""
    table = root.run([root.require("nvidia-smi"), "-i", uuid])
    above_processes = re.split(r"(?i)\bprocesses\b|\bprocess name\b|\bpid\b", table, maxsplit=1)
    lines = above_processes[0].splitlines()[:-1] if len(above_processes) > 1 else []
    return SmiTrial(product, lines, ask(root, "nvidia-smi", f"compute-policy -i {uuid} -l"))


def try_limit_on_mig(hardware: Hardware, device: Device) -> int:
    with scratch_cgroup(hardware.hierarchy) as cgroup:
        if code := or_code(lambda: device.set_limits(cgroup, Limits(0, LIMIT))):
            return code
        device.set_limits(cgroup, UNLIMITED)
    return 0


def try_entries(bench: Bench) -> EntriesTrial:
    """The entry that it leaves for a new cgroup to inherit is a cleared one, which binds nobody."""
    never_set = inherited = None
    with ExitStack() as held:
        with suppress(GpufracError):
            never_set = _cgroup_without_entry(bench)[1]
        if never_set is not None:
            with scratch_cgroup(bench.hierarchy) as doomed:
                bench.device.set_limits(doomed, UNLIMITED)
            for _ in range(_MOST_CGROUPS):
                pause(bench.stop, _FREEING_SECONDS)
                read = _read(bench, held.enter_context(scratch_cgroup(bench.hierarchy)))
                if isinstance(read, Limits):
                    inherited = read
                    break
    return EntriesTrial(never_set, inherited, _read(bench, bench.directory))


def try_unlimited_borrowers(bench: Bench) -> ReclaimTrial:
    return try_reclaim(bench, Mode.TIME_SLICING, borrowers_cgroup=_cgroup_without_entry(bench)[0])


def try_orphaned_borrowers(bench: Bench) -> ReclaimTrial:
    return try_reclaim(bench, Mode.TIME_SLICING, restart_daemon=True)


def try_pids(bench: Bench) -> PidsTrial:
    opened(bench.probe(bench.cgroup()))
    outside = query(bench.root, bench.device.index)
    inside = query(bench.root, bench.device.index, ["unshare", "--pid", "--fork", "--kill-child"])
    return PidsTrial(outside.processes_listed, inside.processes_listed)


def try_stale_socket(bench: Bench, protocol: int) -> bool:
    """Whether the daemon starts. One that does not must start without the socket, or this proves nothing."""
    control = control_for(protocol, bench.root, bench.mps)
    bench.mps.make_pipe_directory()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path := bench.mps.pipe / "control"))
    with suppress(DaemonExitedError):
        bench.launch_mps(control)
        return True
    path.unlink(missing_ok=True)
    bench.launch_mps(control)
    return False


def try_protocol(bench: Bench) -> ProtocolTrial:
    bench.start_mps()
    environment, server = bench.control.environment(), f"--server={SERVER}"
    on_our_gpu = f"--uid=0 --allowed-devices={bench.gpu.uuid}"

    def command(line: str) -> Answer:
        pause(bench.stop)
        return ask(bench.root, PROGRAM, line, environment)

    statuses: dict[str, None] = {}

    def has_started() -> bool:
        rows = csv.reader(command("server list --format=csv,noheader").output.splitlines())
        statuses.update(dict.fromkeys(row[3].strip() for row in rows if len(row) > 3))
        return SERVER in (servers := bench.control.servers()) and servers[SERVER].ready

    command(f"server create {SERVER} {on_our_gpu}")
    bench.wait(has_started, _SECONDS)
    has_started()  # It may have started between that function's two lists.
    sharing = bench.probe(bench.cgroup(), namespace(bench, "own"))
    own_context = bench.probe(bench.cgroup(), bench.mps.pipe)
    opened(sharing)
    opened(own_context)
    repeats = (f"server create {SERVER} {on_our_gpu}", f"namespace create own {server}")
    absentees = ("server delete absent", f"namespace delete absent {server}")
    unnamed = {name: value for name, value in environment.items() if name != "CUDA_MPS_PROTOCOL_VERSION"}
    (bench.mps.pipe / "early").mkdir()
    (directory := bench.mps.pipe / SERVER / "early").mkdir()
    held = bench.hold_open(directory)
    return ProtocolTrial(
        statuses=list(statuses),
        mistakes={line: command(line) for line in (*repeats, *absentees)},
        without_protocol=ask(bench.root, PROGRAM, "server list", unnamed),
        namespaces=command(f"namespace list {server} --format=csv"),
        clients=command("client list --format=csv"),
        sharing_pid=sharing.process.pid,
        own_context_pid=own_context.process.pid,
        server_over_directory=command(f"server create early {on_our_gpu}"),
        namespace_over_directory=command(f"namespace create early {server}"),
        directory_was_replaced=not (directory.exists() and os.path.samestat(held, directory.stat())),
        row_with_comma=_row_with_comma(bench),
        as_another_user=_as_another_user(bench),
    )


def try_every_gpu(bench: Bench, hardware: Hardware) -> EveryGpuTrial:
    """For a machine whose GPUs are all idle."""
    devices = list(hardware.devices.values())
    bench.launch_mps(bench.control, every_gpu=True)
    free = [device.memory().free for device in devices]
    namespace(bench, "own")
    taken = [before - device.memory().free for before, device in zip(free, devices, strict=True)]
    return EveryGpuTrial(len(devices), sum(size > 0 for size in taken))


def _cgroup_without_entry(bench: Bench) -> tuple[Path, int]:
    """With the code that reading its limit gives. Those that have inherited one are kept out of its way."""
    for _ in range(_MOST_CGROUPS):
        if isinstance(read := _read(bench, cgroup := bench.cgroup()), int):
            return cgroup, read
    raise GpufracError(f"each of {_MOST_CGROUPS} new cgroups had an entry")


def _read(bench: Bench, cgroup: Path) -> Limits | int:
    return or_code(lambda: bench.device.read_limits(cgroup).limits)


def _row_with_comma(bench: Bench) -> str | None:
    """The same GPU twice, since no other may be touched."""
    bench.mps_command(f"server create twice --uid=0 --allowed-devices={bench.gpu.uuid},{bench.gpu.uuid}")
    rows = bench.mps_command("server list --format=csv,noheader")[1].splitlines()
    return next((row for row in rows if row.count(bench.gpu.uuid) == 2), None)


def _as_another_user(bench: Bench) -> Answer | None:
    """From inside the pipe directory, so that the way to it can stay closed to the machine's real users."""
    environment = bench.control.environment() | {"CUDA_MPS_PIPE_DIRECTORY": "."}

    def create(user: int) -> Answer:
        line = f"namespace create by{user} --server={SERVER}"
        return ask(
            bench.root, PROGRAM, line, environment, cwd=bench.mps.pipe, user=user, group=user, extra_groups=[]
        )

    with suppress(OSError):
        if create(0).status == 0 and (answer := create(_NOBODY)).status not in (126, 127):
            return answer
    return None
