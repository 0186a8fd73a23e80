"""NVIDIA's return codes, and the ways in which a call can end without a result."""

from enum import IntEnum


class Nvml(IntEnum):
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    GPU_IS_LOST = 15
    OPERATING_SYSTEM = 17
    IN_USE = 19
    INSUFFICIENT_RESOURCES = 23
    UNKNOWN = 999


class Cuda(IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    LAUNCH_FAILED = 719
    NOT_PERMITTED = 800
    SYSTEM_NOT_READY = 802
    MPS_RPC_FAILURE = 806
    MPS_SERVER_NOT_READY = 807
    MPS_MAX_CLIENTS_REACHED = 808
    MPS_CLIENT_TERMINATED = 810
    UNKNOWN = 999


class Refused(Exception):
    """The call returns this code."""

    def __init__(self, code: int, reason: str = "") -> None:
        super().__init__(reason or (code.name.replace("_", " ").lower() if isinstance(code, Nvml) else code))
        self.code = code


class NotYet(Exception):
    """The call blocks. It is tried again after every change, and at `deadline` on the monotonic clock."""

    def __init__(self, deadline: float | None = None) -> None:
        self.deadline = deadline
