"""Answers NVML's calls, each with the bytes of the C structure that it fills."""

import struct
import time
from collections.abc import Callable
from dataclasses import astuple

from sandbox.nvidia.kernel import capabilities, health, memory, nvml_mig, readings
from sandbox.nvidia.kernel.cgroups import Cgroup
from sandbox.nvidia.kernel.codes import NotYet, Nvml, Refused
from sandbox.nvidia.kernel.handles import Handle, Kind
from sandbox.nvidia.kernel.instances import MigDevice
from sandbox.nvidia.kernel.loop import Request
from sandbox.nvidia.kernel.state import NO_INSTANCE, ComputeMode, Driver, EventSet, Gpu
from sandbox.nvidia.spec import MIB

_BRAND_NVIDIA = 14
_GPU_UTILIZATION_SAMPLES = 1
_NVIDIA_VENDOR = 0x10DE
_RECOVERY_ACTION_FIELD = 230
_UNSIGNED_INT = 1
_FABRIC_IN_PROGRESS, _FABRIC_COMPLETED = 2, 3


def answer(driver: Driver, request: Request) -> bytes:
    _inject_failure(driver, request.verb, None)
    if system_call := _SYSTEM_CALLS.get(request.verb):
        return system_call(driver, request)
    handle = Handle.parse(request.args[0])
    gpu = next((gpu for gpu in driver.visible_gpus(request) if gpu.spec.index == handle.gpu), None)
    if gpu is None:
        raise Refused(Nvml.INVALID_ARGUMENT)
    _reach(driver, request, gpu)
    if handle.kind != Kind.GPU:
        return nvml_mig.answer(driver, request, gpu, handle)
    if attribute := _ATTRIBUTES.get(request.verb):
        return attribute(gpu)
    if device_call := _DEVICE_CALLS.get(request.verb):
        return device_call(driver, request, gpu)
    raise Refused(Nvml.INVALID_ARGUMENT)  # The call takes another kind of handle.


def _inject_failure(driver: Driver, function: str, gpu: Gpu | None) -> None:
    if code := driver.failing_calls.get((function, gpu)):
        driver.failures_served[function, gpu] += 1
        raise Refused(code)


def _reach(driver: Driver, request: Request, gpu: Gpu) -> None:
    if gpu.hung:
        raise NotYet
    _check_present(gpu)
    _inject_failure(driver, request.verb, gpu)


def _numbers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}I", *values)


def _sizes(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


def _check_present(gpu: Gpu) -> None:
    if gpu.health.lost:
        raise Refused(Nvml.GPU_IS_LOST)


def _check_supported(supported: bool) -> None:
    if not supported:
        raise Refused(Nvml.NOT_SUPPORTED)


def _check_shown_whole(request: Request, gpu: Gpu) -> None:
    if gpu.mig.enabled and not capabilities.may_monitor(request):
        raise Refused(Nvml.NO_PERMISSION)


def _initialise(driver: Driver, request: Request) -> bytes:
    if driver.start_hangs:
        raise NotYet
    if request.devices is not None and "nvidiactl" not in request.devices:
        raise Refused(Nvml.DRIVER_NOT_LOADED)
    return b""


def _shut_down(driver: Driver, request: Request) -> bytes:
    for gpu in driver.gpus:
        gpu.nvml_clients.discard(request.caller)
    return b""


def _handle(driver: Driver, request: Request, gpu: Gpu | None, if_absent: Nvml) -> bytes:
    if gpu is None:
        raise Refused(if_absent)
    _reach(driver, request, gpu)
    gpu.nvml_clients.add(request.caller)
    return Handle(gpu.spec.index).pack()


def _handle_by_index(driver: Driver, request: Request) -> bytes:
    by_index = dict(enumerate(driver.visible_gpus(request)))
    return _handle(driver, request, by_index.get(int(request.args[0])), Nvml.INVALID_ARGUMENT)


def _handle_by_uuid(driver: Driver, request: Request) -> bytes:
    for gpu in driver.visible_gpus(request):
        for device in gpu.mig_devices_shown(request).values():
            if device.uuid == request.args[0]:
                _handle(driver, request, gpu, Nvml.NOT_FOUND)
                return nvml_mig.give_handle(request, gpu, device)
    by_uuid = {gpu.uuid: gpu for gpu in driver.visible_gpus(request)}
    return _handle(driver, request, by_uuid.get(request.args[0]), Nvml.NOT_FOUND)


def _pci_info(gpu: Gpu) -> bytes:
    bus_id = gpu.spec.bus_id.encode()
    device_id = gpu.model.pci_device << 16 | _NVIDIA_VENDOR
    return struct.pack("16s5I32s", bus_id[4:], 0, gpu.spec.pci_bus, 0, device_id, _NVIDIA_VENDOR, bus_id)


def _fabric(gpu: Gpu) -> bytes:
    _check_supported(gpu.model.compute_capability >= (9, 0) and not gpu.model.unified_memory)
    return struct.pack(
        "16sIIBI", b"", 0, 0, _FABRIC_IN_PROGRESS if gpu.awaits_fabric else _FABRIC_COMPLETED, 0
    )


def _numa_node(gpu: Gpu) -> bytes:
    # This is the node of the GPU's own memory, not the one nearest to its PCI slot.
    _check_supported(gpu.model.unified_memory)
    return _numbers(0)


def _memory_v1(_: Driver, request: Request, gpu: Gpu) -> bytes:
    _check_shown_whole(request, gpu)
    _check_supported(not gpu.model.unified_memory)
    total, free = gpu.model.total_mib * MIB, gpu.capacity - gpu.used
    return _sizes(total, free, total - free)


def _memory_v2(driver: Driver, request: Request, gpu: Gpu) -> bytes:
    _check_shown_whole(request, gpu)
    _check_supported(not gpu.model.unified_memory)
    return _sizes(*astuple(readings.read_memory(driver, gpu, request.caller)))


def _compute_mode(gpu: Gpu) -> bytes:
    _check_supported(not gpu.mig.enabled)
    return _numbers(gpu.compute_mode)


def _set_compute_mode(_: Driver, request: Request, gpu: Gpu) -> bytes:
    _check_supported(not gpu.mig.enabled)
    mode = int(request.args[1])
    if request.caller.uid != 0:
        raise Refused(Nvml.NO_PERMISSION)
    if mode not in list(ComputeMode):
        raise Refused(Nvml.INVALID_ARGUMENT)
    gpu.compute_mode = ComputeMode(mode)
    return b""


def _named_cgroup(driver: Driver, request: Request) -> Cgroup:
    name, device, inode = request.args[1:4]
    cgroup = driver.cgroups.find(name, int(device), int(inode))
    if cgroup is None:
        raise Refused(Nvml.OPERATING_SYSTEM)
    return cgroup


def _set_limits(driver: Driver, request: Request, gpu: Gpu) -> bytes:
    soft, hard = map(int, request.args[4:])
    memory.set_limit(driver, request.caller.uid, gpu, _named_cgroup(driver, request), soft, hard)
    return b""


def _get_limits(driver: Driver, request: Request, gpu: Gpu) -> bytes:
    cgroup = _named_cgroup(driver, request)
    memory.check_limits_supported(driver, gpu, cgroup)
    return _sizes(*gpu.limits.get(cgroup))


def _instance_ids(device: MigDevice | None) -> tuple[int, int]:
    return (device.gpu_instance.id, device.id) if device else (NO_INSTANCE, NO_INSTANCE)


def _processes(driver: Driver, request: Request, gpu: Gpu) -> bytes:
    _check_shown_whole(request, gpu)
    return b"".join(
        struct.pack("IQII", process.pid, process.memory, *_instance_ids(process.mig_device))
        for process in readings.read_processes(driver, gpu, request.caller)
        if process.shares_context == ("MPS" in request.verb)
    )


def _process_utilization(driver: Driver, request: Request, gpu: Gpu) -> bytes:
    _check_supported(not gpu.mig.enabled)
    if not (samples := readings.read_samples(driver, gpu, since=int(request.args[1]))):
        raise Refused(Nvml.NOT_FOUND)
    return b"".join(
        struct.pack("IQ4I", request.caller.pid_of(process.caller), at, percent, percent // 2, 0, 0)
        for process, (at, percent) in samples.items()
    )


def _gpu_samples(driver: Driver, request: Request, gpu: Gpu) -> bytes:
    since, kind = map(int, request.args[1:3])
    _check_supported(not gpu.mig.enabled and kind == _GPU_UTILIZATION_SAMPLES)
    busy = sum(percent for _, percent in readings.read_samples(driver, gpu, since).values())
    return struct.pack("QQ", time.time_ns() // 1000, min(100, busy))


def _utilization(driver: Driver, _: Request, gpu: Gpu) -> bytes:
    _check_supported(not gpu.mig.enabled)
    return _numbers(*readings.read_utilization(driver, gpu))


def _ecc_errors(_: Driver, request: Request, gpu: Gpu) -> bytes:
    return _sizes(gpu.health.uncorrected_errors if int(request.args[1]) else gpu.health.corrected_errors)


def _remapped_rows(gpu: Gpu) -> bytes:
    _check_supported(gpu.model.compute_capability >= (8, 0) and not gpu.model.unified_memory)
    _check_supported(not gpu.mig.gpu_instances)
    return _numbers(0, gpu.health.uncorrected_errors, gpu.health.uncorrected_errors > 0, 0)


def _field_value(_: Driver, request: Request, gpu: Gpu) -> bytes:
    known = int(request.args[1]) == _RECOVERY_ACTION_FIELD
    code, value = (0, gpu.health.recovery_action) if known else (Nvml.NOT_SUPPORTED, 0)
    return struct.pack("qqIIQ", time.time_ns() // 1000, 0, _UNSIGNED_INT, code, value)


def _register_events(driver: Driver, request: Request, gpu: Gpu) -> bytes:
    mask, connection = int(request.args[1]), request.connection
    _check_supported(not mask & ~health.SUPPORTED_EVENTS)
    masks = driver.event_sets.setdefault(
        connection, EventSet(hears_instances=capabilities.may_monitor(request))
    ).masks
    masks[gpu] = masks.get(gpu, 0) | mask
    connection.on_close = lambda: driver.event_sets.pop(connection)
    return b""


def _wait_for_event(driver: Driver, request: Request) -> bytes:
    events = driver.event_sets.get(request.connection, EventSet())
    if events.pending:
        gpu, kind, data, *instance = events.pending.popleft()
        return Handle(gpu.spec.index).pack() + _sizes(kind, data) + _numbers(*instance)
    for gpu in events.masks:
        _check_present(gpu)
        _inject_failure(driver, request.verb, gpu)
    deadline = request.received + int(request.args[0]) / 1000
    raise NotYet(deadline) if time.monotonic() < deadline else Refused(Nvml.TIMEOUT)


_SYSTEM_CALLS: dict[str, Callable[[Driver, Request], bytes]] = {
    "nvmlInitWithFlags": _initialise,
    "nvmlShutdown": _shut_down,
    "nvmlEventSetCreate": lambda *_: b"",
    "nvmlSystemGetDriverVersion": lambda driver, _: driver.spec.release.version.encode(),
    "nvmlSystemGetCudaDriverVersion": lambda driver, _: _numbers(driver.spec.release.cuda),
    "nvmlSystemGetCudaDriverVersion_v2": lambda driver, _: _numbers(driver.spec.release.cuda),
    "nvmlDeviceGetCount_v2": lambda driver, request: _numbers(len(driver.visible_gpus(request))),
    "nvmlDeviceGetHandleByIndex_v2": _handle_by_index,
    "nvmlDeviceGetHandleByUUID": _handle_by_uuid,
    "nvmlEventSetWait_v2": _wait_for_event,
}

_ATTRIBUTES: dict[str, Callable[[Gpu], bytes]] = {
    "nvmlDeviceGetUUID": lambda gpu: gpu.uuid.encode(),
    "nvmlDeviceGetName": lambda gpu: gpu.model.name.encode(),
    "nvmlDeviceGetMinorNumber": lambda gpu: _numbers(gpu.spec.minor),
    "nvmlDeviceGetBrand": lambda _: _numbers(_BRAND_NVIDIA),
    "nvmlDeviceGetArchitecture": lambda gpu: _numbers(gpu.model.architecture),
    "nvmlDeviceGetCudaComputeCapability": lambda gpu: _numbers(*gpu.model.compute_capability),
    "nvmlDeviceGetComputeMode": _compute_mode,
    "nvmlDeviceGetSupportedEventTypes": lambda _: _sizes(health.SUPPORTED_EVENTS),
    "nvmlDeviceGetNumaNodeId": _numa_node,
    "nvmlDeviceGetPciInfo_v3": _pci_info,
    "nvmlDeviceGetGpuFabricInfoV": _fabric,
    "nvmlDeviceGetRemappedRows": _remapped_rows,
}

_DEVICE_CALLS: dict[str, Callable[[Driver, Request, Gpu], bytes]] = {
    "nvmlDeviceGetIndex": lambda driver, request, gpu: _numbers(driver.visible_gpus(request).index(gpu)),
    "nvmlDeviceGetMemoryInfo": _memory_v1,
    "nvmlDeviceGetMemoryInfo_v2": _memory_v2,
    "nvmlDeviceSetComputeMode": _set_compute_mode,
    "nvmlDeviceSetMemoryLimits_v1": _set_limits,
    "nvmlDeviceGetMemoryLimits_v1": _get_limits,
    "nvmlDeviceGetComputeRunningProcesses_v3": _processes,
    "nvmlDeviceGetMPSComputeRunningProcesses_v3": _processes,
    "nvmlDeviceGetProcessUtilization": _process_utilization,
    "nvmlDeviceGetSamples": _gpu_samples,
    "nvmlDeviceGetUtilizationRates": _utilization,
    "nvmlDeviceGetTotalEccErrors": _ecc_errors,
    "nvmlDeviceGetFieldValues": _field_value,
    "nvmlDeviceRegisterEvents": _register_events,
    **nvml_mig.PARENT_CALLS,
}
