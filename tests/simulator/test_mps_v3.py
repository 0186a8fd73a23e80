"""MPS v3 through its command line, with real daemon, server and client processes."""

import csv
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.simulator.rig import GIB, MIB, MPS_CONTROL, NOBODY, needs_root, wait_until

CONFIG = """
[features.memacct]
enabled = true
audit_log = true
[features.context-share]
enabled = true
default_socket = "off"
"""


def create_server(rig, name="one", gpus=(0,)):
    rig.mps(f"server create {name} --allowed-devices={','.join(rig.uuids[gpu] for gpu in gpus)}")
    wait_until(lambda: rig.mps(f"server get {name} status") == "Ready")


def rows(rig, command):
    return list(csv.DictReader(rig.mps(f"{command} --format=csv").splitlines()))


def in_namespace(rig, name="claim"):
    return {"CUDA_MPS_PIPE_DIRECTORY": rig.pipe / "one" / name}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes() != b""
    except OSError:
        return False


@pytest.fixture(autouse=True)
def protocol_3(rig):
    rig.environment["CUDA_MPS_PROTOCOL_VERSION"] = "3"


@pytest.fixture
def daemon(rig):
    """A daemon with server `one` on the first GPU, and its namespace `claim`."""
    daemon = rig.start_mps(*["-m"] * (os.geteuid() == 0), config=CONFIG)
    create_server(rig)
    rig.mps("namespace create claim --server=one")
    return daemon


def test_lists_show_servers_namespaces_and_clients(rig, daemon):
    create_server(rig, "both", gpus=(0, 1))
    rig.mps("namespace set claim --server=one --active-thread-percentage=30 --pinned-memory-limit=4096M")
    client = rig.hold(env=in_namespace(rig))

    one, both = rows(rig, "server list")
    assert Path(f"/proc/{one['pid']}/cmdline").read_text().startswith("nvidia-cuda-mps-server")
    assert both["allowed-devices"] == ",".join(rig.uuids)
    assert rig.mps("namespace list --server=one --format=csv,noheader").splitlines() == [
        f"default,one,Ready,-,-,-,{rig.pipe}/one/default",
        f"claim,one,Ready,4G,30.00,-,{rig.pipe}/one/claim",
    ]
    assert rig.mps("namespace get claim one active-thread-percentage") == "30.00"
    assert rig.mps("client list --format=csv,noheader") == f"{client.pid},one,0,claim,gpu-alloc --hold"
    assert rig.mps(f"client get {client.pid} maws-ns") == "claim"
    assert [row["uuid"] for row in rows(rig, "device list --server=both")] == rig.uuids
    assert rig.mps("server list").split()[:4] == ["name", "uid", "pid", "status"]


def test_a_client_gets_its_servers_gpus_and_its_namespaces_ceiling(rig, daemon):
    rig.mps("namespace set claim --server=one --active-thread-percentage=25")
    env = in_namespace(rig) | {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 10}
    assert rig.gpu_alloc("--info", gpus="0,1", env=env).stdout.splitlines() == [
        f"{rig.uuids[0]} total=81079 free={81079 - 30 - 300}",
        f"{rig.uuids[0]} sms=32 mps=on",
    ]


def test_a_client_that_cannot_connect_runs_without_mps(rig, daemon):
    assert "sms=132 mps=off" in rig.gpu_alloc("--info", env=in_namespace(rig, "absent")).stdout


def test_the_daemons_own_socket_shares_a_context_only_with_default_socket_on(rig, daemon):
    assert "mps=off" in rig.gpu_alloc("--info").stdout
    rig.mps("context-share set default_socket=on")
    assert "mps=on" in rig.gpu_alloc("--info").stdout
    assert rig.mps(f"server get uid_{os.geteuid()} status") == "Ready"


def test_mistakes_are_refused(rig, daemon):
    rig.hold(env=in_namespace(rig))
    for command, complaint in {
        "server create with-hyphen": "invalid name",
        f"namespace create {'x' * 65} --server=one": "invalid name",
        "server create one": "already exists",
        "namespace create claim --server=one": "already exists",
        "namespace create other": "--server",
        "namespace delete absent --server=one": "not found",
        "namespace delete claim --server=one": "still connected",
        "server delete one": "still connected",
        "namespace set claim --server=one --active-thread-percentage=0": "1 to 100",
        "namespace set claim --server=one --pinned-memory-limit=4Gi": "invalid size",
        "server get one colour": "unknown field",
        "get_server_list": "unknown command",
        "-p 3 -d": "already running",
    }.items():
        result = rig.run(MPS_CONTROL, *command.split())
        assert (result.returncode, complaint in result.stderr) == (1, True), result
    usage = rig.run(MPS_CONTROL, "-h")
    assert (usage.returncode, usage.stdout, "--protocol" in usage.stderr) == (1, "", True)
    del rig.environment["CUDA_MPS_PROTOCOL_VERSION"]
    assert "give -p 3" in rig.run(MPS_CONTROL, "server", "list").stderr


def test_deleting_by_force_terminates_clients_and_removes_directories(rig, daemon):
    client = rig.cuda(env=in_namespace(rig)).open()
    rig.mps("namespace delete claim --server=one --force")
    assert client.synchronize() == 810
    assert not (rig.pipe / "one/claim").exists()
    server = rig.mps("server get one pid")
    rig.mps("server delete one")
    assert not (rig.pipe / "one").exists()
    wait_until(lambda: not is_alive(server))
    assert rig.control.state()["gpus"][0]["used"] == 0


def test_a_server_drops_out_if_it_names_an_absent_gpu_or_names_none_beside_a_lost_one(rig, daemon):
    rig.control.lose(1)
    rig.mps("server create all")
    rig.mps("server create ghost --allowed-devices=GPU-00000000")
    wait_until(lambda: [row["name"] for row in rows(rig, "server list")] == ["one"])
    assert "mps=off" in rig.gpu_alloc("--info", env={"CUDA_MPS_PIPE_DIRECTORY": rig.pipe / "ghost"}).stdout


def test_a_faulted_server_refuses_clients_until_the_affected_ones_exit(rig, daemon):
    affected = rig.cuda(env=in_namespace(rig, "default")).open()
    rig.control.fault_server("one")
    assert (affected.synchronize(), rig.mps("server get one status")) == (719, "FAULT")
    assert "MPS_SERVER_NOT_READY (807)" in rig.gpu_alloc(env=in_namespace(rig)).stderr
    affected.process.kill()
    affected.process.wait()
    assert rig.gpu_alloc(env=in_namespace(rig)).returncode == 0


def test_clients_of_a_dead_server_lose_their_memory(rig, daemon):
    client = rig.cuda(env=in_namespace(rig)).open(GIB)
    os.kill(int(rig.mps("server get one pid")), signal.SIGKILL)
    wait_until(lambda: not rows(rig, "server list"))
    assert client.synchronize() == 806
    assert rig.control.state()["gpus"][0]["used"] == 0


def test_a_killed_daemon_leaves_a_stale_socket_and_directories_that_are_not_reused(rig, daemon, nvml, handle):
    sharing, time_sliced = rig.cuda(env=in_namespace(rig)).open(GIB), rig.cuda().open(GIB)
    server = rig.mps("server get one pid")
    daemon.kill()
    daemon.wait()

    assert (sharing.synchronize(), time_sliced.synchronize()) == (806, 0)
    assert nvml.nvmlDeviceGetMPSComputeRunningProcesses(handle) == []
    assert [p.pid for p in nvml.nvmlDeviceGetComputeRunningProcesses(handle)] == [time_sliced.process.pid]
    wait_until(lambda: not is_alive(server))
    assert "Cannot find MPS control daemon" in rig.run(MPS_CONTROL, "server", "list").stderr
    assert "Address already in use" in rig.run(MPS_CONTROL, "-p", "3", "-d").stderr

    (rig.pipe / "control").unlink()
    rig.start_mps(config=CONFIG)
    assert rows(rig, "server list") == rows(rig, "client list") == []
    assert "File exists" in rig.run(MPS_CONTROL, "server", "create", "one").stderr
    shutil.rmtree(rig.pipe / "one")
    create_server(rig)
    (rig.pipe / "one/claim").mkdir()
    mounted = os.open(rig.pipe / "one/claim", os.O_PATH)
    rig.mps("namespace create claim --server=one")
    assert os.fstat(mounted).st_ino != (rig.pipe / "one/claim").stat().st_ino
    os.close(mounted)
    assert "mps=on" in rig.gpu_alloc("--info", env=in_namespace(rig)).stdout


@pytest.mark.parametrize("how", ["end of input", "quit", "-q"])
def test_a_clean_stop_leaves_no_socket(rig, daemon, how):
    if how == "quit":
        print("quit", file=daemon.stdin, flush=True)
    elif how == "-q":
        rig.mps("-q")
    else:
        daemon.stdin.close()
    assert daemon.wait(30) == 0
    assert list(rig.pipe.rglob("control")) == []


def test_the_configuration_file_makes_servers_and_is_strict(rig):
    file = rig.directory / "bad.toml"
    for text in (
        "[servers.a]\ntimeslice_pct = 5",
        "[servers.a]\nactive_thread_percentage = 5",
        "[servers.a-b]",
        "[",
    ):
        file.write_text(text)
        assert rig.run(MPS_CONTROL, "-p", "3", "-d", "-a", file).returncode == 1, text
    rig.start_mps(config='[servers.one.namespaces.claim]\nactive_thread_percentage = "50"')
    assert "sms=66 mps=on" in rig.gpu_alloc("--info", env=in_namespace(rig)).stdout


def test_a_server_takes_sixty_clients_on_a_gpu(rig, daemon):
    for _ in range(60):
        rig.hold(env=in_namespace(rig))
    assert "MPS_MAX_CLIENTS_REACHED (808)" in rig.gpu_alloc(env=in_namespace(rig)).stderr


@needs_root
def test_multiuser_serves_any_user_and_a_namespaces_socket_only_its_own_limits(rig, daemon):
    env = in_namespace(rig)
    assert "mps=on" in rig.gpu_alloc("--info", env=env, user=NOBODY).stdout
    raise_own = [MPS_CONTROL, "namespace", "set", "claim", "--server=one", "--active-thread-percentage=100"]
    assert rig.run(*raise_own, env=env).returncode == 0
    assert rig.run(*raise_own, env=env, user=NOBODY).returncode == 1
    assert rig.run(MPS_CONTROL, "-q", env=env).returncode == 1


@needs_root
def test_an_unprivileged_daemon_refuses_even_root(rig):
    rig.pipe.mkdir()
    os.chown(rig.pipe, NOBODY, NOBODY)
    rig.start_mps(config="", user=NOBODY)
    assert "NOT_PERMITTED (800)" in rig.gpu_alloc().stderr
    assert "mps=on" in rig.gpu_alloc("--info", user=NOBODY).stdout


@needs_root
class TestReclaim:
    @pytest.mark.parametrize("mode", ["sm-sharing", "time-slicing"])
    def test_a_client_within_its_request_evicts_a_borrower(self, rig, daemon, mode):
        env = in_namespace(rig) if mode == "sm-sharing" else {}
        borrower = rig.cuda(cgroup=rig.limited_cgroup(40960, 61440), env=env).open(55 * GIB)
        owner = rig.hold("29Gi", cgroup=rig.limited_cgroup(30720, 30720), env=env)

        assert borrower.synchronize() == 810
        assert [row["pid"] for row in rows(rig, "client list")] == [str(owner.pid)]
        assert rig.control.state()["limits"][0]["used"] == 0
        assert (
            f"terminated client pid {borrower.process.pid}" in (rig.directory / "log/control.log").read_text()
        )

    def test_a_borrower_evicts_nobody(self, rig, daemon):
        first = rig.cuda(cgroup=rig.limited_cgroup(40960, 61440)).open(55 * GIB)
        assert rig.gpu_alloc("29Gi", cgroup=rig.limited_cgroup(20480, 61440)).returncode == 2
        assert first.synchronize() == 0

    @pytest.mark.parametrize("outsider", ["borrower", "owner"])
    def test_both_must_be_known_to_mps(self, rig, daemon, outsider):
        env = {"borrower": {}, "owner": {}, outsider: in_namespace(rig, "absent")}
        rig.hold("55Gi", cgroup=rig.limited_cgroup(40960, 61440), env=env["borrower"])
        assert (
            rig.gpu_alloc("29Gi", cgroup=rig.limited_cgroup(30720, 30720), env=env["owner"]).returncode == 2
        )

    def test_a_daemon_without_the_hosts_pids_cannot_account(self, rig):
        rig.start("unshare", "--pid", "--kill-child", MPS_CONTROL, "-p", "3", "-f")
        wait_until(lambda: rig.control.state()["mps"])
        rig.hold("1Mi")
        (process,) = rig.control.state()["processes"]
        assert (process["mps_accounted"], process["memory"]) == (False, {rig.uuids[0]: 301 * MIB})
        assert "failed to register client pid 0" in (rig.directory / "log/control.log").read_text()
