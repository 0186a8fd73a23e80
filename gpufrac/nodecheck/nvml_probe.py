"""A child process that asks NVML what gpufrac itself never does, and prints the answers as JSON.

Run as `python -I nvml_probe.py LIBRARY INDEX`. It is a process of its own because the answers depend on which
libraries are loaded, and on the pid namespace.
"""

import ctypes
import json
import sys

_FUNCTION_NOT_FOUND = 13
_MOST_PROCESSES = 1024


class _Fabric(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster_uuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique_id", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("health_mask", ctypes.c_uint),
    )


def _loader_finds(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def main(library: str, index: str) -> None:
    # First, since NVML may load it by its path, after which the loader knows the name.
    loader_finds_cuda = _loader_finds("libcuda.so.1")
    nvml = ctypes.CDLL(library)

    def call(name: str, *arguments: object) -> int:
        return int(getattr(nvml, name)(*arguments)) if hasattr(nvml, name) else _FUNCTION_NOT_FOUND

    handle, number = ctypes.c_void_p(), ctypes.c_uint()
    if code := call("nvmlInit_v2") or call("nvmlDeviceGetHandleByIndex_v2", int(index), ctypes.byref(handle)):
        sys.exit(f"NVML error {code}")
    fabric = _Fabric(version=ctypes.sizeof(_Fabric) | 2 << 24)
    # An nvmlProcessInfo_t takes three such words.
    count, room = ctypes.c_uint(_MOST_PROCESSES), (ctypes.c_uint64 * 3 * _MOST_PROCESSES)()
    listing_failed = call("nvmlDeviceGetComputeRunningProcesses_v3", handle, ctypes.byref(count), room)
    answers = {
        "numa_code": call("nvmlDeviceGetNumaNodeId", handle, ctypes.byref(number)),
        "fabric_code": call("nvmlDeviceGetGpuFabricInfoV", handle, ctypes.byref(fabric)),
        "fabric_state": fabric.state,
        "cuda_version_code": call("nvmlSystemGetCudaDriverVersion_v2", ctypes.byref(number)),
        "loader_finds_cuda": loader_finds_cuda,
        "processes_listed": None if listing_failed else count.value,
    }
    print(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
