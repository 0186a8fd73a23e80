"""MPS protocol 2, with the holes in its limits."""

import pytest

from tests.simulator.rig import MPS_CONTROL, NOBODY, needs_root, wait_until

pytestmark = pytest.mark.parametrize("rig", [{"version": 580}], ids=["r580"], indirect=True)


def test_r580_has_no_protocol_3(rig):
    usage = rig.run(MPS_CONTROL, "-h").stderr
    assert "--foreground" in usage
    assert "--protocol" not in usage
    assert rig.run(MPS_CONTROL, "-p", "3", "-d").returncode == 1


def test_a_background_daemon_answers_on_standard_input(rig):
    assert rig.run(MPS_CONTROL, input="ps").returncode == 1
    rig.output(MPS_CONTROL, "-d")
    assert int((rig.pipe / f"{MPS_CONTROL}.pid").read_text()) == rig.control.state()["mps"][0]["pid"]
    assert rig.legacy_mps("get_default_active_thread_percentage") == "100.0"
    assert rig.legacy_mps("get_server_list") == ""

    client = rig.cuda().open()
    pid, server = str(client.process.pid), rig.legacy_mps("get_server_list")
    assert rig.legacy_mps(f"get_server_status {server}\nget_client_list {server}").split() == ["ACTIVE", pid]
    assert rig.legacy_mps("ps").splitlines()[1].split()[:4] == [pid, "1", server, "0000:1A:00.0"]
    assert rig.legacy_mps(f"terminate_client {server} {pid}") == "0"
    assert client.synchronize() == 810
    assert "Invalid command" in rig.run(MPS_CONTROL, input="dance").stderr
    rig.legacy_mps("quit")
    assert list(rig.pipe.iterdir()) == []


def test_a_foreground_daemon_ignores_its_input_and_logs_every_command(rig):
    daemon = rig.start_mps()
    print("quit", file=daemon.stdin, flush=True)
    daemon.stdin.close()
    assert rig.legacy_mps("get_server_list") == ""
    rig.legacy_mps("quit")
    assert "Cmd:get_server_list" in daemon.stderr.read()
    assert "Cmd:get_server_list" in (rig.directory / "log/control.log").read_text()


def test_client_variables_only_lower_the_daemons_limits(rig):
    rig.start_mps()
    rig.legacy_mps(
        f"set_default_active_thread_percentage 50\nset_default_device_pinned_mem_limit {rig.uuids[0]} 4G"
    )

    def seen(percentage, limit):
        env = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": percentage, "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": limit}
        return [word for word in rig.gpu_alloc("--info", env=env).stdout.split() if "=" in word][:3]

    assert seen(100, "0=8G") == ["total=81079", "free=3796", "sms=66"]
    assert seen(25, f"{rig.uuids[0]}=1024MB") == ["total=81079", "free=724", "sms=32"]


def test_the_pinned_limit_is_per_process_and_can_be_escaped(rig):
    rig.start_mps()
    rig.legacy_mps("set_default_device_pinned_mem_limit 0 4G")
    rig.hold("3Gi")
    assert rig.gpu_alloc("3Gi").returncode == 0
    assert rig.gpu_alloc("5Gi").returncode == 2
    assert rig.gpu_alloc("5Gi", env={"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "7=1G"}).returncode == 0
    assert rig.gpu_alloc("5Gi", env={"CUDA_MPS_PIPE_DIRECTORY": rig.directory}).returncode == 0


@needs_root
def test_exclusive_mode_leaves_only_the_server(rig, nvml, handle):
    nvml.nvmlDeviceSetComputeMode(handle, nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    rig.start_mps()
    rig.hold()
    assert rig.gpu_alloc().returncode == 0
    assert "DEVICE_UNAVAILABLE (46)" in rig.gpu_alloc(env={"CUDA_MPS_PIPE_DIRECTORY": rig.directory}).stderr


@needs_root
def test_a_second_user_waits_for_the_first(rig):
    rig.start_mps()
    first = rig.hold()
    second = rig.start("gpu-alloc", "--info", user=NOBODY)
    wait_until(lambda: rig.control.state()["blocked_calls"] == ["cuInit"])
    first.kill()
    assert "mps=on" in second.communicate(timeout=30)[0]


@needs_root
def test_multiuser_serves_both_users_at_once(rig):
    rig.start_mps("-multiuser-server")
    rig.hold()
    assert "mps=on" in rig.gpu_alloc("--info", user=NOBODY).stdout
