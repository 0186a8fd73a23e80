"""The CDI specs that give a container its GPUs.

The runtime rereads every spec whenever one changes. So the driver's many libraries stand once, in a spec for
the node, and a claim's spec holds only a device for each share: the GPU's nodes together with the hook.
No name grants a GPU without the hook.
"""

import json
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from dra_driver.names import DRIVER, Enforcement, Mode
from dra_driver.sizes import MIB
from kubelet_plugin.devices.discovery import Gpu
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.files import (
    Stored,
    exists,
    remove,
    remove_leftovers,
    write_atomically,
    write_if_changed,
)
from kubelet_plugin.host.toolkit import NVIDIA_LIMITS_HOOK, find_toolkit, generate_spec
from kubelet_plugin.mps.layout import CONTAINER_PIPE, Layout
from kubelet_plugin.records import Record, Share
from kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

# Neither class has a dot, which would raise the CDI version that a runtime must read.
SHARE_KIND = f"{DRIVER}/share"
DRIVER_KIND = f"{DRIVER}/driver"
DRIVER_DEVICE = f"{DRIVER_KIND}=common"
HOOK_WAIT_SECONDS = 30

_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm")
# The toolkit mounts whichever of these exist at that moment, and a mount of one that is gone fails.
_SOCKETS = ("run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket")
# So that a node full of claims does not run a failing toolkit once for each.
_FAILURE_SECONDS = 0.5


@dataclass(frozen=True)
class DriverEdits:
    """What `nvidia-ctk cdi generate` found, with the host's paths."""

    version: str
    common: Json
    by_uuid: dict[str, Json]

    def missing_node(self, gpu: Gpu) -> str | None:
        nodes = [
            *self.common.get("deviceNodes", []),
            *self.by_uuid.get(gpu.description.uuid, {}).get("deviceNodes", []),
        ]
        present = {node["path"] for node in nodes}
        return next((path for path in _device_files(gpu) if path not in present), None)

    def host_files(self) -> set[str]:
        """What the runtime mounts or runs for every container."""
        mounts, hooks = self.common.get("mounts", []), self.common.get("hooks", [])
        return {mount["hostPath"] for mount in mounts} | {hook["path"] for hook in hooks}


class StoredEdits(Stored):
    """The toolkit's last answer. A dead GPU can keep it from giving another, until the node reboots."""

    library: Path
    hook: str
    edits: DriverEdits


def _device_files(gpu: Gpu) -> tuple[str, ...]:
    return *_CONTROL_NODES, f"/dev/nvidia{gpu.description.minor}"


def missing_device_file(root: DriverRoot, gpu: Gpu) -> str | None:
    return next((path for path in _device_files(gpu) if not exists(f"{root.dev_root}{path}")), None)


def no_device_file(path: str) -> str:
    minor = path.removeprefix("/dev/nvidia")
    option = f"-c={minor}" if minor.isdecimal() else "-u -c=0"
    return f"the node has no {path}: run `nvidia-modprobe {option}` there, which creates it"


def device_id(record: Record, index: int) -> str:
    return f"{SHARE_KIND}={record.uid}-{index}"


def marker_path(record: Record, index: int) -> str:
    """An empty mount that shows which container has the share, should the node's records be lost."""
    return f"/dev/gpufrac/{record.uid}-{index}"


def read_generated(spec: Json, root: DriverRoot) -> DriverEdits:
    version = max(spec["cdiVersion"], "0.5.0", key=_version_numbers)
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


def claim_spec(record: Record, edits: DriverEdits, settings: Settings, gpus: Sequence[Gpu] = ()) -> Json:
    devices, instances = [], {gpu.name: gpu for gpu in gpus if gpu.mig}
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
        instance = instances.get(share.gpu)
        merged = dict(edits.by_uuid[instance.description.uuid if instance else share.uuid])
        ours: Json = {"hooks": [hook], "mounts": [marker]}
        for more in (ours, _mps_edits(record, share, settings), _mig_edits(instance)):
            merged |= {key: [*merged.get(key, []), *values] for key, values in more.items()}
        devices.append({"name": f"{record.uid}-{index}", "containerEdits": merged})
    return {"cdiVersion": edits.version, "kind": SHARE_KIND, "devices": devices}


def _mig_edits(gpu: Gpu | None) -> Json:
    """With their numbers, for the runtime to make. The toolkit leaves out those that the host lacks."""
    nodes = [
        {"path": each.path, "type": "c", "major": each.major, "minor": each.minor, "fileMode": 0o444}
        for each in (gpu.mig.capabilities if gpu and gpu.mig else ())
    ]
    return {"deviceNodes": nodes} if nodes else {}


def _mps_edits(record: Record, share: Share, settings: Settings) -> Json:
    if share.mps is None:
        return {}
    environment = [f"CUDA_MPS_PIPE_DIRECTORY={CONTAINER_PIPE}"]
    if share.enforcement is Enforcement.MPS:
        limits: dict[str, int] = {}
        for each in record.indivisible_shares:
            limits[each.uuid] = limits.get(each.uuid, 0) + each.limit
        pinned = ",".join(f"{uuid}={limit // MIB}M" for uuid, limit in limits.items())
        environment.append(f"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={pinned}")
    is_legacy = share.mode is Mode.SM_SHARING and not share.mps.directory
    if is_legacy or share.enforcement is Enforcement.MPS:  # Otherwise its namespace has the percentage.
        environment.append(f"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={share.mps.compute_percent or 100}")
    mounts = {CONTAINER_PIPE: Layout.under(settings.state_dir).pipe / share.mps.directory}
    if is_legacy:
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
        "hooks": [hook for hook in edits.get("hooks", []) if NVIDIA_LIMITS_HOOK not in hook.get("args", [])],
    }
    return {key: values for key, values in adapted.items() if values}


class CdiStore:
    def __init__(self, settings: Settings, root: DriverRoot) -> None:
        self._settings = settings
        self._root = root
        self._driver_file = settings.cdi_dir / f"{DRIVER}-driver.json"
        self._stored_file = settings.toolkit_file
        self._socket_files = [str(root.path / socket) for socket in _SOCKETS]
        self._generating = threading.Lock()
        self._edits: DriverEdits | None = None
        self._sockets_then: list[bool] = []
        self._failures: dict[tuple[str, ...], tuple[float, GpufracError]] = {}
        remove_leftovers(settings.cdi_dir, DRIVER)

    def driver_edits(self, gpus: list[Gpu]) -> DriverEdits:
        """Generated again when it lacks one of these GPUs, or a daemon's socket has come or gone."""
        if not self._covers(gpus):  # Without the lock, so that a toolkit that hangs holds up no other GPU.
            with self._generating:
                if not self._covers(gpus):
                    self._refresh(gpus)
        assert self._edits is not None
        self.restore_driver_spec()
        for gpu in gpus:
            if gpu.mig and gpu.description.uuid not in self._edits.by_uuid:
                raise GpufracError(
                    "nvidia-ctk does not describe a GPU with MIG on: install toolkit 1.19 or later"
                )
            if missing := self._edits.missing_node(gpu) or missing_device_file(self._root, gpu):
                raise GpufracError(no_device_file(missing))
        return self._edits

    def verify(self, gpus: Sequence[Gpu]) -> None:
        """Raises GpufracError unless a container with these GPUs would find all that the spec names."""
        if not any(map(self._root.host_lacks, self.driver_edits(list(gpus)).host_files())):
            return
        with self._generating:
            files = self._refresh(gpus).host_files()
        if missing := min(filter(self._root.host_lacks, files), default=None):
            raise GpufracError(
                f"the host has no {missing}, which every GPU container needs: install the NVIDIA Container "
                "Toolkit and the driver in full, and check --nvidia-cdi-hook and --host-driver-root"
            )

    def restore_driver_spec(self) -> None:
        """If it was deleted, which would keep every container from restarting."""
        if self._edits and not self._driver_file.exists():
            write_atomically(self._driver_file, _encode(driver_spec(self._edits)), 0o644)

    def write_claim(self, record: Record, gpus: list[Gpu]) -> None:
        spec = claim_spec(record, self.driver_edits(gpus), self._settings, gpus)
        write_if_changed(self._claim_file(record.uid), _encode(spec), 0o644)

    def has_claim(self, uid: str) -> bool:
        return exists(self._claim_file(uid))

    def remove_claim(self, uid: str) -> None:
        remove(self._claim_file(uid))

    def _claim_file(self, uid: str) -> str:
        return f"{self._settings.cdi_dir}/{DRIVER}-claim-{uid}.json"

    def _covers(self, gpus: Sequence[Gpu]) -> bool:
        edits = self._edits
        return bool(
            edits and not any(map(edits.missing_node, gpus)) and self._sockets() == self._sockets_then
        )

    def _sockets(self) -> list[bool]:
        return [exists(socket) for socket in self._socket_files]

    def _refresh(self, gpus: Sequence[Gpu]) -> DriverEdits:
        """The caller holds `_generating`."""
        sockets, hook = self._sockets(), find_toolkit(self._settings, self._root)[1]
        known = self._edits or self._stored(hook)
        try:
            edits = self._generate(tuple(dict.fromkeys(gpu.description.uuid for gpu in gpus)))
        except GpufracError as error:
            if known is None or any(map(known.missing_node, gpus)):
                raise
            log.warning("going on with the toolkit's last answer: %s", error)
            edits = self._without_vanished_sockets(known)
        if known:
            version = max(known.version, edits.version, key=_version_numbers)
            edits = DriverEdits(version, edits.common, known.by_uuid | edits.by_uuid)
        write_if_changed(self._driver_file, _encode(driver_spec(edits)), 0o644)
        if edits != known:
            StoredEdits(library=self._root.library, hook=hook, edits=edits).save(self._stored_file)
        self._edits, self._sockets_then = edits, sockets
        return edits

    def _generate(self, uuids: tuple[str, ...]) -> DriverEdits:
        now = time.monotonic()
        self._failures = {key: each for key, each in self._failures.items() if now < each[0]}
        if uuids in self._failures:
            raise self._failures[uuids][1]
        try:
            return read_generated(generate_spec(self._settings, self._root, uuids), self._root)
        except GpufracError as error:
            self._failures[uuids] = time.monotonic() + _FAILURE_SECONDS, error
            raise

    def _stored(self, hook: str) -> DriverEdits | None:
        stored = StoredEdits.load(self._stored_file)
        return (
            stored.edits if stored and (stored.library, stored.hook) == (self._root.library, hook) else None
        )

    def _without_vanished_sockets(self, edits: DriverEdits) -> DriverEdits:
        mounts = [
            mount
            for mount in edits.common.get("mounts", [])
            if Path(mount["hostPath"]).name != "socket" or not self._root.host_lacks(mount["hostPath"])
        ]
        return replace(edits, common=edits.common | {"mounts": mounts})


def _version_numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(".")]


def _encode(spec: Json) -> bytes:
    return json.dumps(spec, separators=(",", ":")).encode()
