"""Enabling misc or dmem for a container. Plain files stand for cgroups; `make test-vm` has the kernel's."""

import pytest

from dra_driver.errors import GpufracError
from kubelet_plugin.host.cgroups import Hierarchy

STEPS = ("", "kubepods", "kubepods/pod", "kubepods/pod/scope")


@pytest.fixture
def leaf(tmp_path):
    """As crun leaves it: the kubelet has enabled dmem at the top, and nobody has further down."""
    (leaf := tmp_path / STEPS[-1] / "container").mkdir(parents=True)
    for step in STEPS:
        (tmp_path / step / "cgroup.subtree_control").write_text("" if step else "dmem")
    (tmp_path / "cgroup.controllers").write_text("dmem")
    (tmp_path / "cgroup.procs").write_text("1")
    # The kernel shows a cgroup what its parent hands down.
    (leaf / "cgroup.controllers").symlink_to("../cgroup.subtree_control")
    return leaf


def switches(top):
    return [(top / step / "cgroup.subtree_control").read_text() for step in STEPS]


def test_it_is_enabled_down_to_the_parent_and_then_checked(tmp_path, leaf):
    # A plain file keeps the plus sign, so here enabling shows no effect.
    with pytest.raises(GpufracError, match=r"lacks the dmem controller.*had no effect.*RmMemacctMode"):
        Hierarchy(tmp_path, "dmem", trusted=False).require_controller(leaf)
    assert switches(tmp_path) == ["dmem", "+dmem", "+dmem", "+dmem"]


def test_a_read_only_hierarchy_says_whether_it_would_work_and_changes_nothing(tmp_path, leaf):
    hierarchy = Hierarchy(tmp_path, "dmem", trusted=False, read_only=True)
    hierarchy.require_controller(leaf)
    assert not hierarchy.has_controller(leaf)
    (leaf.parent / "cgroup.procs").write_text("42")
    with pytest.raises(GpufracError, match=r"cannot be enabled in \S+/scope .Device or resource busy"):
        hierarchy.require_controller(leaf)
    assert switches(tmp_path) == ["dmem", "", "", ""]


def test_one_that_the_top_lacks_is_not_tried(tmp_path, leaf):
    with pytest.raises(GpufracError, match="root cgroup does not have it"):
        Hierarchy(tmp_path, "misc", trusted=False).require_controller(leaf)
    assert switches(tmp_path) == ["dmem", "", "", ""]
