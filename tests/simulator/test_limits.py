"""Per-cgroup memory limits on real cgroups, under both kernel backends."""

import pytest

from tests.simulator.rig import CGROUP_MOUNT, GIB, MIB, NOBODY, needs_root

pytestmark = needs_root

MAX = 2**64 - 1
CONTEXT = 640 * MIB
BOTH = pytest.mark.parametrize(
    "rig", [{"backend": "misc"}, {"backend": "dmem"}], ids=["misc", "dmem"], indirect=True
)
DMEM = pytest.mark.parametrize("rig", [{"backend": "dmem"}], indirect=True)


class Limits:
    """The two NVML calls on the first GPU. Each gives the error's code if it fails."""

    def __init__(self, nvml, handle):
        self.nvml, self.handle = nvml, handle

    def set(self, cgroup, soft, hard):
        limits = self.nvml.c_nvmlSetMemoryLimits_v1_t()
        limits.nameSpace, limits.softLimit, limits.hardLimit = str(cgroup), soft, hard
        try:
            self.nvml.nvmlDeviceSetMemoryLimits_v1(self.handle, limits)
        except self.nvml.NVMLError as error:
            return error.value
        return 0

    def get(self, cgroup):
        limits = self.nvml.c_nvmlGetMemoryLimits_v1_t()
        limits.nameSpace = str(cgroup)
        try:
            self.nvml.nvmlDeviceGetMemoryLimits_v1(self.handle, limits)
        except self.nvml.NVMLError as error:
            return error.value
        return limits.softLimit, limits.hardLimit, limits.currentUsed


@pytest.fixture
def limits(nvml, handle):
    return Limits(nvml, handle)


@BOTH
def test_processes_share_their_cgroups_limit_on_one_gpu(rig, limits):
    cgroup = rig.cgroup()
    assert limits.set(cgroup, 2 * GIB, 4 * GIB) == 0
    assert rig.gpu_alloc(cgroup=cgroup, gpus="0,1").stdout.splitlines() == [
        f"{rig.uuids[0]} total=4096 free=3456",
        f"{rig.uuids[1]} total=81079 free=80439",
    ]
    first = rig.hold("2Gi", cgroup=cgroup)
    assert limits.get(cgroup) == (2 * GIB, 4 * GIB, 2 * GIB + CONTEXT)
    assert rig.gpu_alloc("1Gi", cgroup=cgroup).returncode == 2
    assert rig.gpu_alloc("70Gi").returncode == 0
    first.kill()
    first.wait()
    assert rig.gpu_alloc("3Gi", cgroup=cgroup).returncode == 0


def test_bad_calls_get_the_real_codes(rig, limits):
    cgroup = rig.cgroup()
    assert limits.set(cgroup, 2 * GIB, GIB) == 2
    assert limits.set(cgroup, 0, 81560 * MIB) == 2
    assert limits.set(CGROUP_MOUNT, 0, GIB) == 3
    assert limits.set(cgroup / "gone", 0, GIB) == limits.get(rig.directory) == 17
    assert (
        rig.run(
            "nvidia-smi", "memory-limits", "-i", 0, "-n", cgroup, "--hard-limit", 1, user=NOBODY
        ).returncode
        == 4
    )


@pytest.mark.parametrize("rig", [{"backend": "off"}, {"gpus": "h100-mig"}, {"gpus": "gb10"}], indirect=True)
def test_some_machines_have_no_limits(rig, limits):
    assert limits.set(rig.cgroup(), 0, GIB) == 3


def test_misc_charges_only_the_nearest_limit(rig, limits):
    parent = rig.limited_cgroup(0, 2048)
    bare, own = rig.cgroup(parent), rig.limited_cgroup(0, 8192, parent=parent)
    assert limits.get(bare) == (0, 2 * GIB, 0)
    assert rig.gpu_alloc("4Gi", cgroup=bare).returncode == 2
    assert rig.gpu_alloc("4Gi", cgroup=own).returncode == 0


def test_misc_never_counts_what_came_before_the_limit(rig, limits):
    cgroup = rig.cgroup()
    assert limits.get(cgroup) == 3
    rig.hold("8Gi", cgroup=cgroup)
    assert limits.set(cgroup, 0, 2 * GIB) == 0
    assert limits.get(cgroup) == (0, 2 * GIB, 0)
    rig.hold("1Gi", cgroup=cgroup)
    assert limits.set(cgroup, 0, GIB) == 2
    assert limits.set(cgroup, 0, MAX) == 0
    assert limits.get(cgroup) == (0, MAX, GIB + CONTEXT)


@DMEM
def test_dmem_counts_everything_and_binds_at_every_level(rig, limits):
    parent = rig.cgroup()
    bare, own = rig.cgroup(parent), rig.limited_cgroup(0, 8192, parent=parent)
    rig.hold("1Gi", cgroup=bare)
    assert limits.set(parent, 0, 4 * GIB) == 0
    assert limits.get(parent) == (0, 4 * GIB, GIB + CONTEXT)
    assert limits.get(bare) == (0, MAX, GIB + CONTEXT)
    assert "total=81079" in rig.gpu_alloc(cgroup=bare).stdout
    assert rig.gpu_alloc("4Gi", cgroup=own).returncode == 2


@DMEM
def test_dmem_leaks_a_soft_limit_into_the_ancestors(rig, limits):
    parent = rig.cgroup()
    rig.limited_cgroup(1024, 2048, parent=parent).rmdir()
    assert limits.get(parent) == (GIB, MAX, 0)


def test_on_misc_the_next_new_cgroup_inherits_a_dead_ones_limit(rig, limits):
    older, cgroup = rig.cgroup(), rig.limited_cgroup(0, 2048)
    cgroup.rmdir()
    assert [limits.get(each) for each in (older, rig.cgroup(), rig.cgroup())] == [3, (0, 2 * GIB, 0), 3]
    (left,) = rig.control.state()["limits"]
    assert (left["cgroup"].endswith(cgroup.name), left["cgroup_exists"]) == (True, False)


def test_a_cgroup_is_recognised_under_another_path(rig):
    cgroup, elsewhere = rig.limited_cgroup(1024, 2048), rig.directory / "elsewhere"
    elsewhere.mkdir()
    script = f"mount --bind {cgroup} {elsewhere} && nvidia-smi memory-limits --get -i 0 -n {elsewhere}"
    assert rig.output("unshare", "--mount", "sh", "-c", script).splitlines() == [
        f"namespace: {elsewhere}",
        "soft limit: 1024 MiB",
        "hard limit: 2048 MiB",
        "current used: 0 MiB",
    ]


def test_managed_memory_escapes(rig, limits):
    cgroup = rig.limited_cgroup(0, 2048)
    rig.hold("--managed", "10Gi", cgroup=cgroup)
    assert limits.get(cgroup) == (0, 2 * GIB, CONTEXT)
    assert rig.control.state()["gpus"][0]["used"] == 10 * GIB + CONTEXT


def test_nvidia_smi_shows_the_callers_slice(rig):
    assert "0MiB / 2048MiB" in rig.output("nvidia-smi", cgroup=rig.limited_cgroup(0, 2048))


@pytest.mark.parametrize("rig", [{"enforce": False}], indirect=True)
def test_without_enforcement_a_limit_reads_back_but_does_not_bind(rig, limits):
    cgroup = rig.limited_cgroup(0, 2048)
    assert limits.get(cgroup) == (0, 2 * GIB, 0)
    assert rig.gpu_alloc("4Gi", cgroup=cgroup).returncode == 0
    rig.control.enforce(True)
    assert rig.gpu_alloc("4Gi", cgroup=cgroup).returncode == 2


def test_limit_calls_can_be_made_to_fail(rig, limits):
    cgroup = rig.cgroup()
    rig.control.fail_limits(0)
    assert limits.set(cgroup, 0, GIB) == limits.get(cgroup) == 999
    rig.control.fail_limits(0, 0)
    assert limits.set(cgroup, 0, GIB) == 0
