"""A simulated driver in a temporary directory, for any test that needs GPUs but no cluster.

    with Rig("h100=2", version=615) as rig:
        rig.gpu_alloc("1Gi", cgroup=rig.cgroup())

Leaving the block ends the processes and removes the cgroups and files that the rig made.
"""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from sandbox.nvidia import DriverSpec, install, is_ready, kernel_command, parse_gpus
from sandbox.nvidia.control import Control
from sandbox.nvidia.root import LIBRARY_DIRECTORY, PROGRAM_DIRECTORY
from sandbox.workload import build_gpu_alloc

MIB, GIB = 1 << 20, 1 << 30
NOBODY = 65534
MPS_CONTROL = "nvidia-cuda-mps-control"
CACHE = Path(__file__).parents[2] / "build" / "test-cache"

_MOUNTS = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
CGROUP_MOUNT = next((Path(fields[1]) for fields in _MOUNTS if fields[2] == "cgroup2"), None)

HAS_ROOT = os.geteuid() == 0 and CGROUP_MOUNT is not None and os.access(CGROUP_MOUNT, os.W_OK)
needs_root = pytest.mark.root


def wait_until(condition, seconds=30):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} never came true"
        time.sleep(0.005)
    return value


@cache
def _pynvml_code():
    spec = importlib.util.find_spec("pynvml")
    return spec, spec.loader.get_code("pynvml")


class Rig:
    """`start`, `run` and their relatives take `cgroup`, `env`, and whatever `subprocess.Popen` does."""

    def __init__(self, gpus="h100=2", **options):
        self.spec = DriverSpec(parse_gpus(gpus), **options)
        self.uuids = [gpu.uuid for gpu in self.spec.gpus]

    def __enter__(self):
        with ExitStack() as self._cleanup:
            # Short, since MPS's sockets lie below it, and open, since some tests run as another user.
            self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpu")))
            self.directory.chmod(0o755)
            self.root = self.directory / "driver"
            self.pipe = self.directory / "mps"
            self.control = Control(self.root)
            self.environment = {
                "PATH": f"{self.root / PROGRAM_DIRECTORY}:{self.directory}:{os.defpath}",
                "LD_LIBRARY_PATH": str(self.root / LIBRARY_DIRECTORY),
                "CUDA_MPS_PIPE_DIRECTORY": str(self.pipe),
                "CUDA_MPS_LOG_DIRECTORY": str(self.directory / "log"),
            }
            self._cgroups, self._processes = [], []
            self._cleanup.callback(self._remove_what_was_made)
            install(self.root, self.spec, CACHE)
            shutil.copy(build_gpu_alloc(CACHE), self.directory)
            self.boot()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def boot(self):
        self.kernel = subprocess.Popen(kernel_command(self.root))
        self._processes.append(self.kernel)
        wait_until(lambda: is_ready(self.root) or self.kernel.poll() is not None)
        assert self.kernel.poll() is None, "the kernel process did not start"

    def halt(self):
        self.kernel.kill()
        self.kernel.wait()

    def nvml(self):
        """An initialised copy of pynvml of its own, since the module keeps the first library it loads."""
        spec, code = _pynvml_code()
        module = importlib.util.module_from_spec(spec)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "pynvml", module)
            exec(code, vars(module))
        module.nvmlLib = ctypes.CDLL(str(self.root / LIBRARY_DIRECTORY / "libnvidia-ml.so.1"))
        module.nvmlInit()
        return module

    def cgroup(self, parent=None):
        """A new cgroup, below this process's own unless `parent` is given."""
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        self._cgroups.append(Path(tempfile.mkdtemp(prefix="gpufrac-test-", dir=parent or CGROUP_MOUNT / own)))
        self._cgroups[-1].chmod(0o755)
        return self._cgroups[-1]

    def limited_cgroup(self, soft_mib, hard_mib, gpu=0, parent=None):
        cgroup = self.cgroup(parent)
        limits = ["--soft-limit", soft_mib, "--hard-limit", hard_mib]
        self.output("nvidia-smi", "memory-limits", "--set", "-i", gpu, "-n", cgroup, *limits)
        return cgroup

    def start(self, *command, cgroup=None, env=None, **options):
        """Starts a program of the driver's, or `gpu-alloc`, with pipes for its three streams."""
        if cgroup:
            command = ("sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup, *command)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {name: str(value) for name, value in (self.environment | (env or {})).items()}
        process = subprocess.Popen(list(map(str, command)), env=environment, text=True, **streams | options)
        self._processes.append(process)
        return process

    def run(self, *command, input="", **options):
        process = self.start(*command, **options)
        stdout, stderr = process.communicate(input, timeout=60)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def output(self, *command, **options):
        """What a command that must succeed prints."""
        result = self.run(*command, **options)
        assert result.returncode == 0, result
        return result.stdout

    def gpu_alloc(self, *args, gpus="0", env=None, **options):
        return self.run("gpu-alloc", *args, env={"CUDA_VISIBLE_DEVICES": gpus} | (env or {}), **options)

    def hold(self, *args, gpus="0", env=None, **options):
        """A `gpu-alloc` that has its memory and keeps it."""
        env = {"CUDA_VISIBLE_DEVICES": gpus} | (env or {})
        process = self.start("gpu-alloc", "--hold", *args, env=env, **options)
        assert "holding\n" in iter(process.stdout.readline, ""), process.stderr.read()
        return process

    def cuda(self, **options):
        """A process whose CUDA calls the test makes one at a time."""
        source = Path(__file__).with_name("cuda_client.py")
        return CudaClient(self.start(sys.executable, "-IS", source, **options))

    def start_mps(self, *flags, config=None, **options):
        """A daemon in the foreground on `pipe`, once it answers. With `config`, it speaks protocol 3."""
        if config is not None:
            (self.directory / "mps.toml").write_text(config)
            flags = (*flags, "-p", "3", "-a", self.directory / "mps.toml")
        daemon = self.start(MPS_CONTROL, "-f", *flags, **options)
        wait_until(lambda: daemon.poll() is not None or self.control.state()["mps"])
        assert daemon.poll() is None, daemon.stderr.read()
        return daemon

    def mps(self, command):
        """What a protocol 3 command prints."""
        return self.output(MPS_CONTROL, *command.split()).strip()

    def legacy_mps(self, command):
        return self.output(MPS_CONTROL, input=command).strip()

    def _remove_what_was_made(self):
        for process in reversed(self._processes):
            with process:
                process.kill()
        for cgroup in reversed(self._cgroups):
            if cgroup.exists():
                wait_until(lambda cgroup=cgroup: "populated 0" in (cgroup / "cgroup.events").read_text())
                cgroup.rmdir()


class CudaClient:
    def __init__(self, process):
        self.process = process

    def call(self, function, *args):
        """The return code, then a value for each argument that is "out"."""
        print(function, *args, file=self.process.stdin, flush=True)
        return tuple(map(int, self.process.stdout.readline().split()))

    def open(self, size=0):
        """Makes a context on the first GPU current, and allocates `size` in it."""
        assert self.call("cuInit", 0) == (0,)
        assert self.call("cuCtxCreate_v4", "out", 0, 0, 0)[0] == 0
        assert not size or self.allocate(size) == 0
        return self

    def allocate(self, size):
        return self.call("cuMemAlloc_v2", "out", size)[0]

    def synchronize(self):
        return self.call("cuCtxSynchronize")[0]
