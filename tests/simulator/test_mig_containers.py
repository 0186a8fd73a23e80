"""How a container gets a MIG instance: the capabilities in /proc, their nodes, and the toolkit's spec."""

import json
import os
import shutil
from pathlib import Path

import pytest

from sandbox.nvidia import wire
from sandbox.nvidia.root import CAPS_MAJOR, make_device
from tests.simulator.rig import Rig, needs_root
from tests.simulator.test_containers import LIMITS_HOOK, edits_of, generate
from tests.simulator.test_mig import devices

REAL_TOOLKIT = os.environ.get("GPUFRAC_TEST_TOOLKIT_BIN")


@pytest.fixture
def rig():
    with Rig("h100-mig,h100") as rig:
        yield rig


def paths_of(spec, name):
    return [node["path"] for node in edits_of(spec, name)["deviceNodes"]]


def test_proc_has_the_numbers_of_each_instances_nodes(rig):
    proc = rig.root / "proc"
    assert f"\n{CAPS_MAJOR} nvidia-caps\n" in (proc / "devices").read_text()
    minors = dict(line.split() for line in (proc / "driver/nvidia-caps/mig-minors").read_text().splitlines())
    # As on a real machine.
    assert [minors[name] for name in ("monitor", "gpu0/gi0/access", "gpu6/gi11/ci7/access")] == [
        "2",
        "3",
        "920",
    ]
    assert [minors["gpu1/gi2/access"], minors["gpu1/gi2/ci0/access"]] == ["156", "157"]
    instance = proc / "driver/nvidia/capabilities/gpu1/mig/gi2"
    text = (instance / "ci0/access").read_text()
    assert text == "DeviceFileMinor: 157\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
    rig.control.destroy_mig_device(devices(rig)[0]["uuid"])
    assert not instance.exists()
    assert (rig.root / "dev/nvidia-caps/nvidia-cap157").exists()


def test_the_spec_has_each_instance_in_place_of_its_parent(rig):
    spec = generate(rig, "--device-name-strategy=type-index")
    names = ["gpu1", "mig0:0", "mig0:1", "mig0:3", "mig0:4", "all"]
    assert [device["name"] for device in spec["devices"]] == names
    caps = ["/dev/nvidia-caps/nvidia-cap156", "/dev/nvidia-caps/nvidia-cap157"]
    assert paths_of(spec, "mig0:0") == ["/dev/nvidia1", *caps]
    assert "hooks" not in edits_of(spec, "mig0:0")
    spec = generate(rig, "--device-id=0:0", f"--device-id={rig.uuids[0]}")
    assert paths_of(spec, devices(rig)[0]["uuid"]) == ["/dev/nvidia1", *caps]
    assert paths_of(spec, rig.uuids[0]) == ["/dev/nvidia1"]


def test_the_spec_silently_lacks_the_nodes_that_the_host_lacks(rig):
    rig.control.set_mig_layout(0, ["7g.80gb"])
    assert paths_of(generate(rig), "0:0") == ["/dev/nvidia1"]
    rig.output("nvidia-smi")
    assert len(paths_of(generate(rig), "0:0")) == 3
    rig.control.cap_nodes(False)
    rig.output("nvidia-smi")
    assert paths_of(generate(rig), "0:0") == ["/dev/nvidia1"]


@needs_root
def test_a_container_needs_the_parent_and_both_capabilities(rig):
    """The libraries take a root without the driver's own files for a container's."""
    container, device = rig.directory / "container", devices(rig)[2]
    shutil.copytree(rig.root / "usr", container / "usr", symlinks=True)
    (container / "run").mkdir()
    (container / wire.SOCKET.parent).symlink_to(rig.root / wire.SOCKET.parent)
    (container / "dev/nvidia-caps").mkdir(parents=True)
    env = {name: value.replace(str(rig.root), str(container)) for name, value in rig.environment.items()}
    nodes = {container / f"dev/nvidia-caps/nvidia-cap{minor}": minor for minor in device["cap_minors"]}
    for node, minor in nodes.items():
        make_device(node, CAPS_MAJOR, minor)
    for name in ("nvidiactl", "nvidia1"):
        (container / "dev" / name).touch()

    assert rig.output("gpu-alloc", env=env) == f"{device['uuid']} total=9984 free=9344\n"
    listed = rig.output("nvidia-smi", "-L", env=env).splitlines()[1:]
    assert listed == [f"  MIG 1g.10gb     Device  0: (UUID: {device['uuid']})"]
    assert rig.gpu_alloc(gpus=devices(rig)[0]["uuid"], env=env).returncode == 1
    assert rig.run("nvidia-smi", "mig", "-dci", env=env).returncode == 4
    for node in [*nodes, container / "dev/nvidia1"]:
        node.rename(container / "away")
        assert "CUDA_ERROR_NO_DEVICE" in rig.run("gpu-alloc", env=env).stderr
        (container / "away").rename(node)
    node, minor = nodes.popitem()
    node.unlink()
    make_device(node, CAPS_MAJOR + 1, minor)
    assert "CUDA_ERROR_NO_DEVICE" in rig.run("gpu-alloc", env=env).stderr


@needs_root
@pytest.mark.skipif(not REAL_TOOLKIT, reason="set GPUFRAC_TEST_TOOLKIT_BIN to NVIDIA's own programs")
def test_nvidias_own_toolkit_gives_the_same_devices(rig):
    # It reads /proc itself, whatever the driver root.
    with_proc = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /proc/driver && exec "$@"']
    real = [*with_proc, rig.root / "proc/driver", Path(REAL_TOOLKIT, "nvidia-ctk")]
    words = ["cdi", "generate", "--mode=nvml", "--format=json", f"--disable-hook={LIMITS_HOOK}"]
    words += [f"--driver-root={rig.root}", f"--dev-root={rig.root}", "--nvidia-cdi-hook-path=/hook"]

    def compare(*flags):
        specs = [json.loads(rig.output(*program, *words, *flags)) for program in (real, ["nvidia-ctk"])]
        for spec in specs:
            spec["devices"].sort(key=lambda device: device["name"])
            for device in spec["devices"]:
                device["containerEdits"]["deviceNodes"].sort(key=lambda node: node["path"])
        assert specs[0]["devices"] == specs[1]["devices"]

    for strategy in ("index", "type-index", "uuid"):
        compare(f"--device-name-strategy={strategy}")
    if "--device-id" in rig.output(*real, "cdi", "generate", "--help"):
        uuids = [*rig.uuids, *(device["uuid"] for device in devices(rig))]
        compare("--device-name-strategy=uuid", *(f"--device-id={uuid}" for uuid in uuids))
    rig.control.set_mig_layout(0, ["1c.3g.40gb", "2c.3g.40gb", "1g.20gb", "1g.10gb+me"])
    compare()
    rig.control.cap_nodes(False)
    compare()
