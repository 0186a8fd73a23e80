"""Answers NVML's calls about MIG: on a parent GPU, a MIG device, a GPU instance or a compute instance."""

import struct
from collections.abc import Callable

from sandbox.nvidia.kernel import capabilities, mig, readings
from sandbox.nvidia.kernel.codes import Nvml, Refused
from sandbox.nvidia.kernel.handles import Handle, Kind
from sandbox.nvidia.kernel.instances import MIG_INDEXES, GpuInstance, MigDevice
from sandbox.nvidia.kernel.loop import Request
from sandbox.nvidia.kernel.state import Driver, Gpu
from sandbox.nvidia.mig_profiles import (
    COMPUTE_INSTANCE_PROFILES,
    COMPUTE_PROFILE_IDS,
    GPU_INSTANCE_PROFILES,
    Profile,
)

# Calls that the header rules out for MIG. To any other that is for a GPU, a MIG device is no valid device.
_UNSUPPORTED = frozenset(
    {
        "nvmlDeviceGetMemoryLimits_v1",
        "nvmlDeviceSetMemoryLimits_v1",
        "nvmlDeviceGetProcessUtilization",
        "nvmlDeviceGetRemappedRows",
        "nvmlDeviceGetSamples",
        "nvmlDeviceGetUtilizationRates",
        "nvmlDeviceRegisterEvents",
    }
)


def answer(driver: Driver, request: Request, gpu: Gpu, handle: Handle) -> bytes:
    """A call on any handle but a GPU's."""
    if handle.kind == Kind.GPU_INSTANCE:
        instance = _gpu_instance(gpu, handle.number, Nvml.INVALID_ARGUMENT)
        if call := _GPU_INSTANCE_CALLS.get(request.verb):
            return call(request, gpu, instance)
        raise Refused(Nvml.INVALID_ARGUMENT)
    device = next((each for each in gpu.mig.devices if each.index == handle.number), None)
    if device is None or request.caller.pid not in device.known_to:
        raise Refused(Nvml.INVALID_ARGUMENT)
    if handle.kind == Kind.COMPUTE_INSTANCE and request.verb == "nvmlComputeInstanceGetInfo_v2":
        return _compute_instance_info(gpu, device)
    if handle.kind == Kind.MIG_DEVICE and request.verb in _MIG_DEVICE_CALLS:
        return _MIG_DEVICE_CALLS[request.verb](driver, request, gpu, device)
    raise Refused(Nvml.NOT_SUPPORTED if request.verb in _UNSUPPORTED else Nvml.INVALID_ARGUMENT)


def give_handle(request: Request, gpu: Gpu, device: MigDevice, kind: Kind = Kind.MIG_DEVICE) -> bytes:
    """As the header warns, it is the handle that a destroyed device at that index had."""
    device.known_to.add(request.caller.pid)
    return Handle(gpu.spec.index, kind, device.index).pack()


def _number(value: int) -> bytes:
    return struct.pack("I", value)


def _refuse(code: Nvml) -> Callable[[Driver, Request, Gpu], bytes]:
    def call(*_: object) -> bytes:
        raise Refused(code)

    return call


def _mode(_: Driver, __: Request, gpu: Gpu) -> bytes:
    if gpu.model.mig == "absent":
        raise Refused(Nvml.NOT_SUPPORTED)
    return struct.pack("II", gpu.mig.enabled, gpu.mig.pending)


def _device_by_index(_: Driver, request: Request, gpu: Gpu) -> bytes:
    mig.check_enabled(gpu)
    index, shown = int(request.args[1]), gpu.mig_devices_shown(request)
    if index not in shown:
        raise Refused(Nvml.NOT_FOUND if index in MIG_INDEXES else Nvml.INVALID_ARGUMENT)
    return give_handle(request, gpu, shown[index])


def _index(_: Driver, request: Request, gpu: Gpu, device: MigDevice) -> bytes:
    return _number(next(index for index, each in gpu.mig_devices_shown(request).items() if each is device))


def _attributes(_: Driver, __: Request, ___: Gpu, device: MigDevice) -> bytes:
    profile = device.gpu_instance.profile
    return struct.pack(
        "8IQ", device.sm_count, *profile.engines, profile.slices, device.slices, profile.memory_mib
    )


def _memory(driver: Driver, request: Request, gpu: Gpu, device: MigDevice) -> bytes:
    free, total = driver.free_and_total_in(gpu, device.gpu_instance)
    reserved = (0,) if request.verb.endswith("_v2") else ()
    return b"".join(struct.pack("Q", size) for size in (total, *reserved, free, total - free))


def _processes(driver: Driver, request: Request, gpu: Gpu, device: MigDevice) -> bytes:
    return b"".join(
        struct.pack("IQII", process.pid, process.memory, device.gpu_instance.id, device.id)
        for process in readings.read_processes(driver, gpu, request.caller)
        if process.mig_device is device and "MPS" not in request.verb
    )


def _check_privileged(request: Request) -> None:
    if request.caller.uid != 0 or not capabilities.may_monitor(request):
        raise Refused(Nvml.NO_PERMISSION)


def _gpu_instance(gpu: Gpu, number: int, if_absent: Nvml) -> GpuInstance:
    for instance in gpu.mig.gpu_instances:
        if instance.id == number:
            return instance
    raise Refused(if_absent)


def _gpu_instance_by_id(_: Driver, request: Request, gpu: Gpu) -> bytes:
    mig.check_enabled(gpu)
    _check_privileged(request)
    instance = _gpu_instance(gpu, int(request.args[1]), Nvml.NOT_FOUND)
    return Handle(gpu.spec.index, Kind.GPU_INSTANCE, instance.id).pack()


def _gpu_instance_info(_: Request, gpu: Gpu, instance: GpuInstance) -> bytes:
    numbers = struct.pack("4I", instance.id, instance.profile.id, instance.start, instance.profile.size)
    return Handle(gpu.spec.index).pack() + numbers


def _compute_instance_by_id(request: Request, gpu: Gpu, instance: GpuInstance) -> bytes:
    _check_privileged(request)
    for device in gpu.mig.devices_in(instance):
        if device.id == int(request.args[1]):
            return give_handle(request, gpu, device, Kind.COMPUTE_INSTANCE)
    raise Refused(Nvml.NOT_FOUND)


def _compute_instance_info(gpu: Gpu, device: MigDevice) -> bytes:
    parents = Handle(gpu.spec.index), Handle(gpu.spec.index, Kind.GPU_INSTANCE, device.gpu_instance.id)
    numbers = struct.pack("4I", device.id, COMPUTE_PROFILE_IDS[device.slices], device.start, device.slices)
    return b"".join(parent.pack() for parent in parents) + numbers


def _find_profile(request: Request, gpu: Gpu) -> Profile:
    mig.check_enabled(gpu)
    if not capabilities.may_monitor(request):
        raise Refused(Nvml.NO_PERMISSION)
    number, by_id = int(request.args[1]), "ById" in request.verb
    for profile in gpu.mig.profiles:
        if number == (profile.id if by_id else profile.index):
            return profile
    raise Refused(Nvml.INVALID_ARGUMENT if by_id or number >= GPU_INSTANCE_PROFILES else Nvml.NOT_SUPPORTED)


def _profile_info(_: Driver, request: Request, gpu: Gpu) -> bytes:
    profile = _find_profile(request, gpu)
    numbers = (profile.id, False, profile.slices, profile.most, profile.sm_count, *profile.engines)
    if request.verb.endswith("V"):  # The reply starts after the version, so the padding is spelled out.
        return struct.pack("=10I4xQ96s", *numbers, profile.memory_mib, f"MIG {profile.name}".encode())
    return struct.pack("10IQ", *numbers, profile.memory_mib)


def _compute_profile_info(request: Request, _: Gpu, instance: GpuInstance) -> bytes:
    profile, (number, engine_profile) = instance.profile, map(int, request.args[1:3])
    if engine_profile or number >= COMPUTE_INSTANCE_PROFILES:
        raise Refused(Nvml.INVALID_ARGUMENT)
    slices = next((size for size in profile.compute_sizes if COMPUTE_PROFILE_IDS[size] == number), None)
    if slices is None:
        raise Refused(Nvml.NOT_SUPPORTED)
    numbers = (number, slices, profile.slices // slices, profile.sm_count_with(slices), *profile.engines)
    if request.verb.endswith("V"):
        return struct.pack("9I96s", *numbers, f"MIG {profile.name_with(slices)}".encode())
    return struct.pack("9I", *numbers)


PARENT_CALLS: dict[str, Callable[[Driver, Request, Gpu], bytes]] = {
    "nvmlDeviceGetMigMode": _mode,
    "nvmlDeviceIsMigDeviceHandle": lambda *_: _number(False),
    "nvmlDeviceGetMaxMigDeviceCount": lambda _, __, gpu: _number(len(MIG_INDEXES) if gpu.mig.enabled else 0),
    "nvmlDeviceGetMigDeviceHandleByIndex": _device_by_index,
    "nvmlDeviceGetGpuInstanceById": _gpu_instance_by_id,
    "nvmlDeviceGetGpuInstanceProfileInfo": _profile_info,
    "nvmlDeviceGetGpuInstanceProfileInfoV": _profile_info,
    "nvmlDeviceGetGpuInstanceProfileInfoByIdV": _profile_info,
    "nvmlDeviceGetAttributes_v2": _refuse(Nvml.NOT_SUPPORTED),
    "nvmlDeviceGetGpuInstanceId": _refuse(Nvml.NOT_SUPPORTED),
    "nvmlDeviceGetComputeInstanceId": _refuse(Nvml.NOT_SUPPORTED),
}

_MIG_DEVICE_CALLS: dict[str, Callable[[Driver, Request, Gpu, MigDevice], bytes]] = {
    "nvmlDeviceIsMigDeviceHandle": lambda *_: _number(True),
    "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda _, __, gpu, ___: Handle(gpu.spec.index).pack(),
    "nvmlDeviceGetUUID": lambda _, __, ___, device: device.uuid.encode(),
    "nvmlDeviceGetName": lambda _, __, gpu, device: gpu.name_of(device).encode(),
    "nvmlDeviceGetIndex": _index,
    "nvmlDeviceGetGpuInstanceId": lambda _, __, ___, device: _number(device.gpu_instance.id),
    "nvmlDeviceGetComputeInstanceId": lambda _, __, ___, device: _number(device.id),
    "nvmlDeviceGetComputeMode": lambda _, __, gpu, ___: _number(gpu.compute_mode),
    "nvmlDeviceGetAttributes_v2": _attributes,
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetMemoryInfo_v2": _memory,
    "nvmlDeviceGetComputeRunningProcesses_v3": _processes,
    "nvmlDeviceGetMPSComputeRunningProcesses_v3": _processes,
}

_GPU_INSTANCE_CALLS: dict[str, Callable[[Request, Gpu, GpuInstance], bytes]] = {
    "nvmlGpuInstanceGetInfo": _gpu_instance_info,
    "nvmlGpuInstanceGetComputeInstanceById": _compute_instance_by_id,
    "nvmlGpuInstanceGetComputeInstanceProfileInfo": _compute_profile_info,
    "nvmlGpuInstanceGetComputeInstanceProfileInfoV": _compute_profile_info,
}
