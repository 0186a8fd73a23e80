"""`nvidia-ctk cdi`: the CDI spec through which a container gets the driver's files and a GPU."""

import argparse
import json
import stat
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from sandbox.nvidia import wire
from sandbox.nvidia.kernel import capabilities
from sandbox.nvidia.kernel.codes import NotYet
from sandbox.nvidia.kernel.instances import MigDevice
from sandbox.nvidia.kernel.programs.invocation import Failure, Invocation, Parser
from sandbox.nvidia.kernel.state import Gpu
from sandbox.nvidia.root import (
    CAPS_MAJOR,
    COMMON_DEVICES,
    DRIVER_PROGRAMS,
    GPU_MAJOR,
    LIBRARIES,
    LIBRARY_DIRECTORY,
    PROGRAM_DIRECTORY,
    make_device,
)

TOOLKIT_VERSION = "1.20.1"
_IPC_FILES = [
    Path("run/nvidia-persistenced/socket"),
    Path("run/nvidia-fabricmanager/socket"),
    Path("tmp/nvidia-mps"),
]
# What the real program asks NVML about each GPU.
_NVML_CALLS = ("nvmlDeviceGetUUID", "nvmlDeviceGetMinorNumber", "nvmlDeviceGetPciInfo_v3")
_READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")
_IPC = ("nosuid", "nodev", "rbind", "rprivate", "noexec")

Json = dict[str, Any]


def _parser() -> Parser:
    parser = Parser(prog="nvidia-ctk")
    parser.add_argument("--version", "-v", action="store_true")
    parser.add_argument("--debug", "-d", "--quiet", action="store_true")
    groups = parser.add_subparsers(dest="group")
    system = groups.add_parser("system").add_subparsers(dest="verb", required=True)
    create = system.add_parser("create-device-nodes")
    create.add_argument("--root", "--driver-root", type=Path, default=Path("/"))
    create.add_argument("--dev-root", type=Path)
    create.add_argument("--control-devices", action="store_true")
    create.add_argument("--load-kernel-modules", action="store_true")
    cdi = groups.add_parser("cdi").add_subparsers(dest="verb", required=True)
    generate = cdi.add_parser("generate")
    generate.add_argument("--output")
    generate.add_argument("--format", choices=["json", "yaml"], default="yaml")
    generate.add_argument("--mode", choices=["auto", "nvml", "management"], default="auto")
    generate.add_argument("--driver-root", type=Path, default=Path("/"))
    generate.add_argument("--dev-root", type=Path)
    generate.add_argument("--device-name-strategy", action="append", choices=["index", "uuid", "type-index"])
    generate.add_argument("--vendor", default="nvidia.com")
    generate.add_argument("--class", dest="device_class", default="gpu")
    generate.add_argument("--nvidia-cdi-hook-path")
    generate.add_argument("--ldconfig-path")
    generate.add_argument("--no-all-device", action="store_true")
    for repeatable in ("--disable-hook", "--feature-flag", "--device-id", "--library-search-path"):
        generate.add_argument(repeatable, action="extend", type=lambda text: text.split(","), default=[])
    transform = cdi.add_parser("transform").add_subparsers(required=True).add_parser("root")
    transform.add_argument("--from", dest="old", type=Path, required=True)
    transform.add_argument("--to", dest="new", type=Path, required=True)
    return parser


_PARSER = _parser()


def main(invocation: Invocation) -> str:
    options = _PARSER.parse_args(invocation.args)
    if options.version:
        return f"NVIDIA Container Toolkit CLI version {TOOLKIT_VERSION}\ncommit: simulated\n"
    if options.group is None:
        return _PARSER.format_help()
    if options.group == "system":
        return _create_device_nodes(invocation, options)
    if options.verb == "transform":
        return _transform_root(invocation.read_input(), options.old, options.new)
    spec = _Generator(invocation, options).spec()
    as_json = options.format == "json" or (options.output or "").endswith(".json")
    text = json.dumps(spec) + "\n" if as_json else yaml.safe_dump(spec, sort_keys=False)
    invocation.warn(f'level=info msg="Generated CDI spec with version {spec["cdiVersion"]}"')
    if not options.output:
        return text
    with invocation.caller.permissions():
        output = invocation.caller.path(options.output)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text)
    return ""


def _create_device_nodes(invocation: Invocation, options: argparse.Namespace) -> str:
    directory = invocation.caller.path((options.dev_root or options.root) / "dev")
    for name, numbers in COMMON_DEVICES.items() if options.control_devices else ():
        try:
            with invocation.caller.permissions():
                if not (directory / name).exists():
                    make_device(directory / name, *numbers)
        except OSError as error:
            raise Failure(f'level=error msg="failed to create device node {name}: {error}"') from error
    return ""


@dataclass(frozen=True)
class _Device:
    """A GPU, or one of its MIG devices."""

    gpu: Gpu
    mig: MigDevice | None = None

    def name(self, strategy: str) -> str:
        index = f"{self.gpu.spec.index}:{self.mig.index}" if self.mig else str(self.gpu.spec.index)
        typed = f"{'mig' if self.mig else 'gpu'}{index}"
        return {"index": index, "uuid": (self.mig or self.gpu).uuid, "type-index": typed}[strategy]

    @property
    def nodes(self) -> dict[str, tuple[int, int]]:
        minors = capabilities.minors_of(self.gpu.spec, self.mig) if self.mig else ()
        caps = {capabilities.node_name(minor): (CAPS_MAJOR, minor) for minor in minors}
        return {self.gpu.spec.device_node: (GPU_MAJOR, self.gpu.spec.minor), **caps}


class _Generator:
    """Like the real one, it lists only the files that it finds, and merely warns about the rest."""

    def __init__(self, invocation: Invocation, options: argparse.Namespace) -> None:
        self._invocation = invocation
        self._options = options
        self._root: Path = options.driver_root
        self._version = invocation.driver.spec.release.version
        self._hook_path: str = options.nvidia_cdi_hook_path or self._find_hook()

    def spec(self) -> Json:
        common, chosen = self._common_edits(), self._devices()
        strategies = self._options.device_name_strategy or ["index", "uuid"]
        devices = [
            {"name": device.name(strategy), "containerEdits": self._device_edits([device])}
            for device in ([] if self._options.mode == "management" else chosen)
            for strategy in strategies
        ]
        if not self._options.no_all_device:
            devices.append({"name": "all", "containerEdits": self._device_edits(chosen)})
        kind = f"{self._options.vendor}/{self._options.device_class}"
        edits: list[Any] = [common, *(device["containerEdits"] for device in devices)]
        version = "0.7.0" if sum(map(self._add_groups, edits)) else "0.5.0"
        return {"cdiVersion": version, "kind": kind, "devices": devices, "containerEdits": common}

    def _add_groups(self, edits: Json) -> bool:
        """A container joins the group of a node that not everybody may open, which takes CDI 0.7.0."""
        paths = (node.get("hostPath", node["path"]) for node in edits.get("deviceNodes", []))
        nodes = (self._invocation.caller.path(path).stat() for path in paths)
        groups = {node.st_gid for node in nodes if node.st_gid and not node.st_mode & stat.S_IWOTH}
        if groups and "no-additional-gids-for-device-nodes" not in self._options.feature_flag:
            edits["additionalGids"] = sorted(groups)
        return "additionalGids" in edits

    def _devices(self) -> list[_Device]:
        """A GPU with MIG on is listed only if it is named. The first that does not answer ends the run."""
        driver = self._invocation.driver
        gpus = driver.visible_gpus(self._invocation.request)
        whole = [_Device(gpu) for gpu in gpus]
        parts = [_Device(gpu, device) for gpu in gpus for device in gpu.mig.devices]
        devices = [device for device in whole if not device.gpu.mig.enabled] + parts
        if (wanted := self._options.device_id) and "all" not in wanted:
            known = {device.name(way): device for device in whole + parts for way in ("index", "uuid")}
            if unknown := set(wanted) - known.keys():
                raise Failure(f'level=error msg="failed to generate CDI spec: no device {min(unknown)}"')
            devices = list(dict.fromkeys(known[name] for name in wanted))
            gpus = [device.gpu for device in devices]
        for gpu in gpus:
            if gpu.hung:
                raise NotYet
            if gpu.health.lost or any(driver.failing_calls.get((call, gpu)) for call in _NVML_CALLS):
                stamp = f'time="{datetime.now(UTC).isoformat()}"'
                self._invocation.warn(f'{stamp} level=info msg="Using libnvidia-ml.so.{self._version}"')
                raise Failure(f'{stamp} level=error msg="failed to generate CDI spec: GPU is lost"')
        return devices

    def _device_edits(self, devices: list[_Device]) -> Json:
        nodes = self._device_nodes({name: pair for device in devices for name, pair in device.nodes.items()})
        ids = [word for device in devices if not device.mig for word in ("--gpu-id", device.gpu.uuid)]
        hooks = self._hook("apply-cuda-memory-limits", "--driver-root", str(self._root), *ids) if ids else []
        return {key: value for key, value in {"deviceNodes": nodes, "hooks": hooks}.items() if value}

    def _common_edits(self) -> Json:
        libraries = [LIBRARY_DIRECTORY / f"{library}.{self._version}" for library in LIBRARIES]
        if not self._invocation.caller.exists(self._root / libraries[0]):
            raise Failure(
                f'level=error msg="failed to generate CDI spec: no {libraries[0].name} in {self._root}"'
            )
        files = [*libraries, *(PROGRAM_DIRECTORY / name for name in DRIVER_PROGRAMS), wire.SOCKET.parent]
        ldconfig = ["--ldconfig-path", self._options.ldconfig_path] if self._options.ldconfig_path else []
        return {
            "env": [f"NVIDIA_CTK_LIBCUDA_DIR=/{LIBRARY_DIRECTORY}", "NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": self._device_nodes(COMMON_DEVICES),
            "hooks": [
                *self._hook("create-symlinks", "--link", f"libcuda.so.1::/{LIBRARY_DIRECTORY}/libcuda.so"),
                *self._hook("enable-cuda-compat", f"--host-driver-version={self._version}"),
                *self._hook("update-ldcache", *ldconfig, "--folder", f"/{LIBRARY_DIRECTORY}"),
                *self._hook("disable-device-node-modification"),
            ],
            "mounts": self._mounts(files, _READ_ONLY) + self._ipc_mounts(),
        }

    def _ipc_mounts(self) -> list[Json]:
        if "disable-ipc-discoverer" in self._options.feature_flag:
            return []
        return self._mounts(_IPC_FILES, _IPC)

    def _mounts(self, files: list[Path], options: tuple[str, ...]) -> list[Json]:
        return [
            {"hostPath": str(self._root / file), "containerPath": f"/{file}", "options": list(options)}
            for file in files
            if self._invocation.caller.exists(self._root / file)
        ]

    def _device_nodes(self, devices: dict[str, tuple[int, int]]) -> list[Json]:
        nodes = []
        for name, (major, minor) in devices.items():
            path, host_path = f"/dev/{name}", str((self._options.dev_root or self._root) / "dev" / name)
            if not self._invocation.caller.exists(host_path):
                self._invocation.warn(f'level=warning msg="Could not locate {path}"')
                continue
            mode = capabilities.ALL_READ if major == CAPS_MAJOR else 0o666
            node = {"path": path, "major": major, "minor": minor, "fileMode": mode, "permissions": "rwm"}
            node = {key: value for key, value in node.items() if value}  # Go leaves out a minor of 0.
            nodes.append(node if host_path == path else node | {"hostPath": host_path})
        return nodes

    def _hook(self, name: str, *args: str) -> list[Json]:
        if {name, "all"} & set(self._options.disable_hook):
            return []
        hook = {
            "hookName": "createRuntime" if name == "apply-cuda-memory-limits" else "createContainer",
            "path": self._hook_path,
            "args": ["nvidia-cdi-hook", name, *args],
            "env": ["NVIDIA_CTK_DEBUG=false"],
        }
        return [hook]

    def _find_hook(self) -> str:
        directories = self._invocation.request.environment.get("PATH", "").split(":")
        paths = (f"{directory}/nvidia-cdi-hook" for directory in directories if directory)
        return next(filter(self._invocation.caller.exists, paths), "/usr/bin/nvidia-cdi-hook")


def _transform_root(text: str, old: Path, new: Path) -> str:
    def moved(path: str) -> str:
        return str(new / Path(path).relative_to(old)) if Path(path).is_relative_to(old) else path

    try:
        spec = yaml.safe_load(text)
        for part in (spec, *spec["devices"]):
            edits = part.get("containerEdits", {})
            for entry in (*edits.get("mounts", []), *edits.get("deviceNodes", [])):
                entry["hostPath"] = moved(entry.get("hostPath") or entry["path"])
            for hook in edits.get("hooks", []):
                hook["path"] = moved(hook["path"])
                if hook["hookName"] == "createRuntime":
                    hook["args"] = [moved(word) for word in hook["args"]]
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise Failure(f'level=error msg="failed to load CDI specification: {error}"') from error
    return yaml.safe_dump(spec, sort_keys=False)
