"""The container runtime's configuration: whether it applies CDI, and whether it is a way around claims."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dra_driver.errors import GpufracError
from dra_driver.wording import some
from gpufrac.doctor.findings import Finding, Unreadable, failed, passed, skipped, warned
from gpufrac.doctor.host import Host, Process

ENVIRONMENT_KEY = "accept-nvidia-visible-devices-envvar-when-unprivileged"
MOUNTS_KEY = "accept-nvidia-visible-devices-as-volume-mounts"

_USUAL_CDI_DIRS = ("/etc/cdi", "/var/run/cdi")
_CRI_SECTIONS = ("io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri", "cri")
# Before this, containerd does not read the field in which the kubelet names CDI devices.
_OLDEST_CONTAINERD = (1, 7, 16)
# The GPU Operator's, and the package's.
_TOOLKIT_CONFIGS = (
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
    "/etc/nvidia-container-runtime/config.toml",
)
# k3s runs a containerd of its own and hides its arguments.
_CONTAINERD_CONFIGS = ("/var/lib/rancher/k3s/agent/etc/containerd/config.toml", "/etc/containerd/config.toml")


@dataclass(frozen=True)
class Runtime:
    name: str
    version: tuple[int, ...] | None
    config: str
    # None where the configuration leaves it to the default.
    cdi_enabled: bool | None = None
    cdi_dirs: Sequence[str] = _USUAL_CDI_DIRS
    # Its handlers that run NVIDIA's runtime.
    nvidia_handlers: Sequence[str] = ()


@dataclass(frozen=True)
class ToolkitConfig:
    path: str
    accepts_environment: bool
    accepts_mounts: bool


def read_runtimes(host: Host) -> list[Runtime] | Unreadable:
    """Those that run and serve Kubernetes: Docker's containerd does not."""
    readers = {"containerd": _containerd, "crio": _crio}
    try:
        found = [readers[each.name](host, each) for each in host.processes() if each.name in readers]
    except GpufracError as error:
        return Unreadable(str(error))
    return [each for each in found if each] or Unreadable(
        "no running containerd or CRI-O is visible from here"
    )


def read_toolkit_configs(host: Host) -> list[ToolkitConfig] | Unreadable:
    try:
        return [
            ToolkitConfig(path, config.get(ENVIRONMENT_KEY) is not False, config.get(MOUNTS_KEY) is True)
            for path in _TOOLKIT_CONFIGS
            if (config := host.toml(path)) is not None
        ]
    except GpufracError as error:
        return Unreadable(str(error))


def check_cdi(runtime: Runtime, cdi_dir: Path) -> Finding:
    title = f"{runtime.name} {'.'.join(map(str, runtime.version or ()))}".strip()
    if runtime.name == "containerd" and runtime.version and runtime.version < _OLDEST_CONTAINERD:
        message = f"{title} cannot read the CDI 0.7.0 specs that NVIDIA's toolkit may write."
        return failed("cdi", message, "Upgrade it to 1.7.16 or later.")
    fix = f"Set enable_cdi = true in the CRI section of {runtime.config}, and restart containerd."
    enabled = runtime.cdi_enabled
    if enabled is None and runtime.version is None:
        return skipped("cdi", f"{title} has CDI on by default only from 2.0, and hides its version.", fix)
    if not (runtime.version and runtime.version >= (2,) if enabled is None else enabled):
        return failed("cdi", f"{title} has CDI off, so containers start without their GPUs.", fix)
    if _without_var(cdi_dir) not in map(_without_var, runtime.cdi_dirs):
        return failed(
            "cdi",
            f"{title} does not read {cdi_dir}, where the plugin writes its specs.",
            f"Add it to cdi_spec_dirs in {runtime.config}, or give the plugin another --cdi-dir.",
        )
    return passed("cdi", f"{title} is set to apply the CDI specs in {cdi_dir}.")


def check_bypass(
    runtimes: Sequence[Runtime] | Unreadable, configs: Sequence[ToolkitConfig] | Unreadable
) -> Iterator[Finding]:
    if isinstance(runtimes, Unreadable) or isinstance(configs, Unreadable):
        reason = next(each.reason for each in (runtimes, configs) if isinstance(each, Unreadable))
        message = f"Cannot tell whether NVIDIA_VISIBLE_DEVICES gets a pod GPUs without a claim: {reason}."
        yield skipped("bypass", message)
        return
    if not (handlers := some(name for runtime in runtimes for name in runtime.nvidia_handlers)):
        yield passed("bypass", "No runtime handler is NVIDIA's, which acts on NVIDIA_VISIBLE_DEVICES.")
        return
    configs = configs or [ToolkitConfig(_TOOLKIT_CONFIGS[-1], accepts_environment=True, accepts_mounts=False)]
    for config in configs:
        if config.accepts_environment:
            yield failed(
                "bypass",
                f"Under the runtime handler {handlers}, any pod or image that sets "
                "NVIDIA_VISIBLE_DEVICES=all "
                "gets every GPU, with no claim and no limit.",
                f"Set {ENVIRONMENT_KEY} = false in {config.path}. Under the GPU Operator, give its toolkit "
                f"{ENVIRONMENT_KEY.upper().replace('-', '_')}=false.",
            )
        elif config.accepts_mounts:
            yield warned(
                "bypass",
                f"Under the runtime handler {handlers}, a pod that may mount host paths "
                "can take GPUs with no claim.",
                f"Forbid hostPath volumes with Pod Security, or set {MOUNTS_KEY} = false in {config.path}.",
            )
        else:
            yield passed("bypass", f"{config.path} ignores NVIDIA_VISIBLE_DEVICES in unprivileged pods.")


def _containerd(host: Host, process: Process) -> Runtime | None:
    usual = next((each for each in _CONTAINERD_CONFIGS if host.path(each).exists()), _CONTAINERD_CONFIGS[-1])
    path = Path(process.option("--config", "-config", "-c") or usual)
    main = host.toml(path) or {}
    if any(name in main.get("disabled_plugins", []) for name in _CRI_SECTIONS):
        return None
    version = _version(process)
    imports = main.get("imports", ["conf.d/*.toml"] if version and version >= (2, 2) else [])
    imported = (host.toml(each) or {} for pattern in imports for each in host.glob(path.parent / pattern))
    cri: dict[str, Any] = {}
    for config in (main, *imported):
        for section in filter(None, map(config.get("plugins", {}).get, _CRI_SECTIONS)):
            # In containerd 1, an imported section replaces the whole of the earlier one.
            cri = section if version and version < (2,) else _merged(cri, section)
    handlers = cri.get("containerd", {}).get("runtimes", {})
    return Runtime(
        "containerd",
        version,
        str(path),
        cri.get("enable_cdi", True if main.get("version", 0) >= 3 else None),
        cri.get("cdi_spec_dirs", _USUAL_CDI_DIRS),
        [name for name, handler in handlers.items() if "nvidia-container-runtime" in str(handler)],
    )


def _crio(host: Host, process: Process) -> Runtime:
    path = process.option("--config", "-c") or "/etc/crio/crio.conf"
    drop_ins = Path(process.option("--config-dir", "-d") or "/etc/crio/crio.conf.d")
    settings: dict[str, Any] = {}
    for each in (Path(path), *host.glob(drop_ins / "*")):
        settings = _merged(settings, (host.toml(each) or {}).get("crio", {}).get("runtime", {}))
    handlers = [
        name for name, each in settings.get("runtimes", {}).items() if "nvidia-container-runtime" in str(each)
    ]
    return Runtime(
        "CRI-O", _version(process), path, True, settings.get("cdi_spec_dirs", _USUAL_CDI_DIRS), handlers
    )


def _version(process: Process) -> tuple[int, ...] | None:
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", process.version_text())
    return tuple(map(int, match.groups())) if match else None


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    tables = {
        key
        for key in earlier.keys() & later.keys()
        if all(isinstance(each[key], dict) for each in (earlier, later))
    }
    return {**earlier, **later, **{key: _merged(earlier[key], later[key]) for key in tables}}


def _without_var(directory: str | Path) -> Path:
    """/var/run is a link to /run."""
    return Path(re.sub(r"^/var/run\b", "/run", str(directory)))
