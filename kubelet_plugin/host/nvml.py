"""The one door to NVML: typed results, errors of ours, and no call that can hang its caller.

A call into a faulty GPU may never return. Each GPU therefore has a thread of its own, and callers wait for
it with a deadline, so that the other GPUs carry on. Calls to the driver as a whole have the same deadline.
"""

import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from dra_driver.errors import GpufracError

T = TypeVar("T")

INVALID_ARGUMENT = 2
NOT_SUPPORTED = 3
NOT_FOUND = 6
TIMEOUT = 10
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
RESET_REQUIRED = 16
UNKNOWN = 999

NO_LIMIT = 2**64 - 1
EXCLUSIVE_PROCESS = 3

EVENT_DOUBLE_BIT_ECC = 0x2
EVENT_XID = 0x8
EVENT_UNAVAILABLE = 0x4000

_CALL_SECONDS = 10
_RECOVERY_ACTION_FIELD = 230
_GPU_UTILIZATION_SAMPLES = 1
_NO_INSTANCE = 0xFFFFFFFF
_FABRIC_NOT_STARTED, _FABRIC_IN_PROGRESS = 1, 2
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}


class NvmlError(GpufracError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def may_pass(self) -> bool:
        """Whether it tells of the GPU's state just now, rather than of what the driver can do."""
        return self.code in (TIMEOUT, GPU_IS_LOST, RESET_REQUIRED, UNKNOWN)

    @property
    def unsupported(self) -> bool:
        return self.code in (NOT_SUPPORTED, FUNCTION_NOT_FOUND)

    @property
    def gpu_is_down(self) -> bool:
        """Whether it says that the whole GPU is out of order, and not only the one call."""
        return self.code in (TIMEOUT, GPU_IS_LOST, RESET_REQUIRED)

    @property
    def means_no_limit(self) -> bool:
        """As the answer to `read_limits`."""
        return self.unsupported or self.code == NOT_FOUND


@dataclass(frozen=True)
class Description:
    index: int
    uuid: str
    minor: int
    product: str
    architecture: str
    compute_capability: tuple[int, int]
    # As sysfs spells it: 0000:1b:00.0. Empty if the driver does not say.
    pci_bus_id: str
    mig_enabled: bool


@dataclass(frozen=True)
class Memory:
    total: int
    reserved: int
    free: int

    @property
    def used(self) -> int:
        # NVML's own field may or may not include what is reserved.
        return max(0, self.total - self.reserved - self.free)


@dataclass(frozen=True)
class MigInstance:
    """A compute instance, which NVML calls a MIG device."""

    uuid: str
    profile: str
    gpu_instance: int
    compute_instance: int
    memory: int

    @property
    def place(self) -> tuple[int, int, str]:
        return self.gpu_instance, self.compute_instance, self.profile


@dataclass(frozen=True)
class Limits:
    soft: int
    hard: int


UNLIMITED = Limits(0, NO_LIMIT)


@dataclass(frozen=True)
class Reading:
    limits: Limits
    used: int | None


@dataclass(frozen=True)
class Event:
    uuid: str
    kind: int
    xid: int
    # None if it concerns the whole GPU.
    gpu_instance: int | None = None


def _call(name: str, *arguments: object) -> Any:
    try:
        return getattr(pynvml, name)(*arguments)
    except pynvml.NVMLError as error:
        raise NvmlError(error.value, f"{name}: {error} (NVML error {error.value})") from None


def _settle(answer: Future[T], work: Callable[[], T]) -> None:
    if answer.set_running_or_notify_cancel():
        try:
            answer.set_result(work())
        except BaseException as error:
            answer.set_exception(error)


_under_way: dict[str, Future[Any]] = {}


def _ask_driver(name: str) -> Any:
    """A call that is overdue is waited for again, not repeated: a driver may be slow rather than hung."""
    if name not in _under_way:
        _under_way[name] = Future()
        arguments = _under_way[name], partial(_call, name)
        threading.Thread(target=_settle, args=arguments, name="nvml", daemon=True).start()
    if not wait([_under_way[name]], _CALL_SECONDS).done:
        raise NvmlError(
            TIMEOUT,
            f"{name}: the driver has not answered for {_CALL_SECONDS} s: "
            "see `dmesg` on the node, and reboot it if this lasts",
        )
    return _under_way.pop(name).result()


class Device:
    """One GPU. Every method raises NvmlError."""

    def __init__(self, index: int, handle: object) -> None:
        self.index = index
        self.handle = handle
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._stuck = False
        self._thread = threading.Thread(target=self._serve, name=f"nvml {index}", daemon=True)
        self._thread.start()

    def open(self) -> None:
        """Takes its handle, which also makes the driver initialise the GPU."""
        name = "nvmlDeviceGetHandleByIndex"
        self.handle = self._on_own_thread(name, lambda: _call(name, self.index))

    def uuid(self) -> str:
        return str(self._ask("nvmlDeviceGetUUID"))

    def describe(self) -> Description:
        pci = self._ask_if_it_tells("nvmlDeviceGetPciInfo_v3")
        return Description(
            index=self.index,
            uuid=self.uuid(),
            minor=self._ask("nvmlDeviceGetMinorNumber"),
            product=self._ask("nvmlDeviceGetName"),
            architecture=_ARCHITECTURES.get(self._ask_if_it_tells("nvmlDeviceGetArchitecture"), "Unknown"),
            compute_capability=self._ask("nvmlDeviceGetCudaComputeCapability"),
            pci_bus_id=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else "",
            mig_enabled=self.mig_enabled(),
        )

    def mig_enabled(self) -> bool:
        modes = _if_supported(lambda: self._ask("nvmlDeviceGetMigMode"))
        return bool(modes and modes[0])

    def mig_instances(self) -> dict[MigInstance, Memory]:
        """No handle is kept: that of a destroyed instance comes to mean whichever takes its index."""

        def read() -> dict[MigInstance, Memory]:
            found: dict[MigInstance, Memory] = {}
            for index in range(self._ask("nvmlDeviceGetMaxMigDeviceCount")):
                try:
                    found.update([_read_instance(self._ask("nvmlDeviceGetMigDeviceHandleByIndex", index))])
                except NvmlError as error:  # Indexes have gaps, and an instance can go at any moment.
                    if error.code not in (NOT_FOUND, INVALID_ARGUMENT):
                        raise
            return found

        return self._on_own_thread("nvmlDeviceGetMigDeviceHandleByIndex", read)

    def memory(self) -> Memory:
        info = self._ask("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2)
        return Memory(info.total, info.reserved, info.free)

    def total_memory_v1(self) -> int:
        """What a program that uses the older call is shown."""
        return int(self._ask("nvmlDeviceGetMemoryInfo").total)

    def set_limits(self, cgroup: Path, limits: Limits) -> None:
        # ctypes would wrap a number out of range, and -1 means no limit.
        if not 0 <= limits.soft <= limits.hard <= NO_LIMIT:
            raise ValueError(f"impossible limits: {limits}")
        request = pynvml.c_nvmlSetMemoryLimits_v1_t()
        request.nameSpace, request.softLimit, request.hardLimit = str(cgroup), limits.soft, limits.hard
        self._ask("nvmlDeviceSetMemoryLimits_v1", request)

    def set_and_read_limits(self, cgroup: Path, limits: Limits) -> Limits:
        """In one turn of the GPU's thread, since a container's start waits for it."""

        def both() -> Limits:
            self.set_limits(cgroup, limits)
            return self.read_limits(cgroup).limits

        return self._on_own_thread("nvmlDeviceSetMemoryLimits_v1", both)

    def read_limits(self, cgroup: Path) -> Reading:
        answer = pynvml.c_nvmlGetMemoryLimits_v1_t()
        answer.nameSpace = str(cgroup)
        self._ask("nvmlDeviceGetMemoryLimits_v1", answer)
        used = None if answer.currentUsed == NO_LIMIT else answer.currentUsed
        return Reading(Limits(answer.softLimit, answer.hardLimit), used)

    def processes(self) -> dict[int, int | None]:
        """The memory of each process that has a context, MPS clients included; None where it is unknown."""
        return _memory_by_pid(self._ask("nvmlDeviceGetComputeRunningProcesses")) | self.mps_clients()

    def mps_clients(self) -> dict[int, int | None]:
        return _memory_by_pid(
            _if_supported(lambda: self._ask("nvmlDeviceGetMPSComputeRunningProcesses")) or []
        )

    def sm_percent_by_process(self, since_microseconds: int) -> dict[int, int]:
        """The newest sample of each process that was busy. An idle process has none."""
        try:
            samples = self._ask("nvmlDeviceGetProcessUtilization", since_microseconds)
        except NvmlError as error:
            if error.code == NOT_FOUND:
                return {}
            raise
        samples = sorted(samples, key=lambda sample: sample.timeStamp)
        return {sample.pid: sample.smUtil for sample in samples if sample.pid and sample.smUtil <= 100}

    def was_busy(self, since_microseconds: int) -> bool:
        """Whether any kernel has run, whoever's it was."""
        try:
            _, samples = self._ask("nvmlDeviceGetSamples", _GPU_UTILIZATION_SAMPLES, since_microseconds)
        except NvmlError as error:
            if error.code == NOT_FOUND:
                return False
            raise
        return any(sample.sampleValue.uiVal for sample in samples)

    def compute_mode(self) -> int:
        return int(self._ask("nvmlDeviceGetComputeMode"))

    def set_compute_mode(self, mode: int) -> None:
        self._ask("nvmlDeviceSetComputeMode", mode)

    def uncorrected_ecc_errors(self) -> int:
        """Since the GPU was last reset."""
        return int(self._ask_if_it_tells("nvmlDeviceGetTotalEccErrors", 1, 0) or 0)

    def row_remapping_failed(self) -> bool:
        rows = self._ask_if_it_tells("nvmlDeviceGetRemappedRows")
        return bool(rows and rows[3])

    def needs_recovery(self) -> bool:
        """Whether the driver asks for a reset, a reboot or a drain."""
        fields = self._ask_if_it_tells("nvmlDeviceGetFieldValues", [_RECOVERY_ACTION_FIELD])
        return bool(fields and fields[0].nvmlReturn == 0 and fields[0].value.uiVal)

    def awaits_fabric(self) -> bool:
        """Whether it has yet to register with the fabric manager. CUDA starts even if that has failed."""
        info = pynvml.c_nvmlGpuFabricInfo_v2_t()
        self._ask_if_it_tells("nvmlDeviceGetGpuFabricInfoV", ctypes.byref(info))
        return info.state in (_FABRIC_NOT_STARTED, _FABRIC_IN_PROGRESS)

    def subscribe(self, event_set: object, kinds: int) -> None:
        # One unsupported bit would register nothing at all.
        supported = self._ask("nvmlDeviceGetSupportedEventTypes")
        self._ask("nvmlDeviceRegisterEvents", kinds & supported, event_set)

    def _ask(self, name: str, *arguments: object) -> Any:
        return self._on_own_thread(name, lambda: _call(name, self.handle, *arguments))

    def _ask_if_it_tells(self, name: str, *arguments: object) -> Any:
        """For a fact that a GPU can be shared without. None if the call fails."""
        try:
            return self._ask(name, *arguments)
        except NvmlError as error:
            if error.gpu_is_down:
                raise
            return None

    def _on_own_thread(self, name: str, work: Callable[[], T]) -> T:
        if threading.current_thread() is self._thread:
            return work()
        if self._stuck:
            raise self._hung(name)
        answer: Future[T] = Future()
        self._calls.put((answer, work))
        try:
            return answer.result(_CALL_SECONDS)
        except TimeoutError:
            if not answer.cancel():
                self._stuck = True
                answer.add_done_callback(lambda _: setattr(self, "_stuck", False))
            raise self._hung(name) from None

    def _hung(self, call: str) -> NvmlError:
        return NvmlError(TIMEOUT, f"{call}: GPU {self.index} has not answered for {_CALL_SECONDS} s")

    def _serve(self) -> None:
        while True:
            _settle(*self._calls.get())


def _read_instance(handle: object) -> tuple[MigInstance, Memory]:
    info = _call("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    instance = MigInstance(
        uuid=_call("nvmlDeviceGetUUID", handle),
        profile=_call("nvmlDeviceGetName", handle).rpartition(" ")[2],  # NVIDIA H100 80GB HBM3 MIG 3g.40gb
        gpu_instance=_call("nvmlDeviceGetGpuInstanceId", handle),
        compute_instance=_call("nvmlDeviceGetComputeInstanceId", handle),
        memory=info.total - info.reserved,
    )
    return instance, Memory(info.total, info.reserved, info.free)


class MigGoneError(NvmlError):
    pass


class MigDevice(Device):
    """One instance. Its memory is its own, and every other answer is its GPU's, from that GPU's thread."""

    def __init__(self, parent: Device, instance: MigInstance) -> None:
        self.index, self.handle = parent.index, parent.handle
        self.gpu_instance = instance.gpu_instance
        self._parent, self._place = parent, instance.place

    def memory(self) -> Memory:
        for instance, memory in self.mig_instances().items():
            if instance.place == self._place:
                return memory
        raise MigGoneError(NOT_FOUND, "the MIG instance no longer exists")

    def sm_percent_by_process(self, since_microseconds: int) -> dict[int, int]:
        """NVIDIA names no error for this under MIG, and "no samples" would make a busy pod seem idle."""
        raise NvmlError(NOT_SUPPORTED, "the driver does not sample the use of a MIG instance")

    def _on_own_thread(self, name: str, work: Callable[[], T]) -> T:
        return self._parent._on_own_thread(name, work)


class Events:
    """Errors that the GPUs report from now on."""

    def __init__(self) -> None:
        self._set = _call("nvmlEventSetCreate")

    def add(self, device: Device) -> None:
        device.subscribe(self._set, EVENT_DOUBLE_BIT_ECC | EVENT_XID | EVENT_UNAVAILABLE)

    def wait(self, seconds: float) -> Event | None:
        try:
            data = _call("nvmlEventSetWait_v2", self._set, int(seconds * 1000))
        except NvmlError as error:
            if error.code == TIMEOUT:
                return None
            raise
        uuid = ""
        with suppress(NvmlError):  # The event may be that the GPU is gone.
            uuid = _call("nvmlDeviceGetUUID", data.device)
        instance = None if data.gpuInstanceId == _NO_INSTANCE else data.gpuInstanceId
        return Event(uuid, data.eventType, data.eventData, instance)

    def close(self) -> None:
        with suppress(NvmlError):
            _call("nvmlEventSetFree", self._set)


class Nvml:
    """For one thread at a time. The library stays loaded for good, so a new driver needs a new process."""

    def __init__(self, library: Path) -> None:
        try:
            pynvml.nvmlLib = ctypes.CDLL(str(library))
        except OSError as error:
            raise NvmlError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, f"cannot load NVML: {error}") from error
        _ask_driver("nvmlInit")
        self._devices: dict[int, Device] = {}

    def driver_version(self) -> str:
        return str(_ask_driver("nvmlSystemGetDriverVersion"))

    def cuda_version(self) -> tuple[int, int]:
        # The _v2 call asks libcuda.so.1, which this process's loader cannot find by name.
        number = _ask_driver("nvmlSystemGetCudaDriverVersion")
        return number // 1000, number % 1000 // 10

    def count(self) -> int:
        return int(_ask_driver("nvmlDeviceGetCount"))

    def device(self, index: int) -> Device:
        if index not in self._devices:
            self._devices[index] = Device(index, None)
        if self._devices[index].handle is None:
            self._devices[index].open()
        return self._devices[index]

    def answering_devices(self) -> list[Device]:
        devices = []
        for index in range(self.count()):
            with suppress(NvmlError):
                devices.append(self.device(index))
        return devices

    def close(self) -> None:
        """Lets go of the driver. Its Devices are useless from then on."""
        _ask_driver("nvmlShutdown")


def _if_supported(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except NvmlError as error:
        if error.unsupported:
            return None
        raise


def _memory_by_pid(processes: list[Any]) -> dict[int, int | None]:
    return {process.pid: process.usedGpuMemory for process in processes if process.pid}
