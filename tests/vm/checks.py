"""What `make test-vm` runs inside its guest. Only NVIDIA's driver is simulated."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from dra_driver.errors import GpufracError
from dra_driver.sizes import GIB
from kubelet_plugin.host import cgroups
from sandbox.cgroups import ROOT
from sandbox.settings import OCI_RUNTIMES, Settings
from tests.cluster.harness import PLUGIN_URL, PROGRAMS, Cluster, pod
from tests.cluster.node import allocates, driver, leftovers, limits, restarts, seen_by
from tests.vm.node import GuestSandbox

# The others would only take the emulated processor's time.
CONTROLLERS = "garbagecollector,nodelifecycle,resourceclaim-controller,serviceaccount"
HOLD_UNTIL_STOPPED = "gpu-alloc --hold 2Gi & until [ -e /tmp/stop ]; do sleep 1; done"
CLAIMS = Path("/run/gpufrac/claims")


@pytest.fixture(scope="session")
def sandbox(request):
    def progress(message):
        with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"\n  {message}", end="", flush=True)

    guest = GuestSandbox(Path("/root/sandbox"), progress)
    if guest.is_up():  # For another run from the guest's shell.
        return guest
    args = {"controller-manager": [f"--controllers={CONTROLLERS}"]}
    guest.up(Settings(gpus="h100=1", cgroup_driver="systemd", detect_backend=True, args=args, **PROGRAMS))
    for name in OCI_RUNTIMES:
        kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
        guest.api.apply(kind | {"metadata": {"name": name}, "handler": name})
    return guest


@pytest.fixture
def cluster(sandbox):
    with Cluster(sandbox) as fresh:
        yield fresh


def start(cluster, runtime, *names):
    """Annotated pods that hold 2Gi of their 4Gi."""
    for name in names:
        annotations = {"gpu-memory": "4096"}
        cluster.apply(pod(name, HOLD_UNTIL_STOPPED, annotations=annotations, runtimeClassName=runtime))
    for name in names:
        assert list(seen_by(cluster, name).values()) == [4096]
    cluster.wait_for_phase(*names)


def container_id(cluster, name):
    return cluster.get("Pod", name)["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]


def limited_cgroup(cluster, name):
    identifier = container_id(cluster, name)
    [limit] = [each for each in limits(cluster) if identifier in each["cgroup"]]
    assert limit["hard"] == 4 * GIB
    return ROOT / limit["cgroup"].lstrip("/")


def assert_held(cluster, name):
    assert allocates(cluster, name, "500Mi")
    assert not allocates(cluster, name, "2Gi")
    # The simulated driver would hold it without the controller, and NVIDIA's would not.
    assert has_misc(limited_cgroup(cluster, name))


def has_misc(cgroup):
    return "misc" in (cgroup / "cgroup.controllers").read_text().split()


def systemctl(*words):
    subprocess.run(["systemctl", *words], check=True)


def disturb(unit):
    """Makes systemd work out again which controllers a unit and the slices above it need."""
    for words in (["daemon-reload"], ["set-property", "--runtime", unit, "IOWeight=50"], ["daemon-reexec"]):
        systemctl(*words)
    systemctl("set-property", "--runtime", unit, "IOWeight=")


def test_systemd_leaves_alone_a_controller_that_the_plugin_enabled():
    hierarchy = cgroups.Hierarchy.find()
    assert (hierarchy.mount, hierarchy.backend) == (ROOT, "misc")
    run = ["systemd-run", "--slice=outer-inner.slice", "--property=Delegate=yes"]
    subprocess.run([*run, "--unit=tenant", "--property=DelegateSubgroup=leaf", "sleep", "1d"], check=True)
    leaf = ROOT / "outer.slice/outer-inner.slice/tenant.service/leaf"
    systemctl("daemon-reload")  # By its end the process is in the leaf.
    cgroups.Hierarchy.find(read_only=True).require_controller(leaf)
    assert not has_misc(leaf)

    hierarchy.require_controller(leaf)
    # The kernel makes this file anew with the controller's state, on which the driver hangs its limit.
    state = (leaf / "misc.current").stat().st_ino
    disturb("tenant.service")
    subprocess.run([*run, "--wait", "--property=CPUQuota=50%", "true"], check=True)
    assert (leaf / "misc.current").stat().st_ino == state

    # The kernel refuses below a cgroup that holds a process, and the read-only answer must be the same.
    (leaf / "below").mkdir()
    for each in (hierarchy, cgroups.Hierarchy.find(read_only=True)):
        with pytest.raises(GpufracError, match=r"cannot be enabled in \S+/leaf .Device or resource busy"):
            each.require_controller(leaf / "below")
    systemctl("stop", "tenant.service")


@pytest.mark.parametrize("runtime", OCI_RUNTIMES)
def test_an_annotated_pod_is_held_to_its_fraction_also_after_a_restart(cluster, runtime):
    start(cluster, runtime, "one")
    assert any(line.startswith("Scheduled") for line in cluster.events("one"))
    first = limited_cgroup(cluster, "one")
    scope = f"cri-containerd-{container_id(cluster, 'one')}.scope"
    assert first.is_relative_to(ROOT / "kubepods.slice")
    assert first.match({"runc": scope, "crun": f"{scope}/container"}[runtime])
    state = (first / "misc.current").stat().st_ino
    disturb(scope)
    assert (first / "misc.current").stat().st_ino == state
    assert_held(cluster, "one")

    cluster.exec("one", "touch /tmp/stop", check=False)
    cluster.wait_for(lambda: restarts(cluster, "one") == 1, "a restart")
    assert list(seen_by(cluster, "one").values()) == [4096]
    assert limited_cgroup(cluster, "one") != first
    assert_held(cluster, "one")
    cluster.clear()
    cluster.wait_for(lambda: leftovers(cluster) == [], "the node to be empty")


@pytest.mark.parametrize("runtime", OCI_RUNTIMES)
def test_containers_outlive_the_plugins_files_with_their_limits(cluster, runtime):
    names = ("plain", "nesting")
    start(cluster, runtime, *names)
    limited = {name: limited_cgroup(cluster, name) for name in names}
    # As an init system in the container would do, with the name that looks most like crun's doing.
    (own := limited["nesting"] / "container").mkdir()
    for pid in cgroups.processes(limited["nesting"]):
        subprocess.run(["sh", "-c", f"echo {pid} > {own}/cgroup.procs"], check=False)  # A sleep may be over.
    processes = {each["pid"] for each in driver(cluster).state()["processes"]}
    assert len(processes) == len(names)

    cluster.stop("plugin")
    for folder in (CLAIMS, "/run/cdi", *Path("/var/lib/kubelet/plugins").iterdir()):
        shutil.rmtree(folder)
    cluster.start("plugin")

    def verdicts():
        """A container's use is in the metrics once its limit has been checked."""
        metrics = cluster.http_get(f"{PLUGIN_URL}/metrics").text
        checked = metrics.count("\ngpufrac_container_memory_used_bytes{") == len(names)
        alarms = [line for line in cluster.events() if "LimitLost" in line or "LimitRestored" in line]
        assert not alarms
        return checked

    cluster.wait_for(verdicts, "the plugin to adopt the containers and check their limits")
    assert {each["pid"] for each in driver(cluster).state()["processes"]} == processes
    holders = [json.loads(path.read_text())["holders"]["0"] for path in CLAIMS.glob("*.json")]
    assert {each["pod"]["name"]: (each["id"], each["name"], Path(each["cgroup"])) for each in holders} == {
        name: (container_id(cluster, name), "main", limited[name]) for name in names
    }
    for name in names:
        assert_held(cluster, name)
        assert restarts(cluster, name) == 0

    cluster.exec("plain", "touch /tmp/stop", check=False)
    cluster.wait_for(lambda: restarts(cluster, "plain") == 1, "a restart on the rewritten files")
    assert list(seen_by(cluster, "plain").values()) == [4096]
