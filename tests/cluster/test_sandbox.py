"""The contract of `gpufrac sandbox`."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox.cgroups import destroy, of_component
from sandbox.client import Sandbox
from sandbox.settings import NAMESPACE
from tests.cluster.harness import PLUGIN_URL, PROGRAM_FLAGS, Cluster, pod

GPUFRAC = [sys.executable, "-m", "gpufrac", "sandbox"]


def gpufrac(action, sandbox, *args, **options):
    command = [*GPUFRAC, action, "--state", sandbox.state.path, *args]
    command += PROGRAM_FLAGS if action == "up" else []
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


def cgroups_of(sandbox):
    name = sandbox.state.cgroup_name
    return [Path(folder, name) for folder, children, _ in os.walk("/sys/fs/cgroup") if name in children]


def processes_in(cgroups):
    lists = [path for cgroup in cgroups for path in cgroup.glob("**/cgroup.procs")]
    return {int(pid) for path in lists for pid in path.read_text().split()}


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    return False


def status_of(cluster, name):
    return cluster.get("Pod", name)["status"]["containerStatuses"][0]


@pytest.fixture(scope="module")
def bare():
    """Started from a folder that the sandbox's own /run would hide, and with an awkward name."""
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        Path(folder, "witness").write_text("seen")
        with Sandbox(Path(folder, "a long name, with spaces " * 5, "state")) as sandbox:
            done = gpufrac("up", sandbox, "--bare", "--gpus", "h100=1,l40s=1", cwd=folder)
            assert done.returncode == 0, done.stderr
            yield sandbox


class TestBare:
    @pytest.fixture
    def sandbox(self, bare):
        return bare

    def test_exec_passes_stdin_and_the_exit_code(self, bare):
        done = gpufrac("exec", bare, "--", "sh", "-c", "cat; hostname; exit 7", input="hello\n")
        assert (done.returncode, done.stdout) == (7, "hello\nnode-a\n")
        assert gpufrac("exec", bare, "--", "no-such-program").returncode == 127

    def test_exec_has_the_tools_and_the_working_directory(self, bare):
        script = "cat $(pwd -P)/witness; kubectl get nodes -o name; helm list; gpufrac sandbox status"
        done = gpufrac("exec", bare, "--", "sh", "-ec", script, cwd=bare.state.path.parent.parent)
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith("seennode/node-a\n")
        assert "kubelet" in done.stdout

    def test_exec_passes_signals_on(self, bare):
        script = "trap 'exit 9' TERM; echo ready; while sleep 0.1; do :; done"
        with bare.popen(["sh", "-c", script], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.terminate()
            assert process.wait(60) == 9

    def test_exec_works_after_systemd_removed_its_empty_cgroup(self, bare):
        assert bare.run(["true"]).returncode == 0
        destroy([of_component("exec", bare.path("/"))])
        assert "0::/system/exec\n" in bare.run(["cat", "/proc/self/cgroup"]).stdout

    def test_a_running_sandbox_survives_mistakes(self, bare):
        assert "already up" in gpufrac("up", bare, "--bare").stderr
        assert "has no plugin" in gpufrac("stop", bare, "plugin").stderr
        assert "from inside" in bare.run(["gpufrac", "sandbox", "down"]).stderr
        assert all(bare.pids().values())

    def test_the_node_has_the_gpus_asked_for(self, cluster):
        script = """
from pynvml import *
nvmlInit()
for index in range(nvmlDeviceGetCount()):
    print(nvmlDeviceGetName(nvmlDeviceGetHandleByIndex(index)))
"""
        libraries = {"LD_LIBRARY_PATH": "/run/nvidia/driver/usr/lib/x86_64-linux-gnu"}
        names = cluster.run(sys.executable, "-c", script, env=libraries).stdout
        assert names.splitlines() == ["NVIDIA H100 80GB HBM3", "NVIDIA L40S"]

    def test_pods_outlive_components_but_not_a_reboot(self, cluster):
        cluster.apply(pod("steady", "echo started; exec sleep 1000"))
        cluster.wait_for_log("steady", "started")
        cluster.exec("steady", "touch /dev/shm/first-boot")
        cluster.run("touch", "/run/volatile", "/var/lib/durable")

        cluster.stop("apiserver")
        assert cluster.kubectl("get", "nodes", check=False).returncode == 1
        cluster.start("apiserver")
        before = cluster.sandbox.pids()
        cluster.sandbox.reconfigure(feature_gates={"DRAConsumableCapacity": False})
        restarted = {name for name, pid in cluster.sandbox.pids().items() if pid != before[name]}
        assert restarted == {"apiserver", "controller-manager", "scheduler", "kubelet"}
        assert 'name="DRAConsumableCapacity",stage="ALPHA"} 0' in cluster.api.request("GET", "/metrics")
        cluster.exec("steady", "test -e /dev/shm/first-boot")

        assert gpufrac("restart", cluster.sandbox, "node").returncode == 0
        status = status_of(cluster, "steady")
        assert status["restartCount"] or "running" not in status["state"]
        cluster.wait_for(
            lambda: (status := status_of(cluster, "steady"))["restartCount"] and status["ready"],
            "the pod's return",
        )
        cluster.exec("steady", "test ! -e /dev/shm/first-boot")
        assert not cluster.path("/run/volatile").exists()
        assert cluster.path("/var/lib/durable").exists()
        assert cluster.path(cluster.sandbox.state.record).exists()


def test_up_replaces_a_killed_sandbox_and_down_leaves_nothing_beside_another(bare, tmp_path):
    with Sandbox(tmp_path / "state") as sandbox:
        command = [*GPUFRAC, "up", "--bare", "--state", sandbox.state.path]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
            next(line for line in first.stderr if "kubelet" in line)
            first.kill()
        os.kill(int(sandbox.path("/").parent.name), signal.SIGKILL)
        assert cgroups_of(sandbox)

        done = gpufrac("up", sandbox, "--bare")
        assert done.returncode == 0, done.stderr
        cluster = Cluster(sandbox)
        cluster.apply(pod("running"))
        cluster.wait_for_phase("running")
        assert not bare.api.items("Pod", cluster.namespace)
        processes = processes_in(cgroups_of(sandbox))
        assert len(processes) > len(sandbox.pids())

        assert gpufrac("down", sandbox).returncode == 0
        assert not cgroups_of(sandbox)
        cluster.wait_for(lambda: not any(map(is_alive, processes)), "the last exits to finish")
        assert str(tmp_path) not in Path("/proc/self/mountinfo").read_text()
        assert not sandbox.state.path.exists()
    assert all(bare.pids().values())


def test_a_failed_start_names_the_component_and_cleans_up(tmp_path):
    with Sandbox(tmp_path / "state") as sandbox:
        done = gpufrac("up", sandbox, "--bare", "--feature-gates", "NoSuchGate=true")
        assert done.returncode == 1
        assert "apiserver exited" in done.stderr
        assert "unrecognized feature gate: NoSuchGate" in done.stderr
        assert not cgroups_of(sandbox)
        assert not sandbox.state.path.exists()


def test_kubernetes_bin_replaces_the_programs(tmp_path):
    for name in ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet"):
        shutil.copy("/bin/false", tmp_path / name)
    with Sandbox(tmp_path / "state") as sandbox:
        done = gpufrac("up", sandbox, "--bare", "--kubernetes-bin", tmp_path)
        assert "apiserver exited with status 1" in done.stderr


def test_an_interrupted_start_cleans_up(tmp_path):
    with Sandbox(tmp_path / "state") as sandbox:
        command = [*GPUFRAC, "up", "--bare", "--state", sandbox.state.path]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if "etcd, the API server" in line)
            process.terminate()
            assert process.wait(60) == 1
        assert not cgroups_of(sandbox)
        assert not sandbox.state.path.exists()


def test_a_sandbox_does_not_outlive_a_killed_with_block(bare, tmp_path):
    script = """
import os, pathlib, sys
from sandbox.client import Sandbox
from sandbox.settings import Settings

def die(message):
    if "kubelet" in message:
        os.kill(os.getpid(), 9)

with Sandbox(pathlib.Path(sys.argv[1]), progress=die) as sandbox:
    sandbox.up(Settings(bare=True))
"""
    with Sandbox(tmp_path / "state") as sandbox:
        killed = subprocess.run([sys.executable, "-c", script, sandbox.state.path], check=False)
        assert killed.returncode == -signal.SIGKILL
        with Cluster(bare) as cluster:
            cluster.wait_for(lambda: not sandbox.state.path.exists(), "the sandbox to go")
        assert not cgroups_of(sandbox)


@pytest.mark.parametrize("accident", ["renamed", "deleted"])
def test_down_finds_a_sandbox_whose_directory_was(accident, tmp_path):
    with Sandbox(tmp_path / "state") as sandbox:
        sandbox.state.path.mkdir()
        sandbox.state.claim()
        shutil.copytree(sandbox.state.path, tmp_path / "copy")
        Sandbox(tmp_path / "copy").down()
        assert cgroups_of(sandbox)

        if accident == "renamed":
            assert Sandbox(sandbox.state.path.rename(tmp_path / "moved")).down()
        else:
            shutil.rmtree(sandbox.state.path)
            assert sandbox.down()
        assert not cgroups_of(sandbox)


def test_the_service_follows_the_controller_replicas(cluster):
    def endpoints():
        slices = cluster.api.items(
            "EndpointSlice", NAMESPACE, labels="kubernetes.io/service-name=gpufrac-controller"
        )
        return {endpoint["addresses"][0] for each in slices for endpoint in each["endpoints"] or []}

    replicas = cluster.sandbox.settings.controllers
    assert endpoints() == set(replicas.values())
    cluster.stop("controller-0")
    assert endpoints() == set(replicas.values()) - {replicas["controller-0"]}
    cluster.start("controller-0")
    assert endpoints() == set(replicas.values())


def test_configure_restarts_one_component_until_the_tests_end(sandbox):
    def environment():
        return sandbox.path(f"/proc/{sandbox.pids()['plugin']}/environ").read_text()

    before = sandbox.pids()
    with Cluster(sandbox) as cluster:
        cluster.configure("plugin", env={"WITNESS": "seen"})
        assert "WITNESS=seen" in environment()
        assert {name for name, pid in sandbox.pids().items() if pid != before[name]} == {"plugin"}
        assert cluster.http_get(f"{PLUGIN_URL}/readyz").status == 200
    assert "WITNESS" not in environment()


def test_the_plugin_runs_under_its_own_account(cluster):
    kubectl = ["kubectl", "--kubeconfig=/var/lib/sandbox/plugin.kubeconfig", "auth"]
    assert f"system:serviceaccount:{NAMESPACE}:gpufrac-plugin" in cluster.run(*kubectl, "whoami").stdout
    assert cluster.run(*kubectl, "can-i", "get", "secrets", check=False).stdout == "no\n"
