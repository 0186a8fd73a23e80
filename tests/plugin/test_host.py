"""Finding the driver and the cgroups on the hosts that people have."""

import subprocess
import threading
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from dra_driver.errors import GpufracError
from kubelet_plugin.claims.plan import plan_claim
from kubelet_plugin.devices.discovery import Hardware, gpu_name
from kubelet_plugin.hook.program import check_hook
from kubelet_plugin.host import driver
from kubelet_plugin.host.cgroups import Hierarchy, cgroup2_mount, detect_backend
from kubelet_plugin.host.driver import DriverNotReadyError, DriverRoot
from kubelet_plugin.host.mps_protocol import detect_protocol
from kubelet_plugin.host.nvml import GPU_IS_LOST, NvmlError
from kubelet_plugin.host.startup import wait_for_driver
from kubelet_plugin.host.toolkit import generate_spec
from kubelet_plugin.prepare.cdi import DriverEdits, claim_spec, read_generated
from kubelet_plugin.settings import Settings
from tests.plugin.builders import claim_json, machine, offers, share

REPOSITORY = Path(__file__).parents[2]
POD = "1a2b3c4d-0000-4000-8000-123456789abc"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("libraries", "programs"),
    [
        ("usr/lib/x86_64-linux-gnu", "usr/bin"),
        ("usr/lib64", "usr/bin"),
        ("lib64", "bin"),
        ("usr/lib", "usr/bin"),
    ],
    ids=["Debian or the GPU Operator", "Red Hat", "GKE", "Bottlerocket"],
)
def test_driver_roots_are_read_as_the_host_would_and_an_upgrade_shows(tmp_path, libraries, programs):
    library = write(tmp_path / libraries / "libnvidia-ml.so.615.71.09")
    link = library.with_name("libnvidia-ml.so.1")
    link.symlink_to(f"/{libraries}/{library.name}")
    program = write(tmp_path / programs / "nvidia-smi")

    root = DriverRoot.find(tmp_path, Path("/on/host"))
    assert (root.library, root.require("nvidia-smi"), root.dev_root) == (library, program, Path("/"))
    assert root.on_host(str(program)) == f"/on/host/{programs}/nvidia-smi"
    assert root.is_current()
    link.unlink()
    link.symlink_to(write(library.with_name("libnvidia-ml.so.620.1")).name)
    assert not root.is_current()


@pytest.mark.parametrize(
    ("script", "protocol"),
    [("echo namespace", 3), ("echo usage", 2), ("exit 1", 2), ("exit 127", None), ("kill -9 $$", None)],
)
def test_an_mps_program_that_cannot_run_is_not_taken_for_an_old_one(tmp_path, script, protocol):
    write(tmp_path / "usr/lib64/libnvidia-ml.so.1")
    write(tmp_path / "usr/bin/nvidia-cuda-mps-control", f"#!/bin/sh\n{script}").chmod(0o755)
    if protocol:
        assert detect_protocol(DriverRoot.find(tmp_path)) == protocol
    else:
        with pytest.raises(GpufracError, match="failed with status"):
            detect_protocol(DriverRoot.find(tmp_path))


def test_links_to_directories_are_followed_within_the_root_too(tmp_path):
    library = write(tmp_path / "opt/nvidia/libnvidia-ml.so.615.71.09")
    library.with_name("libnvidia-ml.so.1").symlink_to(f"../../../../opt/nvidia/{library.name}")
    (tmp_path / "lib64").symlink_to("/opt/nvidia")
    root = DriverRoot.find(tmp_path, Path("/"), tmp_path)
    assert (root.library, root.version) == (library, "615.71.09")
    assert [root.host_lacks(f"/lib64/{name}") for name in (library.name, "gone")] == [False, True]


def test_the_toolkit_runs_in_a_chroot_where_the_driver_root_is_the_host(tmp_path, monkeypatch):
    write(tmp_path / "usr/lib64/libnvidia-ml.so.1")
    write(tmp_path / "usr/bin/nvidia-ctk")
    chroot = write(tmp_path / "pod/chroot", """#!/bin/sh\necho "[\\"$LD_LIBRARY_PATH\\", \\"$*\\"]" """)
    chroot.chmod(0o755)
    monkeypatch.setenv("PATH", str(chroot.parent))
    libraries, command = generate_spec(Settings("node"), DriverRoot.find(tmp_path, Path("/")), ["GPU-1"])
    assert (libraries, command.split()[:4]) == ("", [str(tmp_path), "/usr/bin/nvidia-ctk", "cdi", "generate"])
    assert "--driver-root=/ --dev-root=/ --nvidia-cdi-hook-path=/usr/bin/nvidia-cdi-hook" in command


def test_the_hook_is_tried_through_the_hosts_own_mount(tmp_path, monkeypatch):
    program = write(tmp_path / "pod/hook", "#!/bin/sh")
    program.chmod(0o755)
    monkeypatch.setattr(driver, "HOST_OF_PID_1", host := tmp_path / "host")
    check_hook(program, run=True)
    write(host / program.relative_to("/"), "#!/bin/sh")
    with pytest.raises(GpufracError, match=f"the hook {program} cannot be run"):
        check_hook(program, run=False)


def test_legacy_mps_gets_its_compute_percent_also_where_limits_work():
    node = machine(mps=2)
    record = plan_claim(
        claim_json(share("4Gi"), mode="sm-sharing", computePercent=30), node, offers(node)
    ).record
    (device,) = claim_spec(record, DriverEdits("0.5.0", {}, {"GPU-0": {}}), Settings("node"))["devices"]
    assert device["containerEdits"]["env"][1:] == ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=30"]


def test_a_missing_driver_is_named_and_waited_for(tmp_path, caplog):
    with pytest.raises(DriverNotReadyError, match="--driver-root"):
        DriverRoot.find(tmp_path)

    class StopsAtThirdWait(threading.Event):
        waits = 0

        def wait(self, timeout=None):
            self.waits += 1
            return self.waits == 3 and self.set()

    assert wait_for_driver(tmp_path, None, StopsAtThirdWait()) is None
    assert caplog.text.count("waiting for the NVIDIA driver") == 1


def test_generated_edits_get_the_hosts_paths_and_lose_what_a_pod_could_abuse():
    edits = {
        "deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/driver-root/dev/nvidia0"}, {"path": "/dev/x"}],
        "mounts": [
            {"hostPath": "/driver-root/tmp/nvidia-mps", "containerPath": "/tmp/nvidia-mps"},
            {"hostPath": "/driver-root/usr/bin/nvidia-smi", "containerPath": "/usr/bin/nvidia-smi"},
        ],
        "hooks": [{"args": ["nvidia-cdi-hook", "apply-cuda-memory-limits"]}],
    }
    spec = {"cdiVersion": "0.3.0", "devices": [{"name": "GPU-0", "containerEdits": edits}]}
    read = read_generated(spec, DriverRoot(Path("/driver-root"), Path("/run/nvidia/driver"), Path()))
    assert read.version == "0.5.0"
    assert read.by_uuid["GPU-0"] == {
        "deviceNodes": [
            {"path": "/dev/nvidia0", "hostPath": "/run/nvidia/driver/dev/nvidia0"},
            {"path": "/dev/x"},
        ],
        "mounts": [
            {"hostPath": "/run/nvidia/driver/usr/bin/nvidia-smi", "containerPath": "/usr/bin/nvidia-smi"}
        ],
    }


@pytest.mark.parametrize(
    ("mounts", "found"),
    [
        (["/ /sys/fs/cgroup rw shared:4 - cgroup2"], "/sys/fs/cgroup"),
        (
            ["/ /sys/fs/cgroup/cpu rw - cgroup", "/ /sys/fs/cgroup/unified rw - cgroup2"],
            "/sys/fs/cgroup/unified",
        ),
        (["/ /host\\040cgroups rw - cgroup2", "/kubepods/mine /sys/fs/cgroup rw - cgroup2"], "/host cgroups"),
        (["/ /sys/fs/cgroup/cpu rw - cgroup"], None),
    ],
)
def test_the_cgroup2_mount(mounts, found):
    assert cgroup2_mount("\n".join(f"36 27 0:32 {line} none rw" for line in mounts)) == (
        found and Path(found)
    )


@pytest.mark.parametrize(
    ("controllers", "capacity", "backend"),
    [
        ("cpu misc dmem", "nvidia/00000000:02:00.0/vidmem 85520809984", "dmem"),
        ("cpu misc dmem", "drm/0000:03:00.0/vram0 8514437120", "misc"),
        ("cpu memory", "", None),
    ],
)
def test_the_backend(tmp_path, controllers, capacity, backend):
    write(tmp_path / "cgroup.controllers", controllers)
    write(tmp_path / "dmem.capacity", capacity)
    assert detect_backend(tmp_path) == backend


def test_a_containers_cgroup_needs_the_controller_unless_the_backend_was_named(tmp_path):
    write(tmp_path / "with/cgroup.controllers", "cpu misc")
    write(tmp_path / "without/cgroup.controllers", "cpu")
    Hierarchy(tmp_path, "misc", trusted=False).require_controller(tmp_path / "with")
    Hierarchy(tmp_path, "misc", trusted=True).require_controller(tmp_path / "without")
    with pytest.raises(GpufracError, match="lacks the misc controller"):
        Hierarchy(tmp_path, "misc", trusted=False).require_controller(tmp_path / "without")


@pytest.mark.parametrize(
    "path",
    [
        f"kubepods/burstable/pod{POD}",
        f"kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{POD.replace('-', '_')}.slice",
    ],
)
def test_running_pods_are_found_under_either_cgroup_driver(tmp_path, path):
    events = write(tmp_path / path / "cgroup.events", "populated 1\nfrozen 0\n")
    assert Hierarchy(tmp_path, None, False).running_pods() == {POD: tmp_path / path}
    events.write_text("populated 0\nfrozen 0\n")
    assert Hierarchy(tmp_path, None, False).running_pods() == {}


def test_gpus_whose_uuids_start_alike_get_distinct_names():
    assert gpu_name(f"GPU-{POD.upper()}", []) == "gpu-1a2b3c4d"
    assert gpu_name(f"GPU-{POD}", ["gpu-1a2b3c4d"]) == f"gpu-{POD}"


def test_a_gpu_does_not_take_the_name_of_a_lost_one_whose_uuid_starts_alike(tmp_path):
    lost, well = MagicMock(), MagicMock(**{"uuid.return_value": f"GPU-{POD}"})
    lost.uuid.side_effect = NvmlError(GPU_IS_LOST, "lost")
    well.describe.return_value = machine().gpus["gpu-0"].description
    nvml = MagicMock(device=[lost, well].__getitem__, count=lambda: 2)
    root, names = DriverRoot(tmp_path, tmp_path, tmp_path), ["gpu-1a2b3c4d", f"gpu-{POD}"]
    hardware = Hardware(root, nvml, Hierarchy(tmp_path, None, False), earlier_names=names)
    assert list(hardware.machine.gpus) == [f"gpu-{POD}"]


def test_the_generated_protocol_modules_are_fresh(tmp_path):
    subprocess.run(
        ["make", "--silent", "--old-file=.venv/.installed", "protos", f"OUT={tmp_path}"],
        cwd=REPOSITORY,
        check=True,
    )

    def generated(root):
        return {path.name: path.read_text() for path in root.glob("kubelet_plugin/rpc/*_pb2.py*")}

    assert generated(tmp_path) == generated(REPOSITORY) != {}
