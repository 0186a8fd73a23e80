"""Trials of MPS, through the plugin's own control code and a private daemon, on a GPU that is idle."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from dra_driver.sizes import GIB, MIB
from gpufrac.selftest.bench import Bench, Daemon
from gpufrac.selftest.limit_trials import LARGEST_CONTEXT, LIMIT, STEP, Fill, opened, overfill
from kubelet_plugin.host import cgroups
from kubelet_plugin.host.nvml import Limits
from kubelet_plugin.records import MpsAccess

PERCENT = 50
# What the owner asks back: with its context, still within its guarantee of LIMIT.
RECLAIMED = LIMIT - LARGEST_CONTEXT

SERVER = "selftest"
_SETTLE_SECONDS = 5
_QUIT_SECONDS = 5


@dataclass(frozen=True)
class SharingTrial:
    protocol: int
    # None if CUDA cannot say.
    client_under_mps: bool | None
    # Whether NVML lists it among MPS's clients; None if NVML cannot name this process's children.
    client_listed: bool | None
    all_sms: int
    client_sms: int
    fill: Fill
    context_charged: int | None
    server_memory: int


@dataclass(frozen=True)
class Outcome:
    # None after a hang.
    status: int | None
    output: str


@dataclass(frozen=True)
class CommandsTrial:
    as_administrator: Mapping[str, Outcome]
    # As root, through the only socket that an sm-sharing container has.
    as_client: Mapping[str, Outcome]


@dataclass(frozen=True)
class Borrower:
    allocated: int
    # The code of its next CUDA call, or why there was none.
    afterwards: int | str
    exited: bool
    # None if NVML did not list it even before.
    still_listed: bool | None


@dataclass(frozen=True)
class ReclaimTrial:
    free_before: int
    owner: Fill
    seconds: float
    # The oldest first.
    borrowers: Sequence[Borrower]


@dataclass(frozen=True)
class LossTrial:
    """What clients' next CUDA calls gave after each SIGKILL, and what a new daemon made of the remains."""

    after_neighbour_killed: int | str
    after_server_killed: int | str
    sharing_after_daemon_killed: int | str
    time_sliced_after_daemon_killed: int | str
    directory_kept_inode: bool
    new_client_under_mps: bool | None
    daemon_exits_when_input_ends: bool


def namespace(bench: Bench, name: str, percent: int | None = None) -> Path:
    access = MpsAccess(
        directory=f"{SERVER}/{name}" if bench.machine.mps_protocol == 3 else "", compute_percent=percent
    )
    bench.control.ensure(access)
    return bench.mps.pipe / access.directory


def _under_mps(reply: Mapping[str, int | None]) -> bool | None:
    return None if reply["mps"] is None else bool(reply["mps"])


def try_sharing(bench: Bench) -> SharingTrial:
    """Limited as the plugin would limit it: by its cgroup, or else by its environment."""
    has_limits = bench.gpu.limits_problem is None
    all_sms = opened(plain := bench.probe(bench.cgroup()))["sms"]
    sees_pids = plain.process.pid in bench.device.processes()
    bench.start_mps()
    free = bench.device.memory().free
    pipe = namespace(bench, "half", PERCENT)
    server_memory = free - bench.device.memory().free
    variables = {
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"{bench.gpu.uuid}={LIMIT // MIB}M",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(PERCENT),
    }
    cgroup = bench.cgroup(Limits(0, LIMIT) if has_limits else None)
    reply = opened(client := bench.probe(cgroup, pipe, {} if has_limits else variables))
    return SharingTrial(
        protocol=bench.machine.mps_protocol or 0,
        client_under_mps=_under_mps(reply),
        client_listed=client.process.pid in bench.device.mps_clients() if sees_pids else None,
        all_sms=all_sms,
        client_sms=reply["sms"],
        context_charged=bench.device.read_limits(cgroup).used if has_limits else None,
        fill=overfill(client),
        server_memory=server_memory,
    )


def try_commands(bench: Bench) -> CommandsTrial:
    bench.start_mps()
    pipe = namespace(bench, "own", PERCENT)
    namespace(bench, "other")
    opened(bench.probe(bench.cgroup(), pipe))
    server = f"--server={SERVER}"
    administration = [
        *(f"{module} list --format=csv" for module in ("server", "namespace", "client")),
        f"server create {SERVER} --uid=0",
        f"namespace create own {server}",
        f"namespace delete absent {server}",
        "server delete absent",
    ]
    from_a_pod = [
        "server list",
        f"namespace get own {SERVER} active-thread-percentage",
        f"namespace set own {server} --active-thread-percentage=100",
        f"namespace set other {server} --active-thread-percentage=10",
        f"namespace delete other {server}",
    ]
    return CommandsTrial(
        {line: Outcome(*bench.mps_command(line)) for line in administration},
        {line: Outcome(*bench.mps_command(line, pipe)) for line in from_a_pod},
    )


def try_reclaim(
    bench: Bench,
    mode: Mode,
    *,
    borrowers_use_mps: bool = True,
    borrowers_cgroup: Path | None = None,
    restart_daemon: bool = False,
) -> ReclaimTrial:
    """Two borrowers fill the GPU, and then an owner asks for memory that it is guaranteed.

    Without `borrowers_cgroup`, each has a cgroup and a limit of its own. With `restart_daemon`, they have
    outlived the daemon that they joined.
    """
    daemon = bench.start_mps()

    def pipe(name: str) -> Path:
        return namespace(bench, name) if mode is Mode.SM_SHARING else bench.mps.pipe

    owner = bench.probe(bench.cgroup(Limits(LIMIT, LIMIT)), pipe("owner"))
    borrowing = Limits(GIB, bench.gpu.usable_memory // MIB * MIB)
    borrowers = [
        bench.probe(borrowers_cgroup or bench.cgroup(borrowing), pipe(name) if borrowers_use_mps else None)
        for name in ("older", "younger")
    ]
    for probe in borrowers:
        opened(probe)
    if restart_daemon:
        cgroups.kill(daemon.cgroup)
        daemon.process.wait()
        bench.start_mps()
    opened(owner)
    # Each goes above its soft limit first, or the younger could evict the older while it fills up.
    taken = [probe.call("fill", borrowing.soft, STEP)["allocated"] for probe in borrowers]
    for index, parts in enumerate((2, 1)):
        share = bench.device.memory().free // parts // STEP * STEP
        taken[index] += borrowers[index].call("fill", share, STEP)["allocated"]
    listed_before, free = bench.device.processes(), bench.device.memory().free

    started = time.monotonic()
    owned = Fill(**owner.call("fill", RECLAIMED, RECLAIMED))
    seconds = round(time.monotonic() - started, 3)

    # Before a victim makes any call, since an idle container makes none.
    pids = {probe.process.pid for probe in borrowers} & listed_before.keys()
    if pids and not owned.code:
        bench.wait(lambda: pids - bench.device.processes().keys(), _SETTLE_SECONDS)
    listed = bench.device.processes()
    results = [
        Borrower(
            allocated,
            exited=probe.process.poll() is not None,
            still_listed=probe.process.pid in listed if probe.process.pid in pids else None,
            afterwards=probe.state(),
        )
        for probe, allocated in zip(borrowers, taken, strict=True)
    ]
    return ReclaimTrial(free, owned, seconds, results)


def try_losses(bench: Bench) -> LossTrial:
    cgroup = bench.cgroup()
    daemon = bench.start_mps()
    pipe = namespace(bench, "kept")
    inode = bench.hold_open(pipe).st_ino
    client, neighbour = bench.probe(cgroup, pipe), bench.probe(cgroup, pipe)
    opened(client)
    opened(neighbour)
    neighbour.close()
    after_neighbour = client.state()

    _kill_server(bench, daemon)
    after_server = client.state()
    client.close()

    namespace(bench, "kept")
    sharing, time_sliced = bench.probe(cgroup, pipe), bench.probe(cgroup, bench.mps.pipe)
    opened(sharing)
    opened(time_sliced)
    # With its servers, as the supervisor does.
    cgroups.kill(daemon.cgroup)
    daemon.process.wait()
    after_daemon = sharing.state(), time_sliced.state()
    sharing.close()

    daemon = bench.start_mps()
    kept_inode = namespace(bench, "kept").stat().st_ino == inode
    reply = opened(newcomer := bench.probe(cgroup, pipe))
    newcomer.close()
    time_sliced.close()
    assert daemon.process.stdin is not None
    daemon.process.stdin.close()
    exits = bench.wait(lambda: daemon.process.poll() is not None, _QUIT_SECONDS)
    return LossTrial(after_neighbour, after_server, *after_daemon, kept_inode, _under_mps(reply), exits)


def _kill_server(bench: Bench, daemon: Daemon) -> None:
    pid = bench.control.servers()[SERVER].pid
    if pid not in cgroups.processes(daemon.cgroup):
        raise GpufracError(f"`server list` gives the pid {pid}, which is none of the daemon's processes")
    os.kill(pid, signal.SIGKILL)
    bench.wait(lambda: all(each.pid != pid for each in bench.control.servers().values()), _SETTLE_SECONDS)
