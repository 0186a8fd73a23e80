"""The CDI specs that give a container its GPUs.

The runtime rereads every spec whenever one changes. So the driver's many libraries stand once, in a spec for
the node, and a claim's spec holds only a device for each share: the GPU's nodes together with the hook.
No name grants a GPU without the hook.
"""

import json
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.names import DRIVER, Enforcement, Mode
from dra_driver.sizes import MIB
from kubelet_plugin.discovery import Gpu
from kubelet_plugin.driver_root import DriverRoot
from kubelet_plugin.files import exists, remove, remove_leftovers, write_atomically, write_if_changed
from kubelet_plugin.mps.layout import CONTAINER_PIPE, Layout
from kubelet_plugin.records import Record, Share
from kubelet_plugin.settings import Settings

# Neither class has a dot, which would need a newer CDI version than containerd 1.7.2 reads.
SHARE_KIND = f"{DRIVER}/share"
DRIVER_KIND = f"{DRIVER}/driver"
DRIVER_DEVICE = f"{DRIVER_KIND}=common"
HOOK_WAIT_SECONDS = 30

# It takes limits from the container's environment, so a pod could use it to raise its own.
_NVIDIA_LIMITS_HOOK = "apply-cuda-memory-limits"
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm")
_OPERATOR_TOOLKIT = Path("/usr/local/nvidia/toolkit")


@dataclass(frozen=True)
class DriverEdits:
    """What `nvidia-ctk cdi generate` found, with the host's paths."""

    version: str
    common: Json
    by_uuid: dict[str, Json]

    def missing_node(self, gpu: Gpu) -> str | None:
        nodes = [*self.common.get("deviceNodes", []), *self.by_uuid.get(gpu.uuid, {}).get("deviceNodes", [])]
        present = {node["path"] for node in nodes}
        needed = (*_CONTROL_NODES, f"/dev/nvidia{gpu.description.minor}")
        return next((path for path in needed if path not in present), None)


def device_id(record: Record, index: int) -> str:
    return f"{SHARE_KIND}={record.uid}-{index}"


def marker_path(record: Record, index: int) -> str:
    """An empty mount that shows which container has the share, should the node's records be lost."""
    return f"/dev/gpufrac/{record.uid}-{index}"


def read_generated(spec: Json, root: DriverRoot) -> DriverEdits:
    version = max(spec["cdiVersion"], "0.5.0", key=lambda text: [int(part) for part in text.split(".")])
    by_uuid = {device["name"]: _adapt(device["containerEdits"], root) for device in spec["devices"]}
    return DriverEdits(version, _adapt(spec.get("containerEdits", {}), root), by_uuid)


def driver_spec(edits: DriverEdits) -> Json:
    # A spec's own edits are applied once, however often its device is named. `void` keeps NVIDIA's runtime
    # from adding every GPU for an image that sets the variable to `all`.
    device = {"name": "common", "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"]}}
    return {
        "cdiVersion": edits.version,
        "kind": DRIVER_KIND,
        "containerEdits": edits.common,
        "devices": [device],
    }


def claim_spec(record: Record, edits: DriverEdits, settings: Settings) -> Json:
    devices = []
    program, socket = str(settings.hook_program), str(settings.hook_socket)
    for index, share in enumerate(record.shares):
        hook = {
            "hookName": "createRuntime",
            "path": program,
            "args": [settings.hook_program.name, socket, str(HOOK_WAIT_SECONDS), record.uid, str(index)],
            "timeout": HOOK_WAIT_SECONDS + 15,
        }
        marker = {
            "hostPath": "/dev/null",
            "containerPath": marker_path(record, index),
            "options": ["ro", "bind"],
        }
        merged = dict(edits.by_uuid[share.uuid])
        ours: Json = {"hooks": [hook], "mounts": [marker]}
        for more in (ours, _mps_edits(record, share, settings)):
            merged |= {key: [*merged.get(key, []), *values] for key, values in more.items()}
        devices.append({"name": f"{record.uid}-{index}", "containerEdits": merged})
    return {"cdiVersion": edits.version, "kind": SHARE_KIND, "devices": devices}


def _mps_edits(record: Record, share: Share, settings: Settings) -> Json:
    if share.mps is None:
        return {}
    environment = [f"CUDA_MPS_PIPE_DIRECTORY={CONTAINER_PIPE}"]
    if share.enforcement is Enforcement.MPS:
        limits: dict[str, int] = {}
        for each in record.indivisible_shares:
            limits[each.uuid] = limits.get(each.uuid, 0) + each.limit
        environment += [
            f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={','.join(f'{u}={n // MIB}M' for u, n in limits.items())}",
            f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={share.mps.compute_percent or 100}",
        ]
    mounts = {CONTAINER_PIPE: Layout.under(settings.state_dir).pipe / share.mps.directory}
    if share.mode is Mode.SM_SHARING and not share.mps.directory:
        mounts["/dev/shm"] = (
            settings.mps_shm_dir
        )  # The legacy protocol's clients reach their server through it.
    options = ["rw", "nosuid", "nodev", "noexec", "bind"]
    return {
        "env": environment,
        "mounts": [
            {"hostPath": str(host), "containerPath": path, "options": options}
            for path, host in mounts.items()
        ],
    }


def _adapt(edits: Json, root: DriverRoot) -> Json:
    adapted = edits | {
        "deviceNodes": [
            node | {"hostPath": root.on_host(node["hostPath"])} if "hostPath" in node else node
            for node in edits.get("deviceNodes", [])
        ],
        # Another MPS daemon's default directory would let a container out from under ours.
        "mounts": [
            mount | {"hostPath": root.on_host(mount["hostPath"])}
            for mount in edits.get("mounts", [])
            if Path(mount["containerPath"]).name != "nvidia-mps"
        ],
        "hooks": [hook for hook in edits.get("hooks", []) if _NVIDIA_LIMITS_HOOK not in hook.get("args", [])],
    }
    return {key: values for key, values in adapted.items() if values}


def find_toolkit(settings: Settings, root: DriverRoot) -> tuple[Path, str]:
    """`nvidia-ctk` as this process runs it, and `nvidia-cdi-hook` as the host does."""
    on_path = shutil.which("nvidia-ctk") or shutil.which("nvidia-ctk", path=_OPERATOR_TOOLKIT)
    program = settings.nvidia_ctk or root.program("nvidia-ctk") or (Path(on_path) if on_path else None)
    if program is None:
        raise GpufracError(
            "nvidia-ctk is not in the driver root or on PATH: "
            "install the NVIDIA Container Toolkit on the node, or name the program with --nvidia-ctk"
        )
    return program, str(settings.nvidia_cdi_hook or root.on_host(str(program.with_name("nvidia-cdi-hook"))))


class CdiStore:
    def __init__(self, settings: Settings, root: DriverRoot) -> None:
        self._settings = settings
        self._root = root
        self._driver_file = settings.cdi_dir / f"{DRIVER}-driver.json"
        self._generating = threading.Lock()
        self._edits: DriverEdits | None = None
        remove_leftovers(settings.cdi_dir, DRIVER)

    def driver_edits(self, gpus: list[Gpu]) -> DriverEdits:
        """Generated again whenever it lacks a device node, since those can appear late."""
        with self._generating:
            if self._edits is None or any(map(self._edits.missing_node, gpus)):
                edits = read_generated(self._generate(), self._root)
                write_if_changed(self._driver_file, _encode(driver_spec(edits)), 0o644)
                self._edits = edits
            elif not self._driver_file.exists():
                write_atomically(self._driver_file, _encode(driver_spec(self._edits)), 0o644)
            if missing := next(filter(None, map(self._edits.missing_node, gpus)), None):
                raise GpufracError(f"the node has no {missing}: `nvidia-modprobe -u -c=0` creates such files")
            return self._edits

    def restore_driver_spec(self) -> None:
        """If it was deleted, which would keep every container from restarting."""
        if self._edits:
            self.driver_edits([])

    def write_claim(self, record: Record, gpus: list[Gpu]) -> None:
        spec = claim_spec(record, self.driver_edits(gpus), self._settings)
        write_if_changed(self._claim_file(record.uid), _encode(spec), 0o644)

    def has_claim(self, uid: str) -> bool:
        return exists(self._claim_file(uid))

    def remove_claim(self, uid: str) -> None:
        remove(self._claim_file(uid))

    def _claim_file(self, uid: str) -> str:
        return f"{self._settings.cdi_dir}/{DRIVER}-claim-{uid}.json"

    def _generate(self) -> Json:
        program, hook = find_toolkit(self._settings, self._root)
        options = {
            "--mode": "nvml",
            "--format": "json",
            "--device-name-strategy": "uuid",
            "--driver-root": str(self._root.path),
            "--dev-root": str(self._root.dev_root),
            "--nvidia-cdi-hook-path": hook,
            "--disable-hook": _NVIDIA_LIMITS_HOOK,
        }
        output = self._root.run([program, "cdi", "generate", *(word for o in options.items() for word in o)])
        try:
            spec: Json = json.loads(output)
        except ValueError as error:
            raise GpufracError(f"`nvidia-ctk cdi generate` printed no JSON: {output[:80]!r}") from error
        return spec


def _encode(spec: Json) -> bytes:
    return json.dumps(spec, separators=(",", ":")).encode()
