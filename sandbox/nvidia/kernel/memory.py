"""Who may take GPU memory, who loses it to whom, and how much of it a process is shown."""

import itertools

from sandbox.nvidia.kernel.cgroups import Cgroup
from sandbox.nvidia.kernel.codes import Cuda, Nvml, Refused
from sandbox.nvidia.kernel.limits import UNLIMITED, Limit
from sandbox.nvidia.kernel.state import Allocation, Driver, Gpu, Process
from sandbox.nvidia.spec import MIB

# Within the ranges that have been published for real r615 GPUs.
CONTEXT_SIZE = 640 * MIB
MPS_CLIENT_CONTEXT_SIZE = 300 * MIB
MPS_SERVER_SIZE = 30 * MIB

_addresses = itertools.count(1 << 46, 2 * MIB)


def check_limits_supported(driver: Driver, gpu: Gpu, cgroup: Cgroup) -> None:
    if gpu.limit_failure:
        raise Refused(gpu.limit_failure)
    feature_is_on = driver.spec.release.has_memory_limits and driver.spec.backend != "off"
    if not feature_is_on or gpu.mig.enabled or gpu.model.unified_memory or not cgroup.lineage:
        raise Refused(Nvml.NOT_SUPPORTED)


def set_limit(driver: Driver, uid: int, gpu: Gpu, cgroup: Cgroup, soft: int, hard: int) -> None:
    check_limits_supported(driver, gpu, cgroup)
    if uid != 0:
        raise Refused(Nvml.NO_PERMISSION)
    if soft > hard or any(gpu.model.total_mib * MIB < size < UNLIMITED for size in (soft, hard)):
        raise Refused(Nvml.INVALID_ARGUMENT)
    gpu.limits.set(cgroup, soft, hard)


def shown_limit(driver: Driver, gpu: Gpu, cgroup: Cgroup) -> Limit | None:
    limit = gpu.limits.shown(cgroup) if driver.enforce else None
    return limit if limit and limit.hard != UNLIMITED else None


def free_and_total(driver: Driver, gpu: Gpu, cgroup: Cgroup) -> tuple[int, int]:
    free = gpu.capacity - gpu.used
    if limit := shown_limit(driver, gpu, cgroup):
        return max(0, min(free, limit.hard - gpu.limits.used(limit))), limit.hard
    return free, gpu.capacity


def allocate(driver: Driver, process: Process, gpu: Gpu, size: int) -> int:
    """Takes device memory and returns its address."""
    process.cgroup = driver.cgroups.of_process(process.caller.proc)
    if process.mig_device:  # Hardware holds it to this, whatever becomes of limits.
        if size > driver.free_and_total_in(gpu, process.mig_device.gpu_instance)[0]:
            raise Refused(Cuda.OUT_OF_MEMORY)
        return _hold(process, Allocation(gpu, size))
    if driver.enforce:
        over_cgroup = any(
            gpu.limits.used(limit) + size > limit.hard for limit in gpu.limits.binding(process.cgroup)
        )
        if over_cgroup or process.memory_on(gpu) + size > process.pinned_limits.get(gpu, UNLIMITED):
            raise Refused(Cuda.OUT_OF_MEMORY)
    while gpu.pinned + size > gpu.capacity:
        borrower = _borrower_to_evict(driver, process, gpu, size)
        if borrower is None:
            raise Refused(Cuda.OUT_OF_MEMORY)
        if process.daemon and process.daemon.features.audit_log:
            process.daemon.log(
                f"[memacct] terminated client pid {process.daemon.caller.pid_of(borrower.caller)}"
            )
        cut_off(borrower, Cuda.MPS_CLIENT_TERMINATED)
    return _hold(process, Allocation(gpu, size, gpu.limits.accounts(process.cgroup)))


def allocate_managed(process: Process, gpu: Gpu, size: int) -> int:
    return _hold(process, Allocation(gpu, size, managed=True))


def free(process: Process, address: int) -> None:
    allocation = process.allocations.pop(address)
    _count(allocation, -allocation.size)


def close_context(process: Process, gpu: Gpu) -> None:
    del process.contexts[gpu]
    for address in [address for address, held in process.allocations.items() if held.gpu is gpu]:
        free(process, address)


def cut_off(process: Process, error: Cuda) -> None:
    """Takes everything from a process, which gets no signal and learns of it at its next call."""
    for gpu in list(process.contexts):
        close_context(process, gpu)
    process.error = error
    process.daemon = process.namespace = None
    process.accounted = False


def _hold(process: Process, allocation: Allocation) -> int:
    address = next(_addresses)
    process.allocations[address] = allocation
    _count(allocation, allocation.size)
    return address


def _count(allocation: Allocation, change: int) -> None:
    if allocation.managed:
        allocation.gpu.managed += change
    else:
        allocation.gpu.pinned += change
        allocation.gpu.limits.charge(allocation.accounts, change)


def _borrower_to_evict(driver: Driver, requester: Process, gpu: Gpu, size: int) -> Process | None:
    """The oldest client above its soft limit, for a client of the same daemon that stays within its own."""

    def room_under_soft_limit(process: Process) -> int:
        nearest = gpu.limits.above(process.cgroup)[:1]
        return sum(limit.soft - gpu.limits.used(limit) for limit in nearest)

    if not (driver.enforce and requester.accounted and size <= room_under_soft_limit(requester)):
        return None
    peers = (peer for peer in driver.processes_on(gpu) if peer.accounted and peer.daemon is requester.daemon)
    return next((peer for peer in peers if room_under_soft_limit(peer) < 0), None)
