"""The driver root, and what unmodified pynvml finds through it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver.errors import GpufracError
from sandbox.nvidia import DriverSpec, install, is_ready, kernel_command, parse_gpus
from tests.simulator.rig import CACHE, MIB

MIXED = pytest.mark.parametrize("rig", [{"gpus": "h100=2,l40s,h100-mig,gb10"}], indirect=True)


@pytest.mark.parametrize("text", ["", "h900=1", "h100=0", "h100=-1", "h100=two", "h100=", "h100=64,t4"])
def test_a_bad_gpu_list_is_refused(text):
    with pytest.raises(GpufracError, match=r"choose from|bad count"):
        parse_gpus(text)


def test_gpus_have_stable_identities():
    gpus = parse_gpus("h100=6,l40s=2")
    assert gpus[0].uuid == "GPU-7ee90a08-ee6b-2c54-02d0-dff15dba3fa6"
    assert len({gpu.uuid[:12] for gpu in gpus}) == len({gpu.minor for gpu in gpus}) == 8
    assert all(gpu.minor != gpu.index for gpu in (*gpus, *parse_gpus("t4")))


@MIXED
def test_nvml_describes_each_gpu(rig, nvml):
    assert (nvml.nvmlSystemGetDriverVersion(), nvml.nvmlSystemGetCudaDriverVersion()) == (
        "615.71.09",
        13040,
    )
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    assert [nvml.nvmlDeviceGetUUID(handle) for handle in handles] == rig.uuids
    l40s = nvml.nvmlDeviceGetHandleByUUID(rig.uuids[2])
    assert nvml.nvmlDeviceGetName(l40s) == "NVIDIA L40S"
    assert (nvml.nvmlDeviceGetIndex(l40s), nvml.nvmlDeviceGetMinorNumber(l40s)) == (2, 3)
    assert nvml.nvmlDeviceGetCudaComputeCapability(l40s) == (8, 9)
    assert nvml.nvmlDeviceGetArchitecture(l40s) == nvml.NVML_DEVICE_ARCH_ADA
    pci = nvml.nvmlDeviceGetPciInfo(handles[0])
    assert (pci.busId, pci.bus, pci.pciDeviceId) == ("00000000:1A:00.0", 0x1A, 0x233010DE)
    v1, v2 = (
        nvml.nvmlDeviceGetMemoryInfo(l40s),
        nvml.nvmlDeviceGetMemoryInfo(l40s, version=nvml.nvmlMemory_v2),
    )
    assert (v1.total, v1.used) == (v2.total, v2.reserved) == (46068 * MIB, 580 * MIB)
    assert (v2.used, v2.free) == (0, v1.free)
    assert [nvml.nvmlDeviceGetMigMode(handles[index]) for index in (0, 3)] == [[0, 0], [1, 1]]


@MIXED
def test_nvml_fails_with_the_real_codes(nvml, handle):
    l40s, gb10 = map(nvml.nvmlDeviceGetHandleByIndex, (2, 4))
    for code, call in [
        (2, lambda: nvml.nvmlDeviceGetHandleByIndex(5)),
        (2, lambda: nvml.nvmlDeviceGetName(None)),
        (3, lambda: nvml.nvmlDeviceGetMigMode(l40s)),
        (3, lambda: nvml.nvmlDeviceGetMemoryInfo(gb10)),
        (3, lambda: nvml.nvmlDeviceGetMemoryInfo(gb10, version=nvml.nvmlMemory_v2)),
        (6, lambda: nvml.nvmlDeviceGetHandleByUUID("GPU-absent")),
        (25, lambda: nvml.nvmlDeviceGetMemoryInfo(handle, version=2)),
        (1, lambda: nvml.nvmlShutdown() or nvml.nvmlDeviceGetCount()),
    ]:
        with pytest.raises(nvml.NVMLError) as failure:
            call()
        assert failure.value.value == code


@pytest.mark.parametrize("rig", [{"version": 580}], indirect=True)
def test_r580_lacks_the_limit_calls(nvml, handle):
    assert nvml.nvmlSystemGetDriverVersion().startswith("580.")
    with pytest.raises(nvml.NVMLError_FunctionNotFound):
        nvml.nvmlDeviceGetMemoryLimits_v1(handle, nvml.c_nvmlGetMemoryLimits_v1_t())


def test_a_restart_is_a_reboot(rig, nvml):
    client, daemon = rig.cuda().open(MIB), rig.start_mps()
    assert (
        "already has a kernel"
        in subprocess.run(kernel_command(rig.root), capture_output=True, text=True).stderr
    )
    rig.halt()
    assert not is_ready(rig.root)
    with pytest.raises(nvml.NVMLError_DriverNotLoaded):
        nvml.nvmlInit()
    assert rig.run("nvidia-smi").returncode == 9
    assert (client.synchronize(), daemon.wait(30)) == (999, 1)
    rig.boot()
    assert nvml.nvmlDeviceGetCount() == 2
    assert rig.control.state()["processes"] == []


def test_the_root_works_after_moving_somewhere_deep(rig):
    moved = rig.directory / ("deep" * 40)
    rig.root.rename(moved)
    assert is_ready(moved)
    assert rig.uuids[1] in rig.output(moved / "usr/bin/nvidia-smi", "-L")


def test_installing_again_replaces_the_driver(tmp_path):
    install(tmp_path, DriverSpec(parse_gpus("h100=4")), CACHE)
    install(tmp_path, DriverSpec(parse_gpus("t4"), version=580), CACHE)
    assert [path.name for path in tmp_path.glob("dev/nvidia[0-9]")] == ["nvidia1"]
    assert not list(tmp_path.rglob("*615*"))
    assert json.loads((tmp_path / "etc/nvidia-simulator.json").read_text())["version"] == 580


def test_the_newer_call_for_cudas_version_needs_libcuda_on_the_search_path(rig):
    library = rig.root / "usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1"
    script = (
        f"from ctypes import *; nvml = CDLL('{library}'); nvml.nvmlInit_v2(); "
        "print(nvml.nvmlSystemGetCudaDriverVersion_v2(byref(c_int())))"
    )
    assert rig.output(sys.executable, "-IS", "-c", script) == "0\n"
    assert rig.output(sys.executable, "-IS", "-c", script, env={"LD_LIBRARY_PATH": ""}) == "12\n"


def test_nvml_holds_a_descriptor_only_until_its_last_shutdown(rig):
    nvml = rig.nvml()
    nvml.nvmlInit()
    held = open_sockets()
    nvml.nvmlShutdown()
    assert open_sockets() == held
    nvml.nvmlShutdown()
    assert len(held - open_sockets()) == 1


def open_sockets():
    with os.scandir("/proc/self/fd") as entries:
        return {entry.name for entry in entries if Path(entry).is_socket()}
