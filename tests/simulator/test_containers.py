"""The CDI spec, its hooks and the workload image, put together as a container runtime would."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from sandbox.host import why_unsupported
from sandbox.nvidia.root import LIBRARY_DIRECTORY
from sandbox.programs import containerd_and_busybox
from sandbox.settings import default_cache
from sandbox.workload import IMAGE, build_image
from tests.simulator.rig import CACHE, MIB, NOBODY, needs_root

LIMITS_HOOK = "apply-cuda-memory-limits"


def generate(rig, *flags):
    return json.loads(
        rig.output("nvidia-ctk", "cdi", "generate", "--format=json", "--driver-root", rig.root, *flags)
    )


def edits_of(spec, name):
    return next(device["containerEdits"] for device in spec["devices"] if device["name"] == name)


def run_hook(rig, hook, environment=(), pid=1):
    (rig.directory / "config.json").write_text(
        json.dumps({"root": {"path": "rootfs"}, "process": {"env": environment}})
    )
    return rig.run(
        hook["path"], *hook["args"][1:], input=json.dumps({"pid": pid, "bundle": str(rig.directory)})
    )


def test_the_spec_names_each_gpu_and_only_files_that_exist(rig):
    assert "version 1.20.1" in rig.output("nvidia-ctk", "--version")
    spec = generate(rig)
    assert [device["name"] for device in spec["devices"]] == ["0", rig.uuids[0], "1", rig.uuids[1], "all"]
    assert [node["path"] for node in edits_of(spec, "0")["deviceNodes"]] == ["/dev/nvidia1"]
    assert LIMITS_HOOK in edits_of(spec, "0")["hooks"][0]["args"]
    assert all(Path(mount["hostPath"]).exists() for mount in spec["containerEdits"]["mounts"])
    assert "tmp/nvidia-mps" not in json.dumps(spec)

    (rig.root / "dev/nvidia1").unlink()
    (rig.root / "tmp/nvidia-mps").mkdir(parents=True)
    spec = generate(rig, "--disable-hook", LIMITS_HOOK, "--device-name-strategy", "uuid", "--no-all-device")
    assert [device["name"] for device in spec["devices"]] == rig.uuids
    assert edits_of(spec, rig.uuids[0]) == {}
    assert spec["containerEdits"]["mounts"][-1]["containerPath"] == "/tmp/nvidia-mps"


def test_a_wrong_root_or_flag_fails(rig):
    for flags in (["--driver-root", rig.directory], ["--colour"]):
        result = rig.run("nvidia-ctk", "cdi", "generate", *flags)
        assert (result.returncode, result.stdout) == (1, "")


def test_transform_moves_the_host_paths(rig):
    command = ["nvidia-ctk", "cdi", "transform", "root", "--from", rig.root, "--to", "/host"]
    moved = rig.output(*command, input=json.dumps(generate(rig)))
    assert str(rig.root) not in moved
    assert edits_of(yaml.safe_load(moved), "0")["deviceNodes"][0]["hostPath"] == "/host/dev/nvidia1"


@needs_root
def test_nvidias_limit_hook_takes_the_first_variable_and_fails_open(rig):
    (hook,) = edits_of(generate(rig), "0")["hooks"]
    pid = rig.hold(cgroup=rig.cgroup()).pid
    request, limit = "NVIDIA_GPU_MEMORY_REQUEST=", "NVIDIA_GPU_MEMORY_LIMIT="
    assert run_hook(rig, hook, [f"{limit}2048"], pid).returncode == 0
    assert run_hook(rig, hook, [f"{request}4096", f"{limit}2048"], pid).returncode == 1
    assert run_hook(rig, hook, [f"{request}1Gi", f"{limit}2048"], pid).returncode == 1
    assert rig.control.state()["limits"] == []
    assert run_hook(rig, hook, [f"{request}1024", f"{limit}8192", f"{limit}2048"], pid).returncode == 0
    assert [(entry["soft"], entry["hard"]) for entry in rig.control.state()["limits"]] == [
        (1024 * MIB, 8192 * MIB)
    ]


@needs_root
@pytest.mark.skipif(bool(why_unsupported()), reason="needs the sandbox's busybox")
def test_the_image_sees_only_its_gpu_and_only_after_the_hooks(rig):
    rootfs, spec = rig.directory / "rootfs", generate(rig)
    _, busybox = containerd_and_busybox(default_cache(), print)
    with tarfile.open(build_image(CACHE, busybox)) as image:
        assert json.load(image.extractfile("manifest.json"))[0]["RepoTags"] == [IMAGE]
        (rig.directory / "layer.tar").write_bytes(image.extractfile("layer.tar").read())
    rootfs.mkdir()
    rig.output("tar", "-xf", rig.directory / "layer.tar", "-C", rootfs)
    common = spec["containerEdits"]
    binds = {mount["containerPath"]: mount["hostPath"] for mount in common["mounts"]} | {
        "/dev/null": "/dev/null"
    }
    binds |= {
        node["path"]: node["hostPath"] for node in common["deviceNodes"] + edits_of(spec, "1")["deviceNodes"]
    }
    for inside, outside in binds.items():
        target = rootfs / inside.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir() if Path(outside).is_dir() else target.touch()
    (rootfs / "proc").mkdir()
    mounts = "".join(f"mount --bind {outside} {rootfs}{inside}; " for inside, outside in binds.items())
    enter = f'{mounts} exec unshare --pid --kill-child --mount-proc --root {rootfs} --setuid {NOBODY} "$@"'
    container, env = ["unshare", "--mount", "sh", "-ec", enter, "-"], {"LD_LIBRARY_PATH": ""}

    assert "no NVIDIA driver here" in rig.run(*container, "gpu-alloc", env=env).stderr
    assert [run_hook(rig, hook).returncode for hook in common["hooks"]] == [0, 0, 0, 0]
    assert (rootfs / LIBRARY_DIRECTORY / "libcuda.so").exists()
    assert rig.output(
        *container, "sh", "-c", "touch /tmp/file && gpu-alloc 1Gi && nvidia-smi -L", env=env
    ).splitlines() == [
        f"{rig.uuids[1]} total=81079 free=80439",
        f"GPU 0: NVIDIA H100 80GB HBM3 (UUID: {rig.uuids[1]})",
    ]

    # Other processes have no pid in the container, and its own have their pids there.
    rig.hold(gpus="1")
    script = "mkfifo /tmp/out; gpu-alloc --hold >/tmp/out & grep -q holding /tmp/out; nvidia-smi; echo $!"
    table = rig.output(*container, "sh", "-c", script, env=env)
    assert [line.split()[2] for line in table.splitlines() if "gpu-alloc" in line] == table.split()[-1:]
