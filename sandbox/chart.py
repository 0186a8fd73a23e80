"""Installs gpufrac's chart in a bare sandbox, so that its components run as pods, as on a real cluster."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dra_driver import assets
from dra_driver.errors import GpufracError
from dra_driver.policy.files import read_policy_text
from dra_driver.repeating import poll
from sandbox import image, nvidia, readiness
from sandbox.control import Progress
from sandbox.settings import CONFIG, DRIVER_ROOT, NAMESPACE, Settings

if TYPE_CHECKING:
    from sandbox.client import Sandbox, SandboxNode

COMPONENTS = ("plugin", "mps", "controller")
RELEASE = "gpufrac"
# As the GPU Operator labels a node.
NODE_LABELS = {"nvidia.com/gpu.deploy.client": "true", "nvidia.com/gpu.present": "true"}
_POLICY_FLAG = "--policy="
_PUBLISH_SECONDS = 60


def folder() -> Path:
    return assets.folder("charts") / "gpufrac"


def without_gpufrac(settings: Settings) -> Settings:
    """The settings of the sandbox that the chart goes into."""
    return dataclasses.replace(
        settings,
        bare=True,
        args={name: given for name, given in settings.args.items() if name not in COMPONENTS},
        env={name: given for name, given in settings.env.items() if name not in COMPONENTS},
    )


def values(settings: Settings, telemetry: dict[str, str]) -> dict[str, Any]:
    """The chart's values for a sandbox with these settings."""
    chosen: dict[str, Any] = {
        "image": {"repository": image.REPOSITORY, "tag": image.TAG, "pullPolicy": "Never"},
        "nodes": {
            "drainOnDriverUpgrade": True,
            # The simulated toolkit is in the driver root.
            "nvidiaCtk": f"{DRIVER_ROOT}/usr/bin/nvidia-ctk",
            "nvidiaCdiHook": f"{DRIVER_ROOT}/usr/bin/nvidia-cdi-hook",
        },
        "plugin": {"cgroupBackend": settings.memory_backend, "timeSlicedBurst": settings.time_sliced_burst},
        "mps": {},
        # Every node has GPUs, and may be given a GPU node's taint.
        "controller": {
            "replicas": settings.controller_replicas,
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        },
    }
    for name in COMPONENTS:
        environment = telemetry | dict(settings.env.get(name, {}))
        chosen[name]["extraEnv"] = [{"name": key, "value": value} for key, value in environment.items()]
        chosen[name]["extraArgs"] = []
        for argument in settings.args.get(name, ()):
            if argument.startswith(_POLICY_FLAG):  # A pod cannot see this machine's files.
                path = argument.removeprefix(_POLICY_FLAG)
                chosen["policy"] = read_policy_text(Path(path), name=path)
            else:
                chosen[name]["extraArgs"].append(argument)
    return chosen


def load_image(sandbox: "Sandbox", archive: Path) -> None:
    for node in sandbox.nodes:
        _run(sandbox, "ctr", "--namespace=k8s.io", "images", "import", archive, on=node)


def install(
    sandbox: "Sandbox", archive: Path, chosen: dict[str, Any], progress: Progress, chart: Path | None = None
) -> None:
    """Returns when every pod is ready and the GPUs are published."""
    progress("Loading the image")
    load_image(sandbox, archive)
    for each in sandbox.nodes:
        sandbox.api.patch("Node", each.name, {"metadata": {"labels": NODE_LABELS}})
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    sandbox.api.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}}
    )
    sandbox.path(CONFIG / "values.json").write_text(json.dumps(chosen, indent=2))
    progress("Installing the chart")
    options = (f"--namespace={NAMESPACE}", f"--values={CONFIG}/values.json", "--wait", "--timeout=3m")
    _run(sandbox, "helm", "install", RELEASE, chart or folder(), *options)
    progress("Waiting for the plugin to publish the GPUs")
    for name, node in sandbox.settings.node_by_name.items():
        published = readiness.Slices(sandbox.api, len(nvidia.parse_gpus(node.gpus)), frozenset(), name)
        if not poll(published, _PUBLISH_SECONDS, 0.2):
            raise _failure(sandbox, f"The plugin published no GPU of {name} within {_PUBLISH_SECONDS} s.")


def _run(sandbox: "Sandbox", *command: str | Path, on: "SandboxNode | None" = None) -> None:
    done = (on or sandbox).run(command)
    if done.returncode:
        raise _failure(sandbox, f"{command[0]} failed in the sandbox.\n{done.stderr.strip()}")


def _failure(sandbox: "Sandbox", what: str) -> GpufracError:
    ours = [f"--namespace={NAMESPACE}", "--selector=app.kubernetes.io/name=gpufrac"]
    pods = sandbox.run(["kubectl", "get", "pods", *ours]).stdout
    logs = sandbox.run(["kubectl", "logs", "--prefix", "--ignore-errors", *ours]).stdout
    return GpufracError(f"{what}\n{pods}{logs}")
