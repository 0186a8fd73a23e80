"""The figures that NVML and nvidia-smi both report about a GPU."""

import time
from dataclasses import dataclass

from sandbox.nvidia.kernel import memory
from sandbox.nvidia.kernel.caller import Caller
from sandbox.nvidia.kernel.instances import MigDevice
from sandbox.nvidia.kernel.state import Driver, Gpu, Process
from sandbox.nvidia.spec import MIB

# How busy a process is while it works.
_BUSY_PERCENT = 60


@dataclass(frozen=True)
class MemoryReading:
    total: int
    reserved: int
    free: int
    used: int


@dataclass(frozen=True)
class ProcessReading:
    pid: int
    caller: Caller
    memory: int
    shares_context: bool
    mig_device: MigDevice | None = None


def read_memory(driver: Driver, gpu: Gpu, viewer: Caller) -> MemoryReading:
    cgroup = driver.cgroups.of_process(viewer.proc)
    free, total = memory.free_and_total(driver, gpu, cgroup)
    if limit := memory.shown_limit(driver, gpu, cgroup):
        return MemoryReading(total, 0, free, gpu.limits.used(limit))
    return MemoryReading(gpu.model.total_mib * MIB, gpu.model.reserved_mib * MIB, free, gpu.used)


def read_processes(driver: Driver, gpu: Gpu, viewer: Caller) -> list[ProcessReading]:
    """MPS servers and CUDA processes, without those that have no pid in the viewer's namespace."""
    holders: list[tuple[Caller, int, bool, MigDevice | None]] = [
        (server.connection.caller, memory.MPS_SERVER_SIZE, False, None)
        for server in driver.servers()
        if server.connection and gpu in server.gpus
    ]
    holders += [
        (process.caller, process.memory_on(gpu), process.namespace is not None, process.mig_device)
        for process in driver.processes_on(gpu)
    ]
    readings = (ProcessReading(viewer.pid_of(holder[0]), *holder) for holder in holders)
    return [reading for reading in readings if reading.pid]


def read_sm_use(driver: Driver, gpu: Gpu) -> dict[Process, int]:
    """Percent of the GPU for each busy process, scaled down when together they want more than all."""
    wanted = {
        process: min(_BUSY_PERCENT, process.thread_percentage)
        for process in driver.processes_on(gpu)
        if process.works_on(gpu)
    }
    demand = max(100, sum(wanted.values()))
    return {process: max(1, int(percent * 100 / demand)) for process, percent in wanted.items()}


def read_samples(driver: Driver, gpu: Gpu, since: int) -> dict[Process, tuple[int, int]]:
    """The time and the percentage of each process's latest sample after `since`, in microseconds."""
    now = time.time_ns() // 1000
    samples = {process: (at, 1) for at, process in gpu.past_work}
    samples |= {process: (now, percent) for process, percent in read_sm_use(driver, gpu).items()}
    return {process: sample for process, sample in samples.items() if sample[0] > since}


def read_utilization(driver: Driver, gpu: Gpu) -> tuple[int, int]:
    """Percent of the time that the SMs, and the memory, are busy."""
    busy = min(100, sum(read_sm_use(driver, gpu).values()))
    return busy, busy // 2
