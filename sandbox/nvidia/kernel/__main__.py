"""Starts the kernel process of a driver root, and routes each request to the part that answers it."""

import fcntl
import logging
import os
import resource
import signal
import sys
from functools import partial
from pathlib import Path

from sandbox.nvidia import wire
from sandbox.nvidia.kernel import controls, cuda, nvml
from sandbox.nvidia.kernel.loop import Loop, Request
from sandbox.nvidia.kernel.programs import cdi_hook, ctk, mps_control, smi
from sandbox.nvidia.kernel.programs.invocation import Program, run
from sandbox.nvidia.kernel.state import Driver
from sandbox.nvidia.root import SPEC_FILE
from sandbox.nvidia.spec import DriverSpec

_PROGRAMS: dict[str, Program] = {
    "nvidia-cdi-hook": cdi_hook.main,
    "nvidia-ctk": ctk.main,
    "nvidia-cuda-mps-control": mps_control.main,
    "nvidia-cuda-mps-server": mps_control.serve,
    "nvidia-smi": smi.main,
}


def _route(driver: Driver, request: Request) -> bytes | None:
    if request.verb.startswith("nvml"):
        return nvml.answer(driver, request)
    if request.verb.startswith("cu"):
        return cuda.answer(driver, request)
    if request.verb == "control":
        return controls.answer(driver, request)
    if request.verb == "ping":
        return b""
    if request.verb == "daemon-input":
        mps_control.take_daemon_input(driver, request)
    else:
        run(_PROGRAMS, driver, request)
    return None


def main(root: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        spec = DriverSpec.from_json((root / SPEC_FILE).read_text())
        fcntl.flock(os.open(root / wire.SOCKET.parent, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        sys.exit(f"{root} is not a simulated driver root; install one there first")
    except BlockingIOError:
        sys.exit(f"{root} already has a kernel process; stop that one first")
    # Every CUDA process and MPS namespace holds a descriptor here.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    loop = Loop()
    driver = Driver(spec, loop, root)
    driver.capability_files.boot(driver.mig_layouts)
    (root / wire.SOCKET).unlink(missing_ok=True)
    loop.listen(root / wire.SOCKET)
    firmware = root / wire.FIRMWARE.format(spec.release.version)
    firmware.parent.mkdir(parents=True, exist_ok=True)
    firmware.unlink(missing_ok=True)
    firmware.hardlink_to(root / wire.SOCKET)
    logging.info("driver %s is loaded with %d GPUs", spec.release.version, len(spec.gpus))
    loop.run(partial(_route, driver))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
