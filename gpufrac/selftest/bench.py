"""What a trial on one GPU is built from: scratch cgroups, probes in them, and a private MPS daemon.

Everything belongs to a `Bench`, and leaving that ends the processes, clears the limits and removes the rest.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from dra_driver.errors import GpufracError
from dra_driver.repeating import poll
from gpufrac.selftest import probe
from gpufrac.selftest.interruption import pause
from kubelet_plugin.devices.discovery import Gpu, Hardware, scratch_cgroup
from kubelet_plugin.host import cgroups
from kubelet_plugin.host.driver import DriverRoot
from kubelet_plugin.host.mps_protocol import PROGRAM
from kubelet_plugin.host.nvml import UNLIMITED, Limits, NvmlError
from kubelet_plugin.host.stale_limits import lift_inherited_limit
from kubelet_plugin.mps.control import Control, control_for
from kubelet_plugin.mps.layout import Layout

_ANSWER_SECONDS = 60
_POLL_SECONDS = 0.02
_QUIT_SECONDS = 5


class NoAnswerError(GpufracError):
    pass


class DaemonExitedError(GpufracError):
    pass


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    gpu: Gpu
    stop: threading.Event
    # False where none can be made, as in most containers. Only trials that set no limit run there.
    has_cgroups: bool = True


@dataclass(frozen=True)
class Answer:
    """What a program of the driver's did."""

    # None after a hang.
    status: int | None
    output: str
    errors: str


@dataclass(frozen=True)
class Daemon:
    process: subprocess.Popen[bytes]
    # It holds the daemon and its servers, and nothing else.
    cgroup: Path


class Probe:
    def __init__(self, process: subprocess.Popen[bytes], errors: Path, stop: threading.Event) -> None:
        self.process = process
        self._errors = errors
        self._stop = stop

    def call(self, method: str, *arguments: object, seconds: float = _ANSWER_SECONDS) -> dict[str, Any]:
        """A method of `probe.Cuda`. Raises NoAnswerError if the process hangs or has ended."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")
        output = [self.process.stdout]
        if not poll(
            lambda: select.select(output, [], [], _POLL_SECONDS)[0], seconds, 0, partial(pause, self._stop)
        ):
            raise NoAnswerError(f"no answer in {seconds:g} s")
        pause(self._stop)
        if not (line := self.process.stdout.readline()):
            said = self._errors.read_text(errors="replace").strip().rpartition("\n")[2]
            raise NoAnswerError(f"the process ended with status {self.process.wait()} {said}".strip())
        try:
            reply: dict[str, Any] = json.loads(line)
        except ValueError:
            raise GpufracError(f"the driver wrote to the probe's output: {line[:200]!r}") from None
        return reply

    def state(self, seconds: float = 10) -> int | str:
        """The code of its next CUDA call, or why there was none."""
        try:
            return int(self.call("synchronize", seconds=seconds)["code"])
        except NoAnswerError as error:
            return str(error)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Bench:
    def __init__(self, target: Target) -> None:
        self.root, self.gpu, self.stop = target.hardware.root, target.gpu, target.stop
        self.machine, self.hierarchy = target.hardware.machine, target.hardware.hierarchy
        self.device = target.hardware.device(target.gpu.name)
        self._has_cgroups = target.has_cgroups

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        # $TMPDIR may be too long for MPS's sockets. A pod's root may be read-only, but not its /dev/shm.
        place = next(filter(lambda each: os.access(each, os.W_OK), ("/tmp", "/dev/shm")), None)
        self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory("", "gpufrac-", place)))
        self.mps = Layout(self.directory)
        self.control = control_for(self.machine.mps_protocol, self.root, self.mps)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def cgroup(self, limits: Limits | None = None, *, parent: Path | None = None) -> Path:
        if not self._has_cgroups:  # Joining a plain directory does nothing.
            return Path(tempfile.mkdtemp(dir=self.directory))
        if parent:
            (cgroup := parent / "child").mkdir()
            self._cleanup.callback(cgroup.rmdir)
        else:
            cgroup = self._cleanup.enter_context(scratch_cgroup(self.hierarchy))
        self._cleanup.callback(self._empty, cgroup)
        if limits:
            self.device.set_limits(cgroup, limits)
        elif not parent and not self.gpu.limits_problem:
            lift_inherited_limit(self.device, self.hierarchy, cgroup)
        return cgroup

    def probe(
        self, cgroup: Path, pipe: Path | None = None, environment: Mapping[str, str] | None = None
    ) -> Probe:
        """Without `pipe` it is pointed at no MPS daemon, or it would join one at the default place."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        ours = {
            "CUDA_VISIBLE_DEVICES": self.gpu.uuid,
            "CUDA_MPS_PIPE_DIRECTORY": str(pipe or self.directory / "none"),
        }
        # By its full path: the driver root's other libraries, its libc among them, are not for this Python.
        library = self.root.library.with_name(self.root.library.name.replace("libnvidia-ml", "libcuda"))
        command: list[str | Path] = [sys.executable, "-P", "-m", probe.__name__, cgroup, library]
        process, errors = self._start(command, inherited | ours | dict(environment or {}), subprocess.PIPE)
        return Probe(process, errors, self.stop)

    def start_mps(self) -> Daemon:
        """A daemon like the supervisor's, that knows only this GPU. Returns once it answers."""
        self.mps.remove_stale_sockets()
        return self.launch_mps(self.control)

    def launch_mps(self, control: Control, *, every_gpu: bool = False) -> Daemon:
        """Among whatever is in the pipe directory. Raises DaemonExitedError if it does not start."""
        self.mps.make_pipe_directory()
        self.mps.logs.mkdir(exist_ok=True)
        self.mps.offer_gpus([] if every_gpu else [self.gpu.uuid])
        visible = {} if every_gpu else {"CUDA_VISIBLE_DEVICES": self.gpu.uuid}
        environment = self.root.environment(control.environment() | visible)
        cgroup = self.cgroup()
        daemon, errors = self._start(control.daemon_command(), environment, None)
        if not self._has_cgroups:
            self._cleanup.callback(_end_with_its_servers, control, daemon)
        with suppress(ProcessLookupError):
            (cgroup / "cgroup.procs").write_text(str(daemon.pid))

        def answers() -> bool:
            if daemon.poll() is not None:
                said = errors.read_text(errors="replace")[-300:]
                raise DaemonExitedError(f"the MPS daemon exited with status {daemon.returncode}: {said}")
            with suppress(GpufracError):
                control.servers()
                return True
            return False

        if not self.wait(answers, _ANSWER_SECONDS):
            raise GpufracError(f"the MPS daemon did not answer in {_ANSWER_SECONDS} s")
        return Daemon(daemon, cgroup)

    def mps_command(self, line: str, pipe: Path | None = None) -> tuple[int | None, str]:
        """The exit status, None after a hang, and what it printed."""
        chosen = {"CUDA_MPS_PIPE_DIRECTORY": str(pipe or self.mps.pipe)}
        answer = ask(self.root, PROGRAM, line, self.control.environment() | chosen)
        pause(self.stop)
        return answer.status, (answer.output + answer.errors).strip()[:1000]

    def hold_open(self, directory: Path) -> os.stat_result:
        """As a container's mount would, or a new directory could get the same number."""
        self._cleanup.callback(os.close, held := os.open(directory, os.O_PATH))
        return os.fstat(held)

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        return bool(poll(condition, seconds, _POLL_SECONDS, partial(pause, self.stop)))

    def _start(
        self, command: Sequence[str | Path], environment: Mapping[str, str], stdout: int | None
    ) -> tuple[subprocess.Popen[bytes], Path]:
        with tempfile.NamedTemporaryFile(dir=self.directory, delete=False) as errors:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=stdout or errors,
                stderr=errors,
                bufsize=0,
                env=environment,
                # Out of reach of the terminal's Ctrl-C, so that everything ends in order.
                start_new_session=True,
            )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process, Path(errors.name)

    def _empty(self, cgroup: Path) -> None:
        cgroups.kill(cgroup)
        poll(lambda: not cgroups.is_populated(cgroup), _ANSWER_SECONDS, _POLL_SECONDS)
        # A limit may outlive its cgroup.
        with suppress(NvmlError):
            self.device.set_limits(cgroup, UNLIMITED)


def ask(
    root: DriverRoot, program: str, line: str, environment: Mapping[str, str] | None = None, **options: Any
) -> Answer:
    """Runs a program of the driver's with the words of `line`. `options` are for `subprocess.run`."""
    try:
        done = subprocess.run(
            [root.require(program), *line.split()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=root.environment(environment),
            timeout=20,
            **options,
        )
    except subprocess.TimeoutExpired:
        return Answer(None, "", "")
    return Answer(done.returncode, done.stdout, done.stderr)


def _end_with_its_servers(control: Control, daemon: subprocess.Popen[bytes]) -> None:
    """Where no cgroup holds them. A server may have left the daemon's group, so the daemon is asked first."""
    if daemon.poll() is None:
        with suppress(GpufracError):
            control.quit()
        with suppress(subprocess.TimeoutExpired):
            daemon.wait(_QUIT_SECONDS)
    if daemon.poll() is None:
        os.killpg(daemon.pid, signal.SIGKILL)
