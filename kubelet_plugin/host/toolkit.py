"""Runs the NVIDIA Container Toolkit's `nvidia-ctk`, which knows what of the driver a container needs."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.kube import Json
from kubelet_plugin.host.driver import HOST_OF_PID_1, DriverRoot, ProgramRefusedError
from kubelet_plugin.settings import Settings

# It takes limits from the container's environment, so a pod could use it to raise its own.
NVIDIA_LIMITS_HOOK = "apply-cuda-memory-limits"

_OPERATOR_TOOLKIT = Path("/usr/local/nvidia/toolkit")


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


def generate_spec(settings: Settings, root: DriverRoot, uuids: Sequence[str]) -> Json:
    """NVIDIA's CDI spec for these GPUs, or with none for all. One GPU that does not answer fails the run."""
    program, hook = find_toolkit(settings, root)
    command: list[str | Path] = [program]
    driver_root, dev_root, environment = root.path, root.dev_root, {}
    if root.is_mounted_host and program.is_relative_to(root.path):
        # The toolkit would follow an absolute link, such as Debian's alternatives, into this pod's own files.
        command = ["chroot", root.path, root.on_host(str(program))]
        driver_root, dev_root, environment = Path("/"), Path("/"), {"LD_LIBRARY_PATH": ""}
    command += ["cdi", "generate", "--mode=nvml", "--format=json", "--device-name-strategy=uuid"]
    command += [f"--driver-root={driver_root}", f"--dev-root={dev_root}", f"--nvidia-cdi-hook-path={hook}"]
    command += [f"--disable-hook={NVIDIA_LIMITS_HOOK}"]
    try:
        output = root.run([*command, *(f"--device-id={uuid}" for uuid in uuids)], environment=environment)
    except ProgramRefusedError as error:
        if "not defined: -device-id" not in str(error):
            raise
        output = root.run(command, environment=environment)  # Toolkit 1.18 can only describe every GPU.
    try:
        spec: Json = json.loads(output)
    except ValueError as error:
        raise GpufracError(f"`nvidia-ctk cdi generate` printed no JSON: {output[:80]!r}") from error
    return spec


def create_control_files(settings: Settings, root: DriverRoot) -> None:
    """Loads nvidia-uvm and makes /dev/nvidia-uvm and its like, as the host's first CUDA program would."""
    program, _ = find_toolkit(settings, root)
    dev_root = root.dev_root
    if not os.access(dev_root / "dev", os.W_OK):  # A pod has the host's files read-only.
        dev_root = Path(f"{HOST_OF_PID_1}{root.on_host(str(dev_root))}")
    command: list[str | Path] = [program, "system", "create-device-nodes", f"--root={root.dev_root}"]
    with suppress(ProgramRefusedError):  # It also fails for nvidia-modeset, which CUDA does not need.
        root.run([*command, "--load-kernel-modules"])
    root.run([*command, "--control-devices", f"--dev-root={dev_root}"])
