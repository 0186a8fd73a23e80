"""Answers the CUDA driver API's calls. The first argument of each but the first two is a device's ordinal."""

import struct
import uuid
from collections.abc import Callable

from sandbox.nvidia.kernel import memory
from sandbox.nvidia.kernel.codes import Cuda, Refused
from sandbox.nvidia.kernel.loop import Request
from sandbox.nvidia.kernel.mps import clients
from sandbox.nvidia.kernel.state import ComputeMode, Driver, Gpu, Process

_SM_COUNT, _COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MPS_ENABLED = 16, 20, 75, 76, 133


def answer(driver: Driver, request: Request) -> bytes:
    if request.verb == "cuInit":
        return _initialise(driver, request)
    process = driver.processes[request.connection]
    if process.error:
        raise Refused(process.error)
    if request.verb == "cuDeviceGetCount":
        return struct.pack("i", len(process.gpus))
    ordinal, *numbers = map(int, request.args)
    gpu = process.gpus[ordinal] if ordinal < len(process.gpus) else None
    if context_call := _CONTEXT_CALLS.get(request.verb):
        if gpu is None or gpu not in process.contexts:
            raise Refused(Cuda.INVALID_CONTEXT)
        return context_call(driver, process, gpu, *numbers)
    if gpu is None:
        raise Refused(Cuda.INVALID_DEVICE)
    return _DEVICE_CALLS[request.verb](driver, process, gpu, *numbers)


def _initialise(driver: Driver, request: Request) -> bytes:
    namespace = clients.choose_namespace(driver, request)
    gpus = driver.cuda_gpus(request, among=namespace.server.gpus if namespace else driver.gpus)
    mig_device = None
    if not namespace and (found := driver.cuda_mig_device(request)):
        gpus, mig_device = [found[0]], found[1]
    if not gpus:
        raise Refused(Cuda.NO_DEVICE)
    if any(gpu.awaits_fabric for gpu in gpus):
        raise Refused(Cuda.SYSTEM_NOT_READY)
    process = Process(request.caller, driver.cgroups.of_process(request.caller.proc), gpus)
    process.mig_device = mig_device
    clients.join(driver, request, process, namespace)

    def exited() -> None:
        for gpu in gpus:
            process.finish_work(gpu)
        memory.cut_off(process, Cuda.UNKNOWN)
        del driver.processes[request.connection]

    driver.processes[request.connection] = process
    request.connection.on_close = exited
    return b""


def _ordinal(_: Driver, process: Process, gpu: Gpu) -> bytes:
    return struct.pack("i", process.gpus.index(gpu))


def _name(_: Driver, process: Process, gpu: Gpu) -> bytes:
    return struct.pack("256s", gpu.name_of(process.mig_device).encode())


def _uuid(_: Driver, process: Process, gpu: Gpu) -> bytes:
    return uuid.UUID((process.mig_device or gpu).uuid.partition("-")[2]).bytes


def _attribute(_: Driver, process: Process, gpu: Gpu, attribute: int) -> bytes:
    sm_count = (process.mig_device or gpu.model).sm_count
    values = {
        # SMs are handed out in pairs.
        _SM_COUNT: max(2, int(sm_count * process.thread_percentage / 100) // 2 * 2),
        _COMPUTE_MODE: gpu.compute_mode,
        _CAPABILITY_MAJOR: gpu.model.compute_capability[0],
        _CAPABILITY_MINOR: gpu.model.compute_capability[1],
        _MPS_ENABLED: process.namespace is not None,
    }
    if attribute not in values:
        raise Refused(Cuda.INVALID_VALUE)
    return struct.pack("i", values[attribute])


def _check_context_allowed(driver: Driver, process: Process, gpu: Gpu) -> None:
    server = process.namespace.server if process.namespace else None
    others = driver.processes_on(gpu)
    if server and driver.is_faulted(server):
        raise Refused(Cuda.MPS_SERVER_NOT_READY)
    fellow_clients = [other for other in others if other.namespace and other.namespace.server is server]
    if len(fellow_clients) >= driver.spec.release.mps_clients_per_gpu:
        raise Refused(Cuda.MPS_MAX_CLIENTS_REACHED)
    held_by_a_server = server is None and any(gpu in other.gpus for other in driver.servers())
    taken = held_by_a_server or len(others) > len(fellow_clients)
    exclusive = gpu.compute_mode is ComputeMode.EXCLUSIVE_PROCESS
    # A reset or a change of mode has taken away what it enumerated.
    gone = process.mig_device not in gpu.mig.devices if process.mig_device else gpu.mig.enabled
    if gone or gpu.health.lost or gpu.compute_mode is ComputeMode.PROHIBITED or (exclusive and taken):
        raise Refused(Cuda.DEVICE_UNAVAILABLE)


def _retain_context(driver: Driver, process: Process, gpu: Gpu) -> bytes:
    if gpu not in process.contexts:
        _check_context_allowed(driver, process, gpu)
        size = memory.MPS_CLIENT_CONTEXT_SIZE if process.namespace else memory.CONTEXT_SIZE
        memory.allocate(driver, process, gpu, size)
    process.contexts[gpu] += 1
    return b""


def _release_context(_: Driver, process: Process, gpu: Gpu) -> bytes:
    process.contexts[gpu] -= 1
    if not process.contexts[gpu]:
        memory.close_context(process, gpu)
    return b""


def _free_and_total(driver: Driver, process: Process, gpu: Gpu) -> tuple[int, int]:
    if process.mig_device:
        return driver.free_and_total_in(gpu, process.mig_device.gpu_instance)
    free, total = memory.free_and_total(driver, gpu, driver.cgroups.of_process(process.caller.proc))
    if driver.enforce and gpu in process.pinned_limits:
        free = max(0, min(free, process.pinned_limits[gpu] - process.memory_on(gpu)))
    return free, total


def _allocate(driver: Driver, process: Process, gpu: Gpu, size: int) -> bytes:
    if not size:
        raise Refused(Cuda.INVALID_VALUE)
    process.resting_on.discard(gpu)
    return struct.pack("Q", memory.allocate(driver, process, gpu, size))


def _allocate_managed(_: Driver, process: Process, gpu: Gpu, size: int) -> bytes:
    if not size:
        raise Refused(Cuda.INVALID_VALUE)
    process.resting_on.discard(gpu)
    return struct.pack("Q", memory.allocate_managed(process, gpu, size))


def _fill(_: Driver, process: Process, gpu: Gpu, address: int, size: int) -> bytes:
    if address not in process.allocations or size > process.allocations[address].size:
        raise Refused(Cuda.INVALID_VALUE)
    process.resting_on.discard(gpu)
    return b""


def _synchronize(_: Driver, process: Process, gpu: Gpu) -> bytes:
    process.finish_work(gpu)
    return b""


def _free(_: Driver, process: Process, __: Gpu, address: int) -> bytes:
    if address not in process.allocations:
        raise Refused(Cuda.INVALID_VALUE)
    memory.free(process, address)
    return b""


_DEVICE_CALLS: dict[str, Callable[..., bytes]] = {
    "cuDeviceGet": _ordinal,
    "cuDeviceGetName": _name,
    "cuDeviceGetUuid_v2": _uuid,
    "cuDeviceTotalMem_v2": lambda *call: struct.pack("Q", _free_and_total(*call)[1]),
    "cuDeviceGetAttribute": _attribute,
    "cuDevicePrimaryCtxRetain": _retain_context,
}

_CONTEXT_CALLS: dict[str, Callable[..., bytes]] = {
    "cuDevicePrimaryCtxRelease_v2": _release_context,
    "cuCtxSynchronize": _synchronize,
    "cuMemsetD8_v2": _fill,
    "cuMemGetInfo_v2": lambda *call: struct.pack("QQ", *_free_and_total(*call)),
    "cuMemAlloc_v2": _allocate,
    "cuMemAllocManaged": _allocate_managed,
    "cuMemFree_v2": _free,
}
