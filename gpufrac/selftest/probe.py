"""A child process that plays a container: it joins a cgroup, then makes the CUDA calls that it is sent.

Run as `python -m gpufrac.selftest.probe CGROUP LIBCUDA`. Each line of input is a JSON list, a method of
`Cuda` and its arguments, and is answered with a JSON object. It exits when its input ends, so it never
outlives the selftest. It needs no compiler, which the plugin's image lacks.
"""

import ctypes
import json
import sys
from pathlib import Path

SUCCESS, OUT_OF_MEMORY = 0, 2

_SM_COUNT, _MPS_ENABLED = 16, 133
_ATTACH_GLOBAL = 1

Reply = dict[str, int | None]


class Cuda:
    """On the one GPU that CUDA_VISIBLE_DEVICES leaves. A reply's `code` is CUDA's."""

    def __init__(self, library: str) -> None:
        self._cuda = ctypes.CDLL(library)

    def open(self) -> Reply:
        device, context = ctypes.c_int(), ctypes.c_void_p()
        free, total, sms, mps = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_int(), ctypes.c_int()
        code = (
            self._cuda.cuInit(0)
            or self._cuda.cuDeviceGet(ctypes.byref(device), 0)
            or self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or self._cuda.cuCtxSetCurrent(context)
            or self._cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
            or self._cuda.cuDeviceGetAttribute(ctypes.byref(sms), _SM_COUNT, device)
        )
        # Older drivers lack this attribute.
        knows_mps = not code and not self._cuda.cuDeviceGetAttribute(ctypes.byref(mps), _MPS_ENABLED, device)
        return {"code": code, "total": total.value, "sms": sms.value, "mps": mps.value if knows_mps else None}

    def device_total(self) -> Reply:
        """After `open`."""
        total = ctypes.c_size_t()
        code = self._cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
        return {"code": code, "total": None if code else total.value}

    def fill(self, most: int, step: int) -> Reply:
        """Allocates `most` bytes, or as near as it gets to within `step`."""
        allocated, size, code = 0, most, SUCCESS
        while size >= step and code in (SUCCESS, OUT_OF_MEMORY):
            code = self._cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))
            if code == SUCCESS:
                allocated += size
            size = min(size, most - allocated) if code == SUCCESS else size // 2 // step * step
        return {"code": code if allocated < most else SUCCESS, "allocated": allocated}

    def allocate_managed(self, size: int) -> Reply:
        """Managed memory reaches the GPU only once the GPU writes to it; `written` is that write's code."""
        address, length = ctypes.c_uint64(), ctypes.c_size_t(size)
        code = self._cuda.cuMemAllocManaged(ctypes.byref(address), length, _ATTACH_GLOBAL)
        write = getattr(self._cuda, "cuMemsetD8_v2", None)
        written = (write(address, 1, length) or self._cuda.cuCtxSynchronize()) if write and not code else None
        return {"code": code, "written": written}

    def synchronize(self) -> Reply:
        return {"code": self._cuda.cuCtxSynchronize()}

    def nvml_totals(self, library: str, index: int) -> Reply:
        from kubelet_plugin.host.nvml import Nvml, NvmlError

        try:
            device = Nvml(Path(library)).device(index)
            memory = device.memory()
            return {"code": 0, "v1": device.total_memory_v1(), "v2": memory.total - memory.reserved}
        except NvmlError as error:
            return {"code": error.code, "v1": None, "v2": None}

    def smi_total(self, root: str, uuid: str) -> Reply:
        from dra_driver.errors import GpufracError
        from kubelet_plugin.host.driver import DriverRoot

        driver, query = (
            DriverRoot.find(Path(root)),
            ["--query-gpu=memory.total", "--format=csv,noheader,nounits"],
        )
        try:
            return {
                "code": 0,
                "total": int(driver.run([driver.require("nvidia-smi"), "-i", uuid, *query])) << 20,
            }
        except (GpufracError, ValueError):
            return {"code": 1, "total": None}


def main(cgroup: str, library: str) -> None:
    Path(cgroup, "cgroup.procs").write_text("0")
    cuda = Cuda(library)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(cuda, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
