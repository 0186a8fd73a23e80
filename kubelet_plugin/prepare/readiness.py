"""Whether a claim on each GPU could be prepared, and its container started, right now.

A GPU that fails a check is withheld, since a pod that is placed on it would wait in ContainerCreating.
"""

import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.errors import GpufracError
from kubelet_plugin.devices.discovery import Gpu, Hardware
from kubelet_plugin.hook.program import check_hook, install_hook
from kubelet_plugin.host.driver import ProgramRefusedError
from kubelet_plugin.host.nvml import NvmlError
from kubelet_plugin.host.toolkit import create_control_files
from kubelet_plugin.prepare.cdi import CdiStore, missing_device_file, no_device_file
from kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

# The reasons that `check_cuda` gives.
NO_CUDA = (WithheldReason.DEVICE_FILES, WithheldReason.FABRIC)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0

Check = Callable[[Gpu], Withheld | None]


def check_cuda(settings: Settings, hardware: Hardware, gpu: Gpu) -> Withheld | None:
    """Why no CUDA program would start on it."""
    if missing := missing_device_file(hardware.root, gpu):
        return Withheld(WithheldReason.DEVICE_FILES, no_device_file(missing))
    with suppress(NvmlError):  # A GPU that cannot say is left to its health checks.
        if settings.wait_for_fabric and hardware.device(gpu.name).awaits_fabric():
            return Withheld(
                WithheldReason.FABRIC,
                "it has not joined the NVLink fabric, so CUDA would not start: "
                "see that nvidia-fabricmanager runs on the node",
            )
    return None


def check_toolkit(cdi: CdiStore, gpus: Sequence[Gpu]) -> dict[str, Withheld]:
    """Those for which there is no usable CDI spec, by name."""
    try:
        if gpus:
            cdi.verify(gpus)
    except (GpufracError, OSError) as error:
        if isinstance(error, ProgramRefusedError) and len(gpus) > 1:  # It may have stumbled over just one.
            return {name: why for gpu in gpus for name, why in check_toolkit(cdi, [gpu]).items()}
        return {gpu.name: Withheld(WithheldReason.TOOLKIT, str(error)) for gpu in gpus}
    return {}


def rehearse(settings: Settings, hardware: Hardware) -> Withheld | None:
    """Why no GPU would pass `Readiness.check`, tried apart from the files of one that owns the node."""
    try:
        settings.hook_program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=settings.hook_program.parent) as name:
            apart = replace(settings, hook_dir=Path(name), cdi_dir=Path(name), state_dir=Path(name))
            with suppress(FileNotFoundError):
                shutil.copy(settings.toolkit_file, apart.toolkit_file)
            readiness = Readiness(apart, hardware, CdiStore(apart, hardware.root), set, lambda: None)
            readiness.check()
    except OSError as error:
        return Withheld(WithheldReason.HOOK, f"cannot write beside {settings.hook_program}: {error.strerror}")
    verdicts = list(map(readiness.why_not_ready, hardware.machine.gpus))
    return verdicts[0] if verdicts and all(verdicts) else None


class Readiness:
    def __init__(
        self,
        settings: Settings,
        hardware: Hardware,
        cdi: CdiStore,
        silent: Callable[[], Collection[str]],
        changed: Callable[[], None],
    ) -> None:
        """`silent` names the GPUs that do not answer, which would fail the toolkit for all the others."""
        # By name, for every GPU that has been checked: None if it is ready.
        self._verdicts: Mapping[str, Withheld | None] = {}
        self.more_checks: list[Check] = []
        self._settings = settings
        self._hardware = hardware
        self._cdi = cdi
        self._silent = silent
        self._changed = changed
        self._due = threading.Event()
        self._hook_runs = False

    def why_not_ready(self, gpu: str) -> Withheld | None:
        return self._verdicts.get(gpu, Withheld(WithheldReason.RECONFIGURING, "it is being checked"))

    def without_cuda(self) -> set[str]:
        """The GPUs on which no CUDA program would start, in a container or out of one."""
        return {gpu for gpu, why in self._verdicts.items() if why and why.reason in NO_CUDA}

    def check_soon(self) -> None:
        self._due.set()

    @contextmanager
    def checking_on_failure(self) -> Iterator[None]:
        """A prepare or a container's start that fails is the first sign of much that can go wrong."""
        try:
            yield
        except GpufracError:
            self.check_soon()
            raise

    def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            is_ready = not any(self._verdicts.values())
            self._due.wait(_LONGEST_PAUSE if is_ready else pause)
            self._due.clear()
            pause = _FIRST_PAUSE if is_ready else min(2 * pause, _LONGEST_PAUSE)
            self.check()
            time.sleep(_FIRST_PAUSE)  # However many containers fail.

    def check(self, *, read_only: bool = False) -> None:
        """With `read_only` it makes no device file, and neither installs nor checks the hook."""
        gpus, silent = self._hardware.machine.gpus, self._silent()
        answering = [gpu for name, gpu in gpus.items() if name not in silent]
        hook = None
        if not read_only:
            self._create_missing_files(answering)
            hook = self._check_hook()
        verdicts = {gpu.name: hook or self._check_gpu(gpu) for gpu in answering}
        verdicts |= check_toolkit(self._cdi, [gpu for gpu in answering if not verdicts[gpu.name]])
        verdicts = dict.fromkeys(gpus) | verdicts
        if verdicts != self._verdicts:
            self._verdicts = verdicts
            self._changed()

    def _check_gpu(self, gpu: Gpu) -> Withheld | None:
        others = (check(gpu) for check in self.more_checks)
        return check_cuda(self._settings, self._hardware, gpu) or next(filter(None, others), None)

    def _check_hook(self) -> Withheld | None:
        try:
            install_hook(self._settings.hook_program)
            check_hook(self._settings.hook_program, run=not self._hook_runs)
        except (GpufracError, OSError) as error:
            self._hook_runs = False
            return Withheld(WithheldReason.HOOK, str(error))
        self._hook_runs = True
        return None

    def _create_missing_files(self, gpus: Sequence[Gpu]) -> None:
        root = self._hardware.root
        if not (root.dev_root / "dev/nvidia-uvm").exists() and gpus:
            try:
                create_control_files(self._settings, root)
            except GpufracError as error:
                log.debug("cannot create the driver's control files: %s", error)
