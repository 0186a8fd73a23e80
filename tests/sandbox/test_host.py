"""What the sandbox makes of machines unlike the one that runs the tests."""

import os
import platform
from pathlib import Path

import pytest

from dra_driver.errors import GpufracError
from sandbox import apt, cgroups, host, linux
from sandbox.machine import folders_to_carry

HYBRID_MOUNTS = r"""
30 25 0:26 / /sys/fs/cgroup ro shared:9 - tmpfs tmpfs ro,mode=755
31 30 0:27 / /sys/fs/cgroup/unified rw shared:10 - cgroup2 cgroup2 rw,nsdelegate
32 30 0:28 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd
33 30 0:29 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
34 30 0:30 /docker/abc /mnt/my\040memory rw - cgroup cgroup rw,memory
""".strip()
HYBRID_MEMBERSHIPS = "4:rdma:/\n3:memory:/docker/abc/job\n2:cpu,cpuacct:/a\n1:name=systemd:/b\n0::/c"


def pure_v2(root, handed_down):
    for path, controllers in handed_down.items():
        (root / path).mkdir(exist_ok=True)
        (root / path / "cgroup.subtree_control").write_text(controllers)
    return [cgroups.Hierarchy("", root, root / path)]


def test_on_a_hybrid_host_the_cgroup_is_a_child_of_ours_in_each_mounted_hierarchy():
    hierarchies = cgroups.find_hierarchies(HYBRID_MEMBERSHIPS, linux.parse_mounts(HYBRID_MOUNTS))
    assert list(map(str, cgroups.parents(hierarchies))) == [
        "/mnt/my memory/job",
        "/sys/fs/cgroup/cpu,cpuacct/a",
        "/sys/fs/cgroup/systemd/b",
        "/sys/fs/cgroup/unified/c",
    ]


def test_on_pure_v2_the_cgroup_goes_under_the_nearest_ancestor_that_hands_down_enough(tmp_path):
    tree = {".": "cpuset cpu memory pids", "a": "cpu memory pids", "a/b": "memory pids", "a/b/session": ""}
    assert cgroups.parents(pure_v2(tmp_path, tree)) == [tmp_path / "a"]


@pytest.mark.parametrize("controllers", ["name=systemd", "net_cls", "net_cls,net_prio"])
def test_a_stray_v1_hierarchy_does_not_make_a_v2_host_hybrid(tmp_path, controllers):
    stray = cgroups.Hierarchy(controllers, Path("/stray"), Path("/stray"))
    assert cgroups.parents([stray, *pure_v2(tmp_path, {".": "cpu memory pids", "session": ""})]) == [tmp_path]


def test_pure_v2_without_the_controllers_says_how_to_enable_them(tmp_path):
    with pytest.raises(GpufracError, match=r"echo \+cpu \+memory \+pids"):
        cgroups.parents(pure_v2(tmp_path, {".": "memory pids", "session": ""}))


def test_a_host_without_v2_is_refused():
    with pytest.raises(GpufracError, match="cgroup v2 is not mounted"):
        cgroups.parents([cgroups.Hierarchy("memory", Path("/m"), Path("/m"))])


@pytest.mark.parametrize(
    ("system", "machine", "user", "reason"),
    [
        ("Darwin", "arm64", 0, "arm64 Darwin"),
        ("Linux", "aarch64", 0, "x86-64"),
        ("Linux", "x86_64", 1000, "sudo"),
    ],
)
def test_an_unsupported_machine_gets_its_reason(monkeypatch, system, machine, user, reason):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert reason in host.why_unsupported()


def test_only_what_the_private_folders_would_hide_is_carried_in():
    paths = [
        "/home/me",
        "/var/lib/jenkins/job/.venv",
        "/run/user/0/x",
        "/var/lib/gpufrac/state",
        "/var/lib/kubelet",
    ]
    assert folders_to_carry(map(Path, paths)) == {
        Path("/var/lib/jenkins"),
        Path("/run/user"),
        Path("/var/lib/gpufrac/state"),
    }


def test_the_debian_mirror_is_told_from_other_sources():
    targets = """\
https://vendor.invalid/ bookworm
http://mirror.invalid/security/ bookworm-security
http://mirror.invalid/debian/ bookworm
http://mirror.invalid/debian/ bookworm-updates"""
    assert apt.pick_debian_mirror(targets, "bookworm") == "http://mirror.invalid/debian/"
    assert apt.pick_debian_mirror("", "bookworm") is None
