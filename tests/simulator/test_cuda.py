"""libcuda and `gpu-alloc`, without limits."""

import signal

import pytest

from tests.simulator.rig import GIB, MIB


def test_gpu_alloc_reports_and_allocates_on_every_visible_gpu(rig):
    holder = rig.hold("1Gi", "0.5Gi", gpus="0,1")
    assert rig.control.state()["processes"][0]["memory"] == dict.fromkeys(rig.uuids, (1536 + 640) * MIB)
    full = rig.gpu_alloc("78Gi")
    assert (full.returncode, full.stdout) == (2, f"{rig.uuids[0]} total=81079 free={81079 - 1536 - 1280}\n")
    assert "out of memory" in full.stderr
    holder.terminate()
    assert holder.wait(30) == 128 + signal.SIGTERM
    assert rig.gpu_alloc("78Gi").returncode == 0


def test_gpu_alloc_explains_other_failures(rig):
    for result, complaint in [
        *((rig.gpu_alloc(size), "such as 3Gi") for size in ("3GB", "-1Gi", "0", "--hlod", "1e30Gi")),
        (rig.gpu_alloc(gpus=""), "CUDA_ERROR_NO_DEVICE"),
    ]:
        assert (result.returncode, complaint in result.stderr) == (1, True), result


def test_cuda_visible_devices_orders_and_stops_at_a_mistake(rig):
    def seen(gpus):
        return [line.split()[0] for line in rig.gpu_alloc(gpus=gpus).stdout.splitlines()]

    assert seen(f"1,{rig.uuids[0][:12]}") == rig.uuids[::-1]
    assert seen("1,7,0") == [rig.uuids[1]]


def test_calls_out_of_order_get_the_real_codes(rig):
    client = rig.cuda()
    assert client.allocate(GIB) == 3
    assert client.call("cuInit", 0) == (0,)
    assert client.allocate(GIB) == 201
    assert client.call("cuDeviceGet", "out", 2)[0] == 101
    client.open()
    assert client.allocate(0) == client.call("cuMemFree_v2", 1)[0] == 1


def test_memory_returns_when_freed_or_its_context_goes(rig):
    client = rig.cuda().open(GIB)
    _, free, _ = client.call("cuMemGetInfo_v2", "out", "out")
    _, address = client.call("cuMemAlloc_v2", "out", GIB)
    assert client.call("cuMemFree_v2", address) == (0,)
    assert client.call("cuMemGetInfo_v2", "out", "out")[1] == free
    assert client.call("cuDevicePrimaryCtxRelease_v2", 0) == (0,)
    assert rig.control.state()["gpus"][0]["used"] == 0


@pytest.mark.parametrize("rig", [{"gpus": "h100-mig,t4"}], indirect=True)
def test_an_ordinal_skips_a_gpu_in_mig_mode(rig):
    assert rig.gpu_alloc("--info").stdout.splitlines()[1] == f"{rig.uuids[1]} sms=40 mps=off"
