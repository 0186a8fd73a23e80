"""Hardware faults: what each leaves behind for polling, and the events that it raises."""

from sandbox.nvidia.kernel import memory
from sandbox.nvidia.kernel.codes import Cuda
from sandbox.nvidia.kernel.state import NO_INSTANCE, ComputeMode, Driver, Gpu, Health

SINGLE_BIT_ECC, DOUBLE_BIT_ECC, XID = 0x1, 0x2, 0x8
SUPPORTED_EVENTS = SINGLE_BIT_ECC | DOUBLE_BIT_ECC | XID

_APPLICATION_XIDS = frozenset({8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 94, 109})
_DOUBLE_BIT_XID = 48
_RESET_GPU = 1
_WHOLE_GPU = (NO_INSTANCE, NO_INSTANCE)


def raise_xid(driver: Driver, gpu: Gpu, xid: int, instance: tuple[int, int] = _WHOLE_GPU) -> None:
    """`instance` has the IDs of the GPU instance and the compute instance that it is about."""
    if xid not in _APPLICATION_XIDS:
        gpu.health.recovery_action = _RESET_GPU
    _publish(driver, gpu, XID, xid, instance)


def raise_ecc_error(driver: Driver, gpu: Gpu, corrected: bool) -> None:
    if corrected:
        gpu.health.corrected_errors += 1
        _publish(driver, gpu, SINGLE_BIT_ECC)
    else:
        gpu.health.uncorrected_errors += 1
        _publish(driver, gpu, DOUBLE_BIT_ECC)
        raise_xid(driver, gpu, _DOUBLE_BIT_XID)


def lose(driver: Driver, gpu: Gpu) -> None:
    gpu.health.lost = True
    for process in driver.processes_on(gpu):
        memory.cut_off(process, Cuda.UNKNOWN)


def recover(gpu: Gpu) -> None:
    """Mends every fault. A GPU that was lost comes back as new, without limits, settings or instances."""
    if gpu.health.lost:
        reset(gpu)
    gpu.health = Health()


def reset(gpu: Gpu) -> None:
    gpu.limits.entries.clear()
    gpu.mig.clear()
    gpu.mig.enabled = gpu.mig.pending
    gpu.compute_mode, gpu.time_slice, gpu.health = ComputeMode.DEFAULT, 0, Health()


def _publish(
    driver: Driver, gpu: Gpu, kind: int, data: int = 0, instance: tuple[int, int] = _WHOLE_GPU
) -> None:
    for events in driver.event_sets.values():
        if events.masks.get(gpu, 0) & kind and (events.hears_instances or instance == _WHOLE_GPU):
            events.pending.append((gpu, kind, data, *instance))
