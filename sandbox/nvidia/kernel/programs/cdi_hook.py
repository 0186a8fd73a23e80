"""`nvidia-cdi-hook`: gives the libraries their loadable names, and applies limits from the environment."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from sandbox.nvidia.kernel import memory
from sandbox.nvidia.kernel.codes import Refused
from sandbox.nvidia.kernel.programs.invocation import Failure, Invocation, Parser
from sandbox.nvidia.kernel.state import find_gpu
from sandbox.nvidia.root import LIBRARIES
from sandbox.nvidia.spec import MIB

# These adjust things that the simulator does not have.
_NOTHING_TO_DO = ("enable-cuda-compat", "disable-device-node-modification", "update-application-profile")

_PARSER = Parser(prog="nvidia-cdi-hook")
_PARSER.add_argument("hook")
_PARSER.add_argument("--driver-root")
_PARSER.add_argument("--ldconfig-path")
for _repeatable in ("--link", "--folder", "--gpu-id"):
    _PARSER.add_argument(_repeatable, action="append", default=[])


@dataclass(frozen=True)
class _Container:
    pid: int
    rootfs: Path
    environment: list[str]


def main(invocation: Invocation) -> str:
    options, _ = _PARSER.parse_known_args(invocation.args)
    if options.hook in _HOOKS:
        container = _read_container(invocation)
        with invocation.caller.permissions():
            _HOOKS[options.hook](invocation, options, container)
    elif options.hook not in _NOTHING_TO_DO:
        invocation.warn(f'level=warning msg="Unsupported CDI hook: {options.hook}"')
    return ""


def _read_container(invocation: Invocation) -> _Container:
    try:
        state = json.loads(invocation.read_input())
        bundle = Path(state["bundle"])
        config = json.loads(invocation.caller.read(bundle / "config.json"))
        rootfs = invocation.caller.path(bundle / config["root"]["path"])
        return _Container(int(state.get("pid", 0)), rootfs, config.get("process", {}).get("env", []))
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"failed to load the container's state: {error!r}") from error


def _link(directory: Path, name: str, target: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / name).unlink(missing_ok=True)
    (directory / name).symlink_to(target)


def _create_symlinks(invocation: Invocation, options: argparse.Namespace, container: _Container) -> None:
    for pair in options.link:
        target, _, link = pair.partition("::")
        if not link:
            raise Failure(f"invalid symlink specification {pair}")
        _link(invocation.caller.path(Path(link).parent, inside=container.rootfs), Path(link).name, target)


def _update_ldcache(invocation: Invocation, options: argparse.Namespace, container: _Container) -> None:
    """Of ldconfig's work, only the links by which programs ask for a library."""
    for folder in options.folder:
        directory = invocation.caller.path(folder, inside=container.rootfs)
        for library in LIBRARIES:
            versioned = f"{library}.{invocation.driver.spec.release.version}"
            if (directory / versioned).exists():
                _link(directory, f"{library}.1", versioned)


def _apply_limits(invocation: Invocation, options: argparse.Namespace, container: _Container) -> None:
    # The first of two variables with one name wins, which is what lets a pod overrule CDI.
    variables = dict(entry.partition("=")[::2] for entry in reversed(container.environment))
    request, limit = variables.get("NVIDIA_GPU_MEMORY_REQUEST"), variables.get("NVIDIA_GPU_MEMORY_LIMIT")
    if request is None or limit is None:
        return
    if not (request.isdecimal() and limit.isdecimal()):
        raise Failure(f"GPU memory request {request!r} and limit {limit!r} must be integers, in MiB")
    driver = invocation.driver
    cgroup = driver.cgroups.of_process(invocation.caller.path(f"/proc/{container.pid}"))
    for name in options.gpu_id:
        gpu = find_gpu(driver.gpus, name)
        if gpu is None:
            raise Failure(f"failed to get a handle for {name}: not found")
        try:
            memory.set_limit(driver, invocation.caller.uid, gpu, cgroup, int(request) * MIB, int(limit) * MIB)
        except Refused as refusal:
            raise Failure(f"failed to set memory limits on {name}: {refusal}") from refusal


_HOOKS = {
    "create-symlinks": _create_symlinks,
    "update-ldcache": _update_ldcache,
    "apply-cuda-memory-limits": _apply_limits,
}
