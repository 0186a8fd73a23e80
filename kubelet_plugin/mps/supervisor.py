"""Keeps the node's MPS daemon running, and gives each new one the namespaces of the claims in use.

It is a process of its own, apart from the plugin, so that upgrading the plugin never touches a client.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dra_driver.errors import GpufracError
from kubelet_plugin.host.driver import DriverReplacedError, DriverRoot
from kubelet_plugin.host.files import try_to_lock, write_atomically
from kubelet_plugin.host.mps_protocol import detect_protocol
from kubelet_plugin.host.nvml import Nvml
from kubelet_plugin.host.startup import hold_gpus, wait_for_driver
from kubelet_plugin.mps import logs, selinux
from kubelet_plugin.mps.control import Control, LegacyControl, control_for
from kubelet_plugin.mps.layout import Layout

log = logging.getLogger(__name__)

_START_SECONDS = 20
_QUIT_SECONDS = 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
# A daemon that lived this long starts the back-off afresh.
_STEADY_SECONDS = 60
_CHECK_SECONDS = 10
_CHECKS_MISSED = 3
_SHARED_MEMORY = Path("/dev/shm")


def supervise(
    driver_root: Path | None, state_dir: Path, stop: threading.Event, dev_root: Path | None = None
) -> None:
    layout = Layout.under(state_dir)
    layout.directory.mkdir(parents=True, exist_ok=True)
    with (layout.directory / "supervisor.lock").open("a") as lock:
        if not try_to_lock(lock.fileno()):
            raise GpufracError("another `gpufrac mps` runs on this node: stop that one first")
        write_atomically(layout.failure, b"its supervisor is waiting for the NVIDIA driver")
        try:
            # NVML stays open from here on, which keeps the driver and its limits while the plugin restarts.
            if driver := wait_for_driver(driver_root, None, stop, dev_root=dev_root):
                hold_gpus(*driver)
                threading.Thread(target=_hold_late_gpus, args=(*driver, stop), daemon=True).start()
                _keep_running(driver[0], layout, stop)
        finally:
            layout.failure.unlink(missing_ok=True)
            layout.configuration.unlink(missing_ok=True)


def _hold_late_gpus(root: DriverRoot, nvml: Nvml, stop: threading.Event) -> None:
    """A GPU may answer, and a device file appear, only after the supervisor has started."""
    while not stop.wait(_CHECK_SECONDS):
        with suppress(GpufracError):
            hold_gpus(root, nvml)


def _keep_running(root: DriverRoot, layout: Layout, stop: threading.Event) -> None:
    pause = _FIRST_PAUSE
    while not stop.is_set():
        started = time.monotonic()
        try:
            _run_daemon(root, control_for(detect_protocol(root), root, layout), layout, stop)
        except GpufracError as error:
            if not root.is_current():
                raise DriverReplacedError() from error
            if time.monotonic() - started > _STEADY_SECONDS:
                pause = _FIRST_PAUSE
            log.error("%s; starting it again in %g s", error, pause)
            write_atomically(layout.failure, str(error).encode())
            stop.wait(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)


def _run_daemon(root: DriverRoot, control: Control, layout: Layout, stop: threading.Event) -> None:
    """Returns when asked to stop, and raises GpufracError when the daemon fails."""
    layout.make_pipe_directory()
    layout.logs.mkdir(exist_ok=True)
    logs.cap_files(layout.logs)
    if (layout.pipe / "control").exists():
        with suppress(GpufracError):  # A legacy daemon outlives a supervisor that is killed.
            control.quit()
    layout.remove_stale_sockets()
    is_legacy = isinstance(control, LegacyControl)
    _open_to_containers(layout, with_shared_memory=is_legacy)
    with _Daemon(root, control) as daemon:
        _wait_until_it_answers(daemon, control, stop)
        with layout.locked():
            for access in layout.wanted():
                try:
                    control.ensure(access)
                except GpufracError as error:
                    log.error("cannot restore MPS namespace %s: %s", access.directory, error)
        with _announcing(layout.ready_socket, daemon, protocol=2 if is_legacy else 3):
            layout.failure.unlink(missing_ok=True)
            log.info("the MPS daemon is ready", extra={"pid": daemon.pid})
            _watch(daemon, control, root, layout, stop)


def _open_to_containers(layout: Layout, *, with_shared_memory: bool) -> None:
    with suppress(OSError):  # Legacy clients of every user share it, and a kubelet makes it root's alone.
        if _SHARED_MEMORY.stat().st_mode & 0o7777 == 0o755:
            _SHARED_MEMORY.chmod(0o1777)
    if selinux.is_enabled():
        selinux.label_for_containers(layout.pipe)
        if with_shared_memory and has_own_shared_memory(Path("/proc/self/mountinfo").read_text()):
            selinux.label_for_containers(_SHARED_MEMORY)


def has_own_shared_memory(mountinfo: str) -> bool:
    """Whether /dev/shm is a directory that was mounted for MPS. The host's own must keep its label."""
    mounts = (line.split() for line in mountinfo.splitlines())
    roots = [fields[3] for fields in mounts if fields[4] == str(_SHARED_MEMORY)]
    return bool(roots) and roots[-1] != "/"


class _Daemon:
    """Its stdin is our pipe, which must stay open: a v3 daemon exits when its input ends."""

    def __init__(self, root: DriverRoot, control: Control) -> None:
        self._control = control
        command = control.daemon_command()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=root.environment(control.environment()),
                start_new_session=True,
            )
        except OSError as error:
            raise GpufracError(f"cannot run {command[0]}: {error.strerror}") from error
        self.pid = self._process.pid
        self._last_line = ""
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def __enter__(self) -> "_Daemon":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        assert self._process.stdin is not None
        deadline = time.monotonic() + _QUIT_SECONDS
        if failure is None:
            with suppress(GpufracError):
                self._control.quit()
        self._process.stdin.close()
        if failure is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(deadline - time.monotonic())
        # The whole group, since servers that outlive their daemon would keep the GPUs.
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # It can be stuck in a call into a faulty GPU.
            self._process.wait(_QUIT_SECONDS)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def require_alive(self) -> None:
        if (status := self._process.poll()) is None:
            return
        self._relay.join(0.2)
        if status < 0:
            raise GpufracError(f"the MPS daemon was ended by signal {-status}")
        raise GpufracError(f"the MPS daemon exited with status {status}: {self._last_line or 'no message'}")

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                text = line.decode(errors="replace").strip()
                if logs.is_routine(text):
                    log.debug("daemon: %s", text)
                else:
                    self._last_line = text
                    log.info("daemon: %s", text)


def _wait_until_it_answers(daemon: _Daemon, control: Control, stop: threading.Event) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not stop.wait(0.05):
        daemon.require_alive()
        try:
            control.servers()
        except GpufracError as error:
            if time.monotonic() > deadline:
                raise GpufracError(f"the MPS daemon did not become ready: {error}") from error
        else:
            return


@contextmanager
def _announcing(path: Path, daemon: _Daemon, protocol: int) -> Iterator[None]:
    """On a thread of its own: a slow command must not make a daemon that is well look dead."""
    answer = json.dumps({"generation": uuid.uuid4().hex, "protocol": protocol}).encode()

    def announce() -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with suppress(OSError), connection:
                connection.sendall(answer if daemon.is_alive() else b"")

    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(128)
        threading.Thread(target=announce, daemon=True).start()
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            listener.shutdown(socket.SHUT_RDWR)


def _watch(
    daemon: _Daemon, control: Control, root: DriverRoot, layout: Layout, stop: threading.Event
) -> None:
    next_check, missed = time.monotonic() + _CHECK_SECONDS, 0
    while not stop.wait(0.25):
        daemon.require_alive()
        if time.monotonic() < next_check:
            continue
        logs.cap_files(layout.logs)
        if not layout.ready_socket.exists():
            raise GpufracError("the supervisor's socket was removed")
        if root.is_current():
            try:
                control.servers()
                missed = 0
            except GpufracError as error:
                if (missed := missed + 1) == _CHECKS_MISSED:
                    raise GpufracError(f"the MPS daemon stopped answering: {error}") from error
        # A package upgrade replaces the files, and leaves the loaded driver and its clients running.
        elif not layout.node_has_claims():
            raise GpufracError("the NVIDIA driver's files are gone")
        next_check = time.monotonic() + _CHECK_SECONDS
