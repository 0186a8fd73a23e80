"""`doctor`'s decisions, for the clusters and machines that a sandbox cannot be."""

import io
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from dra_driver.names import DRIVER
from dra_driver.shares import read_grants
from gpufrac.cli import main
from gpufrac.doctor import runtime, schedulers, versions
from gpufrac.doctor.cluster_checks import check_cluster
from gpufrac.doctor.cluster_facts import Answer, ClusterFacts, Node, shipped_classes
from gpufrac.doctor.findings import Finding, Report, Status, Unreadable, print_report
from gpufrac.doctor.host import Host
from gpufrac.doctor.node_checks import check_node
from gpufrac.doctor.node_facts import NodeFacts
from kubelet_plugin.devices.discovery import Machine
from kubelet_plugin.host.cgroups import Hierarchy

GATES = dict.fromkeys(("DRAConsumableCapacity", "DRADeviceTaints", "DRAPrioritizedList"), True)
CDI_DIR = Path("/var/run/cdi")


def gpu_slice(enforcement="cgroup", **device):
    strings = {
        "uuid": "GPU-1",
        "productName": "H100",
        "tier": "default",
        "computeMode": "idle",
        "burst": "none",
    }
    attributes = {
        name: {"string": text} for name, text in (strings | {"memoryEnforcement": enforcement}).items()
    }
    device |= {
        "name": "gpu-1",
        "allowMultipleAllocations": True,
        "attributes": attributes | {"index": {"int": 0}},
        "capacity": {"memory": {"value": "80000Mi"}, "shares": {"value": "48"}},
    }
    return {"spec": {"driver": DRIVER, "nodeName": "a", "pool": {"name": "a/gpu-1"}, "devices": [device]}}


def allocation(**consumed):
    result = {"driver": DRIVER, "pool": "a/gpu-1", "device": "gpu-1", "consumedCapacity": consumed}
    return {"team/claim": read_grants({"devices": {"results": [result]}})}


def node(kubelet="v1.37.0", labels=None, allocatable=None):
    return [Node("a", kubelet, labels or {}, allocatable or {"nvidia.com/gpu": "0"})]


HEALTHY = ClusterFacts(
    version="v1.37.0-gke.100",
    gates=GATES,
    classes=shipped_classes(),
    shipped_classes=shipped_classes(),
    slices=[gpu_slice()],
    nodes=node(),
    allocations=allocation(memory="1Gi"),
    mutating={"fractions-gpufrac": [f"translate-pods.{DRIVER}"], "kueue-mutating": ["mjob.kb.io"]},
    validating={"fractions-gpufrac": [f"guard.{DRIVER}"]},
    bad_claim=Answer(400, f'admission webhook "claims.{DRIVER}" denied the request: count 100'),
    schedulers=[],
)


def troubles(findings):
    return {
        f"{each.status} {each.check}" for each in findings if each.status not in (Status.PASS, Status.NOTE)
    }


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"version": "v1.33.5"}, {"fail version", "skip cluster"}),
        ({"version": "v1.35.0+k3s1"}, {"warn version"}),
        ({"nodes": node("v1.34.1")}, {"warn kubelets"}),
        ({"gates": GATES | {"DRAConsumableCapacity": False}}, {"warn gates", "skip scheduler"}),
        ({"allocations": allocation()}, {"fail scheduler"}),
        ({"allocations": {}}, {"skip scheduler"}),
        ({"classes": shipped_classes() | {"whole-device": {}}}, {"warn classes"}),
        ({"classes": shipped_classes() | {"my-GPU": shipped_classes()["whole-device"]}}, {"warn classes"}),
        ({"validating": {}}, {"fail webhooks"}),
        ({"mutating": {"fractions-gpufrac": []}}, {"fail webhooks"}),
        ({"mutating": HEALTHY.mutating | {"batch-kueue-mutating": ["mjob.kb.io"]}}, {"warn webhooks"}),
        ({"bad_claim": Answer(201)}, {"fail controller"}),
        ({"bad_claim": Answer(400, 'admission webhook "policy" denied the request')}, {"skip controller"}),
        ({"slices": []}, {"fail gpus", "skip scheduler", "skip kubelets", "skip allocators"}),
        ({"slices": [gpu_slice("mps")]}, {"warn gpus"}),
        ({"slices": [gpu_slice(), gpu_slice("of-a-later-release")]}, {"skip gpus"}),
        ({"slices": [gpu_slice("of-a-later-release")]}, {"skip gpus", "skip kubelets", "skip allocators"}),
        ({"slices": [gpu_slice(taints=[{"key": f"{DRIVER}/unhealthy", "value": "xid-79"}])]}, {"warn gpus"}),
        ({"nodes": node(allocatable={"nvidia.com/gpu.shared": "4"})}, {"fail allocators"}),
        (
            {"nodes": node(labels={"nvidia.com/gpu.count": "2"}, allocatable={"nvidia.com/gpu": "1"})},
            {"warn allocators"},
        ),
        ({"nodes": Unreadable("forbidden")}, {"skip kubelets", "skip allocators"}),
    ],
)
def test_a_cluster(change, expected):
    assert troubles(check_cluster(replace(HEALTHY, **change))) == expected


@pytest.mark.parametrize(
    ("version", "fix"),
    [
        ((1, 34, 3), (1, 34, 4)),
        ((1, 34, 4), None),
        ((1, 35, 0), (1, 35, 1)),
        ((1, 35, 1), None),
        ((1, 36, 0), None),
    ],
)
def test_a_backported_fix_counts_for_its_own_branch(version, fix):
    assert versions.Bug("", ((1, 34, 4), (1, 35, 1))).fix_for(version) == fix


@pytest.mark.parametrize(
    ("image", "arguments", "expected"),
    [
        ("r/kai-scheduler/scheduler:v0.17.0", ["--feature-gates=DRAConsumableCapacity=true"], ["fail"]),
        (
            "r/kai-scheduler/scheduler:v0.18.3",
            ["--feature-gates", "A=false, DRAConsumableCapacity=True"],
            ["pass"],
        ),
        ("r/kai-scheduler/scheduler@sha256:12", [], ["skip"]),
        ("r/kai-scheduler/binder:v0.17.0", [], []),
        ("r:5000/vc-scheduler:v1.13.0", [], ["fail"]),
        ("r/vc-scheduler:v1.14.4", ["--feature-gates=DRAConsumableCapacity=true"], ["skip"]),
        ("r/vc-scheduler:v1.15.1", ["--feature-gates=KueueDRAConsumableCapacity=true"], ["fail"]),
        ("r/vc-scheduler:v1.16.0", [], ["pass"]),
        ("r/kube-scheduler:v1.35.2", [], ["fail"]),
        ("r/kube-scheduler-amd64:v1.36.0", [], ["pass"]),
        ("r/kube-scheduler:v1.36.0", ["--feature-gates=DRAConsumableCapacity=false"], ["fail"]),
    ],
)
def test_a_scheduler(image, arguments, expected):
    pod = {
        "metadata": {"namespace": "n", "name": "s"},
        "spec": {"containers": [{"image": image, "args": arguments}]},
    }
    assert [schedulers.check_scheduler(each).status for each in schedulers.find_schedulers(pod)] == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"unified": False}, {"fail cgroups"}),
        ({"hierarchy": Unreadable("not mounted")}, {"fail cgroups"}),
        ({"hierarchy": Hierarchy(Path(), None, False)}, {"fail cgroups"}),
        ({"hierarchy": Hierarchy(Path(), "dmem", False)}, {"warn cgroups"}),
        ({"machine": Machine("580.95.05", (13, 0), "misc", 2, {}, {})}, {"warn driver", "warn mps"}),
        ({"mps_problem": "not running"}, {"fail mps"}),
        ({"mps_problem": "not running", "is_root": False}, {"skip mps"}),
    ],
)
def test_a_machine(change, expected):
    machine = Machine("615.71.09", (13, 4), "misc", 3, {}, {})
    containerd = runtime.Runtime("containerd", (2, 0, 0), "config.toml")
    facts = NodeFacts(
        True, Hierarchy(Path(), "misc", False), True, machine, None, None, CDI_DIR, [containerd], []
    )
    assert troubles(check_node(replace(facts, **change))) == expected | {"fail gpus", "skip limits"}


CRI = '[plugins."io.containerd.grpc.v1.cri"]\n'
CDI_ON = f"{CRI}enable_cdi = true\n"
NVIDIA = '[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]\n'
NVIDIA += 'BinaryName = "/usr/bin/nvidia-container-runtime"\n'
MAIN, DROP_IN = "etc/containerd/config.toml", "etc/containerd/conf.d/99-nvidia.toml"
TOOLKIT = "etc/nvidia-container-runtime/config.toml"
IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'
CLOSED = f"{runtime.ENVIRONMENT_KEY} = false\n"


@pytest.mark.parametrize(
    ("command", "version", "files", "expected"),
    [
        ("containerd", "v1.7.24", {}, {"fail cdi"}),
        ("containerd", "v1.7.15", {MAIN: CDI_ON}, {"fail cdi"}),
        ("containerd", "v1.7.16", {MAIN: CDI_ON}, set()),
        ("containerd", "v1.7.24", {MAIN: "\ufeff" + CDI_ON.replace("\n", "\r\n")}, set()),
        ("containerd", "1.6.20~ds1", {MAIN: CDI_ON}, {"fail cdi"}),
        ("containerd", "v2.0.0", {}, set()),
        ("containerd", "", {}, {"skip cdi"}),
        ("containerd", "", {MAIN: "version = 3"}, set()),
        ("containerd", "v2.0.0", {MAIN: f"{CRI}enable_cdi = false"}, {"fail cdi"}),
        ("containerd", "v2.0.0", {MAIN: f'{CRI}cdi_spec_dirs = ["/etc/cdi"]'}, {"fail cdi"}),
        (
            "containerd -c /other.toml",
            "v1.7.24",
            {"other.toml": f'{CDI_ON}cdi_spec_dirs = ["/run/cdi/"]'},
            set(),
        ),
        ("containerd", "v1.7.24", {MAIN: IMPORTS + CDI_ON, DROP_IN: NVIDIA, TOOLKIT: CLOSED}, {"fail cdi"}),
        ("containerd", "v2.2.0", {DROP_IN: NVIDIA}, {"fail bypass"}),
        ("containerd", "v2.0.0", {MAIN: NVIDIA, TOOLKIT: f"#{CLOSED}"}, {"fail bypass"}),
        (
            "containerd",
            "v2.0.0",
            {MAIN: NVIDIA, TOOLKIT: f"{CLOSED}{runtime.MOUNTS_KEY} = true"},
            {"warn bypass"},
        ),
        ("containerd", "v2.0.0", {MAIN: 'disabled_plugins = ["cri"]'}, {"skip cdi", "skip bypass"}),
        ("containerd", "v2.0.0", {MAIN: "a = " + "[" * 5000}, {"skip cdi", "skip bypass"}),
        ("containerd", "v2.0.0", {MAIN: "#" * (2 << 20)}, {"skip cdi", "skip bypass"}),
        ("crio", "1.34.0", {}, set()),
        (
            "crio",
            "1.34.0",
            {"etc/crio/crio.conf.d/99": "[crio.runtime.runtimes.n]\npath = 'nvidia-container-runtime'"},
            {"fail bypass"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_container_runtime(tmp_path, command, version, files, expected):
    process = {
        "proc/7/cmdline": f"/usr/bin/{command} ".replace(" ", "\0"),
        "proc/7/exe": f"#!/bin/sh\necho {version}",
    }
    for name, text in (files | process).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "proc/7/exe").chmod(0o755)
    host, absent = Host(tmp_path), Unreadable("absent")
    facts = NodeFacts(
        True,
        absent,
        True,
        absent,
        None,
        None,
        CDI_DIR,
        runtime.read_runtimes(host),
        runtime.read_toolkit_configs(host),
    )
    assert troubles(each for each in check_node(facts) if each.check in ("cdi", "bypass")) == expected


@given(st.text(st.characters(max_codepoint=0x7F), max_size=300))
def test_any_message_prints_as_text_within_80_columns(message):
    console = Console(file=io.StringIO(), width=80, markup=False)
    finding = Finding("isolation/time-slicing", Status.FAIL, f"[red]{message}\x1b[2J", "x" * 200)
    print_report(console, Report("Kind", "title", (finding,)))
    lines = console.file.getvalue().split("\n")
    assert all(line.isprintable() and len(line) <= 80 for line in lines)
    assert "[red]" in lines[2]


@pytest.mark.parametrize(
    ("command", "arguments"), [("doctor", ["--cgroup-backend=misc"]), ("selftest", ["--node", "--image=x"])]
)
def test_an_option_of_the_other_form_is_refused(command, arguments, tmp_path):
    nowhere = f"--driver-root={tmp_path}" if "--node" in arguments else f"--kubeconfig={tmp_path / 'none'}"
    result = CliRunner().invoke(main, [command, nowhere, *arguments])
    assert result.exit_code == 2
    assert "--node" in result.stderr.splitlines()[-1]
