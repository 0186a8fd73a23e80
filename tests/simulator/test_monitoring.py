"""Health events, process readings, `nvidia-smi` and the faults that a test can inject."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.errors import GpufracError
from sandbox.nvidia.control import Control
from tests.simulator.rig import GIB, MIB, NOBODY, needs_root, wait_until


@pytest.fixture
def events(nvml, handle):
    events = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(handle, 0xB, events)
    yield events
    nvml.nvmlEventSetFree(events)


def recovery_action(nvml, handle):
    (field,) = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    assert field.nvmlReturn == 0
    return field.value.uiVal


def test_an_xid_wakes_a_waiting_thread(rig, nvml, handle, events):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(nvml.nvmlEventSetWait_v2, events, 30_000)
        wait_until(lambda: rig.control.state()["blocked_calls"])
        rig.control.inject_xid(rig.uuids[0], 31)
        event = waiting.result()
    assert (nvml.nvmlDeviceGetUUID(event.device), event.eventType, event.eventData) == (rig.uuids[0], 8, 31)
    assert event.gpuInstanceId == event.computeInstanceId == 0xFFFFFFFF
    assert recovery_action(nvml, handle) == 0


def test_only_events_after_a_successful_registration_arrive(rig, nvml, events):
    other = nvml.nvmlDeviceGetHandleByIndex(1)
    with pytest.raises(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceRegisterEvents(other, nvml.nvmlDeviceGetSupportedEventTypes(other) | 0x10, events)
    rig.control.inject_xid(1, 79)
    nvml.nvmlDeviceRegisterEvents(other, 0x8, events)
    with pytest.raises(nvml.NVMLError_Timeout):
        nvml.nvmlEventSetWait_v2(events, 10)
    assert recovery_action(nvml, other) == 1


def test_an_ecc_error_can_be_polled_until_recovery(rig, nvml, handle, events):
    def polled():
        errors = nvml.nvmlDeviceGetTotalEccErrors(handle, 1, 0)
        return errors, nvml.nvmlDeviceGetRemappedRows(handle), recovery_action(nvml, handle)

    rig.control.inject_ecc(0, corrected=True)
    rig.control.inject_ecc(0)
    received = [nvml.nvmlEventSetWait_v2(events, 0) for _ in range(3)]
    assert [(event.eventType, event.eventData) for event in received] == [(1, 0), (2, 0), (8, 48)]
    assert polled() == (1, (0, 1, 1, 0), 1)
    rig.control.recover(0)
    assert polled() == (0, (0, 0, 0, 0), 0)


def test_a_lost_gpu_fails_alone_and_comes_back(rig, nvml, handle, events):
    client = rig.cuda().open(GIB)
    rig.control.lose(0)
    for call in (lambda: nvml.nvmlDeviceGetName(handle), lambda: nvml.nvmlEventSetWait_v2(events, 30_000)):
        with pytest.raises(nvml.NVMLError_GpuIsLost):
            call()
    assert client.synchronize() == 999
    assert nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(1)) == rig.uuids[1]
    rig.control.recover(0)
    assert nvml.nvmlDeviceGetUUID(handle) == rig.uuids[0]


def test_a_hung_gpu_holds_up_only_its_own_calls(rig, nvml, handle):
    rig.control.hang(0)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(nvml.nvmlDeviceGetUUID, handle)
        wait_until(lambda: rig.control.state()["blocked_calls"] == ["nvmlDeviceGetUUID"])
        assert nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(1)) == rig.uuids[1]
        rig.control.hang(0, False)
        assert stuck.result() == rig.uuids[0]


def test_processes_are_listed_with_their_memory_and_sm_use(rig, nvml, handle):
    idle = rig.hold()
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetProcessUtilization(handle, 0)
    plain = rig.hold("1Gi")
    rig.start_mps()
    sharing = rig.hold("2Gi", env={"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 25})
    server = int(rig.legacy_mps("get_server_list"))

    def memory(processes):
        return {process.pid: process.usedGpuMemory // MIB for process in processes}

    assert memory(nvml.nvmlDeviceGetComputeRunningProcesses(handle)) == {
        idle.pid: 640,
        plain.pid: 1664,
        server: 30,
    }
    assert memory(nvml.nvmlDeviceGetMPSComputeRunningProcesses(handle)) == {sharing.pid: 2348}
    samples = nvml.nvmlDeviceGetProcessUtilization(handle, 0)
    assert {sample.pid: sample.smUtil for sample in samples} == {plain.pid: 60, sharing.pid: 25}
    assert nvml.nvmlDeviceGetUtilizationRates(handle).gpu == 85


def test_nvidia_smi_answers_queries(rig):
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total"]
    assert rig.output(*query, "--format=csv", "-i", rig.uuids[1]).splitlines() == [
        "index, uuid, memory.total [MiB]",
        f"1, {rig.uuids[1]}, 81559 MiB",
    ]
    assert rig.output(*query, "--format=csv,noheader,nounits").splitlines()[0] == f"0, {rig.uuids[0]}, 81559"
    assert rig.run("nvidia-smi", "--query-gpu=colour", "--format=csv").returncode == 2
    assert rig.run("nvidia-smi", "-i", "7").returncode == 6


@needs_root
def test_only_root_changes_compute_mode_and_time_slice(rig, nvml, handle):
    for command in (["-i", 0, "-c", "EXCLUSIVE_PROCESS"], ["compute-policy", "-i", 0, "--set-timeslice", 3]):
        assert rig.run("nvidia-smi", *command, user=NOBODY).returncode == 4
        rig.output("nvidia-smi", *command)
    assert nvml.nvmlDeviceGetComputeMode(handle) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    assert rig.output("nvidia-smi", "compute-policy", "-l").split()[2:] == ["0", "Long", "1", "Default"]
    rig.hold()
    assert "DEVICE_UNAVAILABLE" in rig.gpu_alloc().stderr


def test_the_control_command_line(rig):
    control = [sys.executable, "-m", "sandbox.nvidia.control", "--root", rig.root]
    rig.output(*control, "hang", rig.uuids[1], "on")
    assert [gpu["hung"] for gpu in json.loads(rig.output(*control, "state"))["gpus"]] == [False, True]
    assert "there is no GPU 9" in rig.run(*control, "lose", 9).stderr
    with pytest.raises(GpufracError, match="no simulated driver answers"):
        Control(rig.directory).state()
