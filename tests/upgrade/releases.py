"""A release's own source, image and chart, and Helm's way between it and the checkout."""

import json
import subprocess
import sys
from pathlib import Path

from sandbox import chart, image
from sandbox.nvidia.root import LIBRARY_DIRECTORY, PROGRAM_DIRECTORY
from sandbox.programs import containerd_and_busybox
from sandbox.settings import DRIVER_ROOT, NAMESPACE, default_cache
from tests.released.surface import ROOT

# The commits. Recording a release's interfaces there also enrols it here.
RELEASES = sorted(path.stem for path in (ROOT / "tests/released").glob("*.json"))

_INSTALL_SIMULATOR = """
import pathlib, shutil, subprocess, sys
from sandbox import nvidia, workload
root, cache, busybox = map(pathlib.Path, sys.argv[2:])
shutil.rmtree(root)
nvidia.install(root, nvidia.DriverSpec(nvidia.parse_gpus(sys.argv[1])), cache)
subprocess.run(["ctr", "-n=k8s.io", "images", "import", workload.build_image(cache, busybox)], check=True)
"""
# The first release's plugin does not start unless the loader finds libcuda.so.1 by name.
_PLUGIN_ENVIRONMENT = {
    "f8429a5": [{"name": "LD_LIBRARY_PATH", "value": f"/host{DRIVER_ROOT / LIBRARY_DIRECTORY}"}]
}


def unpack(release, folder: Path):
    # Under sudo, the checkout is somebody else's.
    git = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT, "archive", release]
    archive = subprocess.run(git, stdout=subprocess.PIPE, check=False)
    assert archive.returncode == 0, (
        f"Git cannot read {release}. In a shallow clone, run `git fetch --unshallow`."
    )
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)


def use_simulator_of(source, sandbox):
    """Gives each node the simulated driver and the workload image that the release was tested with."""
    _, busybox = containerd_and_busybox(default_cache(), print)
    arguments = (sandbox.settings.gpus, DRIVER_ROOT, default_cache(), busybox)
    sandbox.stop("driver")
    for node in sandbox.nodes:
        done = node.run(
            ["env", f"PYTHONPATH={source}", sys.executable, "-P", "-c", _INSTALL_SIMULATOR, *arguments]
        )
        assert done.returncode == 0, done.stderr
    sandbox.configure("driver", env={"PYTHONPATH": str(source)})
    sandbox.start("driver")


def tell_drivers(sandbox, *words):
    """Through the running simulator's own command line, since its protocol is private."""
    own = [f"{name}={value}" for name, value in sandbox.settings.env.get("driver", {}).items()]
    command = ["env", *own, sys.executable, "-P", "-m", "sandbox.nvidia.control", f"--root={DRIVER_ROOT}"]
    for node in sandbox.nodes:
        done = node.run([*command, *map(str, words)])
        assert done.returncode == 0, done.stderr


def values(tag, policy):
    """Only such as the first release has."""
    programs = DRIVER_ROOT / PROGRAM_DIRECTORY
    return {
        "image": {"repository": image.REPOSITORY, "tag": tag, "pullPolicy": "Never"},
        "nodes": {"nvidiaCtk": f"{programs}/nvidia-ctk", "nvidiaCdiHook": f"{programs}/nvidia-cdi-hook"},
        "plugin": {
            "cgroupBackend": "misc",
            "timeSlicedBurst": True,
            "healthRecoverySeconds": 3600,
            "extraEnv": _PLUGIN_ENVIRONMENT.get(tag, []),
        },
        "policy": policy,
    }


def upgrade(cluster, folder, chosen):
    _helm(cluster, "upgrade", chart.RELEASE, folder, "--values=-", input=json.dumps(chosen))
    wait_for_pods(cluster, chosen["image"]["tag"], "plugin", "controller")


def roll_back(cluster, tag):
    _helm(cluster, "rollback", chart.RELEASE)
    wait_for_pods(cluster, tag, "plugin", "controller")


def pods_of(cluster, component, node=None):
    labels, fields = f"app.kubernetes.io/component={component}", f"spec.nodeName={node}" if node else ""
    return cluster.api.items("Pod", NAMESPACE, labels=labels, fields=fields)


def tag_of(pod):
    return pod["spec"]["containers"][0]["image"].rpartition(":")[2]


def wait_for_pods(cluster, tag, *components, node=None):
    def is_current(pod):
        return tag_of(pod) == tag and any(
            each["ready"] for each in pod["status"].get("containerStatuses", [])
        )

    for component in components:
        cluster.wait_for(
            lambda component=component: (
                (pods := pods_of(cluster, component, node)) and all(map(is_current, pods))
            ),
            f"every {component} pod to run {tag}",
        )


def _helm(cluster, *arguments, **options):
    cluster.run("helm", f"--namespace={NAMESPACE}", *arguments, "--wait=legacy", timeout=330, **options)
