"""The Python API of the sandbox: everything that `gpufrac sandbox` does, and what tests need besides."""

import contextlib
import dataclasses
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

from dra_driver import assets
from dra_driver.errors import GpufracError
from sandbox import cgroups, control, linux
from sandbox.api import Api, Response, fetch
from sandbox.control import Progress
from sandbox.enter import enter
from sandbox.host import why_unsupported
from sandbox.settings import CONFIG, STATE_VARIABLE, Settings, default_cache, default_state
from sandbox.state import State

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PACKAGES = Path(__file__).resolve().parent.parent
_DOWN = "import pathlib, sys, sandbox.client; sandbox.client.Sandbox(pathlib.Path(sys.argv[1])).down()"
_INHERITED = ("GOGC", "HOME", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "XDG_CACHE_HOME")
_OUTSIDE_CREDENTIALS = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "CONTAINERD_ADDRESS")


def _quiet(message: str) -> None:
    pass


class Sandbox:
    """A sandbox, named by its state directory, whether or not it is up.

    Leaving a `with` takes it down, and so does being killed inside one.
    A `target` is "node", or a component: plugin, mps, controller (every replica), controller-0 (one),
    kubelet, containerd, driver, apiserver, scheduler, controller-manager or etcd.
    """

    _init_module = "sandbox.init"

    def __init__(self, state: Path | None = None, progress: Progress = _quiet) -> None:
        self.state = State((state or default_state()).resolve())
        self._progress = progress

    def __enter__(self) -> Self:
        # If this process is killed, the pipe closes and the waiting shell takes the sandbox down.
        self._undertaker = subprocess.Popen(
            ["/bin/sh", "-c", 'read _; exec "$@"', "-", sys.executable, "-P", "-c", _DOWN, self.state.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        if self.state.record.exists() or self.state.cgroups():
            self.down()
        with self._undertaker:
            self._undertaker.kill()

    def up(self, settings: Settings | None = None) -> Self:
        """Returns once pods can claim GPUs. After a failure or an interrupt, nothing is left."""
        if reason := why_unsupported():
            raise GpufracError(reason)
        settings = settings or Settings()
        if not settings.from_chart:
            return self._boot(self._boot_request(settings))
        from sandbox import chart, image

        request = self._boot_request(chart.without_gpufrac(settings))
        values = chart.values(settings, request["telemetry"])
        with image.built(default_cache(), self._progress) as archive:
            return self._boot(request, lambda: chart.install(self, archive, values, self._progress))

    def _boot(self, request: dict[str, Any], finish: Callable[[], None] = lambda: None) -> Self:
        try:
            self.state.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GpufracError(f"Cannot create {self.state.path}: {error.strerror}. Name another.") from error
        with self.state.locked():
            if self.is_up():
                raise GpufracError(
                    f"A sandbox is already up in {self.state.path}. Take it down, or choose another --state."
                )
            self.state.release()
            try:
                self.state.claim()
                self._launch(request)
                self._call("boot", **request)
                finish()
            except BaseException:
                self._remove()
                raise
        return self

    def down(self) -> bool:
        """Leaves no process, mount or cgroup. Returns whether there was a sandbox."""
        with self._permitted():
            if not self.state.record.exists():
                return self._down_without_state()
            if self.is_up() and self.path("/proc/1/ns/pid").samefile("/proc/self/ns/pid"):
                raise GpufracError("A sandbox cannot be taken down from inside. Leave it first.")
            with self.state.locked():
                self._remove()
        return True

    def is_up(self) -> bool:
        try:
            self._connect().close()
        except GpufracError:
            return False
        return True

    def stop(self, target: str) -> None:
        """Kills outright."""
        self._call("stop", target=target)

    def start(self, target: str) -> None:
        self._call("start", target=target)

    def restart(self, target: str) -> None:
        self._call("restart", target=target)

    def configure(
        self, component: str, *, args: Sequence[str] | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        """Replaces a component's extra arguments or environment, and restarts it if they differ."""
        settings = self.settings
        self.reconfigure(
            args=settings.args if args is None else {**settings.args, component: list(args)},
            env=settings.env if env is None else {**settings.env, component: dict(env)},
        )

    def reconfigure(
        self,
        *,
        feature_gates: Mapping[str, bool] | None = None,
        args: Mapping[str, Sequence[str]] | None = None,
        env: Mapping[str, Mapping[str, str]] | None = None,
        time_sliced_burst: bool | None = None,
    ) -> None:
        """Replaces these settings and restarts the running components that they change. Pods run on."""
        changes = {
            "feature_gates": feature_gates,
            "args": args,
            "env": env,
            "time_sliced_burst": time_sliced_burst,
        }
        self._call("reconfigure", changes={key: value for key, value in changes.items() if value is not None})

    @property
    def settings(self) -> Settings:
        return Settings(**self._call("status")["settings"])

    def pids(self) -> dict[str, int | None]:
        """Each component's process ID inside the sandbox, or None if it is not running."""
        return dict(self._call("status")["pids"])

    def log(self, component: str) -> str:
        """All that a component has written, across its restarts."""
        if not self.state.log(component).exists():
            known = ", ".join(sorted(path.stem for path in self.state.logs.glob("*.log"))) or "none"
            raise GpufracError(
                f"The sandbox in {self.state.path} has no log of {component}. It has: {known}."
            )
        return self.state.log(component).read_text(errors="replace")

    def path(self, inside: str | Path) -> Path:
        """A name, usable out here, for a file inside. It does not follow absolute symbolic links."""
        return Path(f"/proc/{self._pid()}/root", str(inside).lstrip("/"))

    def new_socket(self) -> socket.socket:
        """A TCP socket on the sandbox's network, to connect or to listen with."""

        def create(pid: int) -> socket.socket:
            linux.enter_namespaces(pid, "net")
            return socket.socket()

        # A network namespace belongs to a thread, so a throwaway one enters it.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(create, self._pid()).result()

    def http_get(self, url: str, timeout: float = 10) -> Response:
        return fetch(url, self.new_socket, timeout=timeout)

    @cached_property
    def api(self) -> Api:
        return Api(self.path(CONFIG), self.new_socket)

    def popen(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[Any]:
        """`subprocess.Popen`, inside. `env` adds to the environment."""
        return subprocess.Popen(self._entering(command), **self._with_environment(options))

    def run(self, command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
        """`subprocess.run`, inside, capturing text. `env` adds to the environment."""
        defaults = {"capture_output": True, "text": True, "input": ""}
        return subprocess.run(self._entering(command), **self._with_environment(defaults | options))

    def exec(self, command: Sequence[str]) -> NoReturn:
        """Runs `command` inside in place of this process, which must have one thread."""
        enter(self._pid(), list(command), self._environment())

    def _entering(self, command: Sequence[str | Path]) -> list[str | Path]:
        return [sys.executable, "-P", "-m", "sandbox.enter", str(self._pid()), *command]

    def _with_environment(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"env": self._environment() | options.get("env", {})}

    def _environment(self) -> dict[str, str]:
        # No proxy can be reached from inside.
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and name not in _OUTSIDE_CREDENTIALS
        }
        return kept | {
            "PATH": f"{CONFIG}/bin:{os.environ.get('PATH', _SYSTEM_PATH)}",
            "KUBECONFIG": f"{CONFIG}/admin.kubeconfig",
            "KUBECACHEDIR": f"{CONFIG}/kubectl-cache",
            STATE_VARIABLE: str(self.state.path),
        }

    def _boot_request(self, settings: Settings) -> dict[str, Any]:
        from sandbox import nvidia, programs  # Slow to import, and only `up` needs them.

        # Refuses a bad choice before anything is fetched.
        nvidia.DriverSpec(nvidia.parse_gpus(settings.gpus), settings.driver, settings.memory_backend)
        toolkit = programs.toolkit_from(Path(settings.toolkit_bin)) if settings.toolkit_bin else []
        cache = default_cache()
        found = programs.fetch(cache, settings.kubernetes_bin, self._progress, settings.runtime_bin)
        commands = found.commands | (
            programs.prometheus(cache, self._progress) if settings.prometheus else {}
        )
        return {
            "settings": dataclasses.asdict(settings),
            "commands": {name: str(path.absolute()) for name, path in commands.items()},
            "toolkit": {path.name: str(path.resolve()) for path in toolkit},
            "cni": str(found.cni),
            "busybox": str(found.busybox),
            "cache": str(cache),
            "telemetry": {name: value for name, value in os.environ.items() if name.startswith("OTEL_")},
        }

    def _launch(self, request: dict[str, Any]) -> None:
        programs = (
            sys.executable,
            request["busybox"],
            *request["commands"].values(),
            *request["toolkit"].values(),
        )
        visible = {Path.cwd(), _PACKAGES, assets.folder("manifests"), Path(request["cache"])}
        visible |= {Path(program).parent for program in programs}
        visible |= {Path(folder).absolute() for folder in (sys.prefix, sys.base_prefix, *sys.path)}
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment |= {
            "PATH": f"{CONFIG}/bin:{os.environ.get('PATH', '')}:{_SYSTEM_PATH}",
            "PYTHONSAFEPATH": "1",
        }
        with socket.socket(socket.AF_UNIX) as listener, self.state.log("supervisor").open("ab") as log:
            with linux.short_address(self.state.socket) as address:
                listener.bind(address)
                Path(address).chmod(0o600)
            listener.listen()
            subprocess.run(
                [sys.executable, "-m", self._init_module, self.state.path, str(listener.fileno()), *visible],
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                umask=0o022,
                check=False,
            )
        if not self.is_up():
            raise self._supervisor_failure()

    def _down_without_state(self) -> bool:
        if orphaned := self.state.cgroups():
            cgroups.destroy(orphaned)
        elif self.state.path.is_dir() and any(self.state.path.iterdir()):
            raise GpufracError(f"{self.state.path} is not a sandbox's state directory, so it is left alone.")
        return bool(orphaned)

    def _remove(self) -> None:
        self.__dict__.pop("api", None)
        if self.state.record.exists():
            self.state.release()
            with contextlib.suppress(OSError):  # It holds somebody's own files, or is a mount point.
                self.state.path.rmdir()

    def _call(self, action: str, **request: Any) -> Any:
        with self._connect() as connection:
            try:
                return control.call(connection, {"action": action, **request}, self._progress)
            except ConnectionError:
                raise self._supervisor_failure() from None

    def _supervisor_failure(self) -> GpufracError:
        return GpufracError(
            f"The sandbox's supervisor ended. The end of its log:\n{self.state.log_end('supervisor')}"
        )

    def _pid(self) -> int:
        with self._connect() as connection:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        return int(struct.unpack("3i", credentials)[0])

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with self._permitted(), linux.short_address(self.state.socket) as address:
                connection.connect(address)
        except (OSError, GpufracError) as error:
            connection.close()
            if isinstance(error, GpufracError):
                raise
            raise GpufracError(
                f"No sandbox is up in {self.state.path}. Run `gpufrac sandbox up`, or give its --state."
            ) from error
        return connection

    @contextlib.contextmanager
    def _permitted(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise GpufracError(
                f"The sandbox in {self.state.path} belongs to root. Run this with sudo."
            ) from error
