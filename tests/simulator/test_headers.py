"""The numbers and layouts that the product and the simulator use are those of NVIDIA's headers."""

import ctypes
import re
import subprocess
from pathlib import Path

import pynvml
import pytest

from kubelet_plugin.host import nvml
from sandbox.nvidia import mig_profiles, root, spec
from sandbox.nvidia.kernel import state
from sandbox.nvidia.kernel.codes import Cuda, Nvml
from tests.simulator.header import INCLUDES

NATIVE = Path(root.__file__).with_name("native")
STRUCTURES = {
    "nvmlComputeInstanceInfo_t": pynvml.c_nvmlComputeInstanceInfo_t,
    "nvmlDeviceAttributes_t": pynvml.c_nvmlDeviceAttributes,
    "nvmlEventData_t": pynvml.c_nvmlEventData_t,
    "nvmlFieldValue_t": pynvml.c_nvmlFieldValue_t,
    "nvmlGetMemoryLimits_v1_t": pynvml.c_nvmlGetMemoryLimits_v1_t,
    "nvmlGpuFabricInfo_v2_t": pynvml.c_nvmlGpuFabricInfo_v2_t,
    "nvmlGpuInstanceInfo_t": pynvml.c_nvmlGpuInstanceInfo_t,
    "nvmlGpuInstanceProfileInfo_v2_t": pynvml.c_nvmlGpuInstanceProfileInfo_v2_t,
    "nvmlMemory_t": pynvml.c_nvmlMemory_t,
    "nvmlMemory_v2_t": pynvml.c_nvmlMemory_v2_t,
    "nvmlPciInfo_t": pynvml.nvmlPciInfo_t,
    "nvmlProcessInfo_t": pynvml.c_nvmlProcessInfo_t,
    "nvmlProcessUtilizationSample_t": pynvml.c_nvmlProcessUtilizationSample_t,
    "nvmlSample_t": pynvml.c_nvmlSample_t,
    "nvmlSetMemoryLimits_v1_t": pynvml.c_nvmlSetMemoryLimits_v1_t,
}
ERRORS = ("NOT_SUPPORTED", "NOT_FOUND", "TIMEOUT", "FUNCTION_NOT_FOUND", "GPU_IS_LOST", "RESET_REQUIRED")
ARCHITECTURES = {
    f"NVML_DEVICE_ARCH_{name.split()[0].upper()}": code for code, name in nvml._ARCHITECTURES.items()
}


def complaints(source):
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-DBRANCH=615", f"-I{NATIVE}"]
    done = subprocess.run(["cc", *flags, *INCLUDES, "-xc", "-"], input=source, capture_output=True, text=True)
    return done.stderr


def disagreements(values):
    checks = (f'_Static_assert(({name}) == {value}ULL, "{name}");' for name, value in values.items())
    return complaints("\n".join(["#include <stddef.h>", "#include <cuda.h>", "#include <nvml.h>", *checks]))


@pytest.mark.parametrize("source", ["nvml.c", "cuda.c", "program.c", "wire.c", "../../workload/gpu-alloc.c"])
def test_the_c_compiles_without_warnings(source):
    assert complaints((NATIVE / source).read_text()) == ""


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        ("nvml.c", "nvmlDeviceGetPciInfo_v3, nvmlPciInfo_t", "nvmlDeviceGetPciInfo_v3, nvmlPciInfoExt_t"),
        ("cuda.c", "cuDeviceTotalMem_v2(size_t", "cuDeviceTotalMem_v2(unsigned"),
    ],
)
def test_a_wrong_prototype_does_not_compile(source, right, wrong):
    assert "conflicting types" in complaints((NATIVE / source).read_text().replace(right, wrong))


def test_the_products_numbers():
    values = {f"NVML_ERROR_{name}": getattr(nvml, name) for name in (*ERRORS, "UNKNOWN")} | {
        "NVML_COMPUTEMODE_EXCLUSIVE_PROCESS": nvml.EXCLUSIVE_PROCESS,
        "NVML_DEVICE_MEMORY_LIMIT_MAX": nvml.NO_LIMIT,
        "NVML_FI_DEV_GET_GPU_RECOVERY_ACTION": nvml._RECOVERY_ACTION_FIELD,
        "NVML_GPU_UTILIZATION_SAMPLES": nvml._GPU_UTILIZATION_SAMPLES,
        "NVML_GPU_FABRIC_STATE_IN_PROGRESS": nvml._FABRIC_IN_PROGRESS,
        "NVML_GPU_FABRIC_STATE_NOT_STARTED": nvml._FABRIC_NOT_STARTED,
        "nvmlEventTypeDoubleBitEccError": nvml.EVENT_DOUBLE_BIT_ECC,
        "nvmlEventTypeGpuUnavailableError": nvml.EVENT_UNAVAILABLE,
        "nvmlEventTypeXidCriticalError": nvml.EVENT_XID,
        "nvmlGpuFabricInfo_v2": pynvml.nvmlGpuFabricInfo_v2,
        "nvmlMemory_v2": pynvml.nvmlMemory_v2,
    }
    assert disagreements(values | ARCHITECTURES) == ""
    assert "NVML_ERROR_TIMEOUT" in disagreements({"NVML_ERROR_TIMEOUT": nvml.NOT_FOUND})


def test_the_simulators_error_codes():
    values = {f"NVML_ERROR_{code.name}": code.value for code in Nvml}
    assert disagreements(values | {f"CUDA_ERROR_{code.name}": code.value for code in Cuda}) == ""


def test_the_simulators_mig_numbers():
    revisions = {"1g.10gb+me": "_REV1", "1g.20gb": "_REV2"}
    values = {
        f"NVML_GPU_INSTANCE_PROFILE_{profile.slices}_SLICE{revisions.get(profile.name, '')}": profile.index
        for profile in mig_profiles.profiles_of(spec.MODELS["h100-mig"])
    }
    for slices, number in mig_profiles.COMPUTE_PROFILE_IDS.items():
        values[f"NVML_COMPUTE_INSTANCE_PROFILE_{slices}_SLICE"] = number
    values["NVML_GPU_INSTANCE_PROFILE_COUNT"] = mig_profiles.GPU_INSTANCE_PROFILES
    values["NVML_COMPUTE_INSTANCE_PROFILE_COUNT"] = mig_profiles.COMPUTE_INSTANCE_PROFILES
    values["NVML_GPU_INSTANCE_ID_ANY"] = values["NVML_COMPUTE_INSTANCE_ID_ANY"] = state.NO_INSTANCE
    assert disagreements(values) == ""


def test_the_workloads_numbers():
    source = (NATIVE / "../../workload/gpu-alloc.c").read_text()
    own = dict(re.findall(r"(\w+) = (\d+),", source))
    values = {
        "CUDA_ERROR_OUT_OF_MEMORY": own["CUDA_OUT_OF_MEMORY"],
        "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": own["SM_COUNT"],
        "CU_DEVICE_ATTRIBUTE_MPS_ENABLED": own["MPS_ENABLED"],
        "CU_MEM_ATTACH_GLOBAL": own["ATTACH_GLOBAL"],
    }
    assert disagreements(values) == ""


def test_the_layout_of_each_structure_that_the_product_passes():
    values = {f"sizeof({name})": ctypes.sizeof(structure) for name, structure in STRUCTURES.items()}
    for name, structure in STRUCTURES.items():
        for member, *_ in structure._fields_:
            values[f"offsetof({name}, {member})"] = getattr(structure, member).offset
    assert disagreements(values) == ""
