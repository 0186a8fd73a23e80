"""What the node's programs need only in a pod."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from dra_driver.kube import ApiError
from kubelet_plugin import draining
from kubelet_plugin.host.cgroups import cgroup2_mount
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.records import PodRef, Record

PAUSED = {"nvidia.com/gpu.deploy.client": "paused-for-driver-upgrade"}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_drivers_program_does_not_get_the_driver_roots_c_library(tmp_path):
    (tmp_path / "libc.so.6").write_text("another distribution's")
    assert subprocess.run(["/bin/echo"], env={"LD_LIBRARY_PATH": tmp_path}, capture_output=True).returncode
    root = DriverRoot(tmp_path, tmp_path, tmp_path / "libnvidia-ml.so.615")
    assert root.run(["/bin/echo", "ran"]) == "ran\n"


def test_the_cgroup_mount_is_not_one_that_came_with_a_driver_container():
    points = ("/sys/fs/cgroup", "/host/run/nvidia/driver/sys/fs/cgroup")
    mountinfo = "\n".join(f"36 27 0:32 / {point} rw - cgroup2 none rw" for point in points)
    assert cgroup2_mount(mountinfo) == Path("/sys/fs/cgroup")


@pytest.mark.parametrize(
    ("labels", "cordoned", "evictions"), [(PAUSED, True, 2), (PAUSED, False, 0), ({"a": "true"}, True, 0)]
)
def test_only_a_driver_upgrade_evicts_and_a_refusal_is_tried_again(
    tmp_path, monkeypatch, labels, cordoned, evictions
):
    pods = (PodRef(namespace="team", name="one", uid="1"),)
    Record(uid="claim", namespace="team", name="claim", pods=pods, shares=()).save(tmp_path / "claim.json")
    node, asked = {"metadata": {"labels": labels}, "spec": {"unschedulable": cordoned}}, []

    def create(path, eviction, **query):
        asked.append((path, eviction["deleteOptions"]["preconditions"]["uid"]))
        if len(asked) == 1:
            raise ApiError(429, "it would violate the pod's disruption budget")
        (tmp_path / "claim.json").unlink()

    monkeypatch.setattr(draining, "_PAUSE_SECONDS", 0)
    draining.drain(SimpleNamespace(get=lambda path: node, create=create), "node-a", tmp_path)
    assert asked == [("/api/v1/namespaces/team/pods/one/eviction", "1")] * evictions
