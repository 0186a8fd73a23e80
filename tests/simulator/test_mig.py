"""MIG instances: what NVML and CUDA show of them, and how a layout changes."""

import ctypes

import pytest

from dra_driver.errors import GpufracError
from tests.simulator.header import documented_errors
from tests.simulator.rig import GIB, MIB, NOBODY, Rig, needs_root

ANY = 0xFFFFFFFF


@pytest.fixture
def rig():
    with Rig("h100-mig,h100,t4") as rig:
        yield rig


def devices(rig, gpu=0):
    return rig.control.state()["gpus"][gpu]["mig_devices"]


def code_of(nvml, call, *args):
    try:
        call(*args)
    except nvml.NVMLError as error:
        return error.value
    return 0


def test_nvml_lists_four_devices_with_a_gap(rig, nvml, handle):
    assert nvml.nvmlDeviceGetMaxMigDeviceCount(handle) == 7
    codes = [code_of(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index) for index in range(8)]
    assert codes == [0, 0, 6, 0, 0, 6, 6, 2]
    seen = []
    for device in devices(rig):
        mig = nvml.nvmlDeviceGetHandleByUUID(device["uuid"])
        assert nvml.nvmlDeviceIsMigDeviceHandle(mig)
        assert nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig)) == rig.uuids[0]
        by_index = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, nvml.nvmlDeviceGetIndex(mig))
        assert nvml.nvmlDeviceGetUUID(by_index) == device["uuid"]
        attributes = nvml.nvmlDeviceGetAttributes(mig)
        assert nvml.nvmlDeviceGetMemoryInfo(mig).total == attributes.memorySizeMB * MIB
        name = nvml.nvmlDeviceGetName(mig).removeprefix("NVIDIA H100 80GB HBM3 MIG ")
        ids = nvml.nvmlDeviceGetGpuInstanceId(mig), nvml.nvmlDeviceGetComputeInstanceId(mig)
        seen.append((name, *ids, attributes.memorySizeMB, attributes.multiprocessorCount))
    assert seen == [
        ("3g.40gb", 2, 0, 40448, 60),
        ("2g.20gb", 3, 0, 20096, 32),
        ("1g.10gb", 9, 0, 9984, 16),
        ("1g.10gb", 10, 0, 9984, 16),
    ]


@needs_root
def test_an_instance_leads_to_its_profile_and_placement(nvml, handle):
    instances = [nvml.nvmlDeviceGetGpuInstanceById(handle, number) for number in (2, 3, 9, 10)]
    infos = map(nvml.nvmlGpuInstanceGetInfo, instances)
    places = [(info.profileId, info.placement.start, info.placement.size) for info in infos]
    assert places == [(9, 4, 4), (14, 0, 2), (19, 2, 1), (19, 3, 1)]
    assert code_of(nvml, nvml.nvmlDeviceGetGpuInstanceById, handle, 1) == 6
    compute = nvml.nvmlComputeInstanceGetInfo(nvml.nvmlGpuInstanceGetComputeInstanceById(instances[0], 0))
    assert (compute.profileId, compute.placement.size) == (nvml.NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE, 3)
    for version in (1, 2):
        info = nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instances[0], 0, 0, version)
        assert (info.sliceCount, info.instanceCount, info.multiprocessorCount) == (1, 3, 16)
    assert info.name == "MIG 1c.3g.40gb"


def test_profiles_are_found_by_constant_and_by_id(nvml, handle):
    for version in (1, 2):
        info = nvml.nvmlDeviceGetGpuInstanceProfileInfo(
            handle, nvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE, version
        )
        assert (info.id, info.sliceCount, info.instanceCount, info.memorySizeMB) == (9, 3, 2, 40448)
    assert nvml.nvmlDeviceGetGpuInstanceProfileInfoById(handle, 20).name == "MIG 1g.10gb+me"
    absent = nvml.NVML_GPU_INSTANCE_PROFILE_8_SLICE, 18
    assert [code_of(nvml, nvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, each) for each in absent] == [
        3,
        2,
    ]


def test_a_call_on_the_wrong_kind_of_handle_gives_an_error_that_the_header_names(nvml, handle):
    mig, off = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0), nvml.nvmlDeviceGetHandleByIndex(1)
    assert nvml.nvmlDeviceGetMaxMigDeviceCount(off) == 0
    for code, function, *args in [
        (2, "nvmlDeviceGetMinorNumber", mig),
        (2, "nvmlDeviceGetMigMode", mig),
        (2, "nvmlDeviceGetPciInfo_v3", mig),
        (3, "nvmlDeviceGetUtilizationRates", mig),
        (3, "nvmlDeviceRegisterEvents", mig, 8, nvml.nvmlEventSetCreate()),
        (2, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle),
        (3, "nvmlDeviceGetAttributes_v2", handle),
        (3, "nvmlDeviceGetGpuInstanceId", handle),
        (3, "nvmlDeviceGetComputeMode", handle),
        (3, "nvmlDeviceGetRemappedRows", handle),
        (3, "nvmlDeviceGetMigDeviceHandleByIndex", off, 0),
        (3, "nvmlDeviceGetGpuInstanceById", off, 0),
    ]:
        assert code_of(nvml, getattr(nvml, function), *args) == code, function
        assert code in documented_errors(function).values(), function


@needs_root
def test_a_mig_device_takes_no_limit(rig, nvml, handle):
    mig = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0)
    limits = nvml.c_nvmlSetMemoryLimits_v1_t(bytes(rig.cgroup()), 0, GIB)
    assert nvml.nvmlLib.nvmlDeviceSetMemoryLimits_v1(mig, ctypes.byref(limits)) == 3


def test_a_process_is_held_to_its_instance_even_with_limits_off(rig, nvml, handle):
    rig.control.enforce(False)
    *_, small, other = (device["uuid"] for device in devices(rig))
    lines = rig.gpu_alloc("--info", gpus=f"{small},{other},{rig.uuids[1]}").stdout.splitlines()
    assert lines == [f"{small} total=9984 free=9344", f"{small} sms=16 mps=off"]
    holder = rig.hold("8Gi", gpus=small)
    assert [rig.gpu_alloc("1Gi", gpus=uuid).returncode for uuid in (small, other)] == [2, 0]
    mig, neighbour = map(nvml.nvmlDeviceGetHandleByUUID, (small, other))
    assert nvml.nvmlDeviceGetMemoryInfo(mig, version=nvml.nvmlMemory_v2).used == 8 * GIB + 640 * MIB
    for each in (mig, handle):
        (process,) = nvml.nvmlDeviceGetComputeRunningProcesses(each)
        assert (process.pid, process.gpuInstanceId, process.computeInstanceId) == (holder.pid, 9, 0)
    assert nvml.nvmlDeviceGetComputeRunningProcesses(neighbour) == []


def test_the_first_instance_hides_every_other_device_from_cuda(rig):
    assert rig.output("gpu-alloc") == f"{devices(rig)[0]['uuid']} total=40448 free=39808\n"


def test_compute_instances_share_their_gpu_instances_memory(rig):
    rig.control.set_mig_layout(0, ["1c.3g.40gb", "2c.3g.40gb"])
    first, second = devices(rig)
    assert [(each["gpu_instance"], each["compute_instance"]) for each in (first, second)] == [(2, 0), (2, 1)]
    rig.hold("39000Mi", gpus=first["uuid"])
    assert rig.gpu_alloc("1Gi", gpus=second["uuid"]).returncode == 2


def test_an_xid_names_its_instance(rig, nvml, handle):
    events, uuid = nvml.nvmlEventSetCreate(), devices(rig)[1]["uuid"]
    nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
    rig.control.inject_xid(uuid, 94)
    rig.control.inject_xid(uuid, 43, only_gpu_instance=True)
    rig.control.inject_xid(0, 79)
    heard = [nvml.nvmlEventSetWait_v2(events, 0) for _ in range(3)]
    assert {nvml.nvmlDeviceGetUUID(event.device) for event in heard} == {rig.uuids[0]}
    assert [(event.eventData, event.gpuInstanceId, event.computeInstanceId) for event in heard] == [
        (94, 3, 0),
        (43, 3, ANY),
        (79, ANY, ANY),
    ]


def test_a_destroyed_devices_handle_fails_until_it_is_given_out_for_another(rig, nvml, handle):
    mig, uuid = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0), devices(rig)[0]["uuid"]
    rig.control.destroy_mig_device(uuid)
    assert [device["index"] for device in devices(rig)] == [1, 3, 4]
    assert code_of(nvml, nvml.nvmlDeviceGetHandleByUUID, uuid) == 6
    assert code_of(nvml, nvml.nvmlDeviceGetName, mig) == 2
    rig.control.set_mig_layout(0, ["7g.80gb"])
    assert code_of(nvml, nvml.nvmlDeviceGetName, mig) == 2
    nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0)
    assert nvml.nvmlDeviceGetName(mig).endswith("7g.80gb")


def test_another_profile_in_the_same_place_has_the_same_uuid_and_capabilities(rig):
    before = devices(rig)
    rig.control.set_mig_layout(0, ["3g.40gb", "1g.20gb"])
    assert devices(rig) == [before[0], before[1] | {"profile": "1g.20gb"}]
    rig.control.set_mig_layout(0, ["3g.40gb"], new_uuids=True)
    assert devices(rig)[0]["uuid"] != before[0]["uuid"]
    rig.halt()
    rig.boot()
    assert devices(rig) == before


def test_a_refused_layout_changes_nothing(rig):
    before = devices(rig)
    for gpu, profiles, why in [
        (0, ["4g.40gb", "3g.40gb", "1g.10gb"], "no room"),
        (0, ["1g.10gb+me"] * 2, "no room"),
        (0, ["1g.5gb"], "no profile 1g.5gb"),
        (1, ["7g.80gb"], "MIG off"),
    ]:
        with pytest.raises(GpufracError, match=why):
            rig.control.set_mig_layout(gpu, profiles)
    assert devices(rig) == before
    holder = rig.hold(gpus=before[3]["uuid"])
    with pytest.raises(GpufracError, match="in use"):
        rig.control.set_mig_layout(0, [])
    holder.kill()
    holder.wait()
    rig.control.set_mig_layout(0, ["1g.10gb"] * 7)
    assert [device["gpu_instance"] for device in devices(rig)] == [13, 11, 10, 12, 7, 8, 9]


def test_the_mode_changes_only_on_a_gpu_that_nobody_has_open(rig, nvml):
    with pytest.raises(GpufracError, match="has no MIG"):
        rig.control.set_mig_mode(2, True)
    with pytest.raises(GpufracError, match="in use"):
        rig.control.set_mig_mode(0, False)
    handle = nvml.nvmlDeviceGetHandleByIndex(1)
    with pytest.raises(GpufracError, match="in use"):
        rig.control.set_mig_mode(1, True)
    assert nvml.nvmlDeviceGetMigMode(handle) == [0, 1]
    rig.control.set_mig_mode(1, True, resetless=True)
    assert nvml.nvmlDeviceGetMigMode(handle) == [1, 1]
    assert "CUDA_ERROR_NO_DEVICE" in rig.gpu_alloc(gpus=rig.uuids[1]).stderr


@needs_root
def test_nvidia_smi_changes_a_layout_step_by_step(rig):
    def smi(words, **options):
        return rig.run("nvidia-smi", *words.split(), **options)

    assert smi("mig -dci", user=NOBODY).returncode == 4
    assert smi("mig -dgi").returncode == 19
    holder = rig.hold(gpus=devices(rig)[2]["uuid"])
    assert smi("mig -i 0 -dci").returncode == 19
    assert [device["gpu_instance"] for device in devices(rig)] == [9, 10]
    assert len(smi("mig -lgi").stdout.splitlines()) == 4
    holder.kill()
    holder.wait()
    steps = ["mig -dci", "mig -dgi", "-i 0 -mig 0", "-i 1 -mig 1", "mig -cgi 4g.40gb,19:5 -C"]
    assert [smi(step).returncode for step in steps] == [0] * 5
    assert smi("mig -cgi 7g.80gb").returncode == 23
    first, second = (device["uuid"] for device in devices(rig, 1))
    assert smi("-L").stdout.splitlines()[1:4] == [
        f"GPU 1: NVIDIA H100 80GB HBM3 (UUID: {rig.uuids[1]})",
        f"  MIG 4g.40gb     Device  0: (UUID: {first})",
        f"  MIG 1g.10gb     Device  1: (UUID: {second})",
    ]
    assert smi("-i 1 --gpu-reset").returncode == 0
    assert devices(rig, 1) == []
