"""The Python API of the sandbox: everything that `gpufrac sandbox` does, and what tests need besides."""

import contextlib
import dataclasses
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from dra_driver import assets
from dra_driver.errors import GpufracError
from sandbox import cgroups, control, linux
from sandbox.api import Api
from sandbox.control import Progress
from sandbox.entrance import SYSTEM_PATH, Entrance
from sandbox.host import why_unsupported
from sandbox.settings import CONFIG, NODE_NAME, Node, Settings, default_cache, default_state
from sandbox.state import State

_PACKAGES = Path(__file__).resolve().parent.parent
_DOWN = "import pathlib, sys, sandbox.client; sandbox.client.Sandbox(pathlib.Path(sys.argv[1])).down()"
_INHERITED = ("GOGC", "HOME", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "XDG_CACHE_HOME")


def _quiet(message: str) -> None:
    pass


class SandboxNode(Entrance):
    """One node of a running sandbox. It stays valid through the node's reboots."""

    def __init__(self, sandbox: "Sandbox", node: Node) -> None:
        self.state, self.name, self.address = sandbox.state, node.name, node.address
        self._sandbox = sandbox

    def _pid(self) -> int:
        if self.name == NODE_NAME:
            return self._sandbox._pid()
        # A cgroup lists its members by the IDs that they have for the reader.
        init = cgroups.unified_root(self._sandbox.path("/")) / self.name / "system/init"
        return int((init / "cgroup.procs").read_text())


class Sandbox(Entrance):
    """A sandbox, named by its state directory, whether or not it is up. As an entrance, it is its first node.

    Leaving a `with` takes it down, and so does being killed inside one.
    A `target` is node (every one), node-b (one), or a component: controller (every replica), controller-0
    (one), apiserver, scheduler, controller-manager or etcd. So are plugin, mps, kubelet, containerd and
    driver, on every node or, as plugin@node-b, on one.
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

    def start(self, target: str, *, wait: bool = True) -> None:
        """Without `wait` it returns once all is launched, and so holds up no other caller for long."""
        self._call("start", target=target, wait=wait)

    def restart(self, target: str) -> None:
        self._call("restart", target=target)

    def freeze(self, target: str) -> None:
        """Sends SIGSTOP. Its children, containers among them, run on."""
        self._call("freeze", target=target)

    def thaw(self, target: str) -> None:
        self._call("thaw", target=target)

    def disconnect(self, target: str) -> None:
        """Cuts a node's kubelet and plugin, or a controller replica, off from the API server."""
        self._call("disconnect", target=target)

    def reconnect(self, target: str) -> None:
        self._call("reconnect", target=target)

    def frozen(self) -> list[str]:
        return list(self._call("status")["frozen"])

    def disconnected(self) -> list[str]:
        return list(self._call("status")["disconnected"])

    def node(self, name: str) -> SandboxNode:
        return SandboxNode(self, self.settings.node(name))

    @property
    def nodes(self) -> list[SandboxNode]:
        return [SandboxNode(self, node) for node in self.settings.node_by_name.values()]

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
        if self.state.log(alone := component.removesuffix(f"@{NODE_NAME}")).exists():
            component = alone  # With one node, names leave it out.
        if not self.state.log(component).exists():
            known = ", ".join(sorted(path.stem for path in self.state.logs.glob("*.log"))) or "none"
            raise GpufracError(
                f"The sandbox in {self.state.path} has no log of {component}. It has: {known}."
            )
        return self.state.log(component).read_text(errors="replace")

    @cached_property
    def api(self) -> Api:
        return Api(self.path(CONFIG), self.new_socket)

    def _boot_request(self, settings: Settings) -> dict[str, Any]:
        from sandbox import nvidia, programs  # Slow to import, and only `up` needs them.

        # Refuses a bad choice before anything is fetched.
        for node in settings.node_by_name.values():
            nvidia.DriverSpec(nvidia.parse_gpus(node.gpus), node.driver, settings.memory_backend)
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
            "PATH": f"{CONFIG}/bin:{os.environ.get('PATH', '')}:{SYSTEM_PATH}",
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
        if api := self.__dict__.pop("api", None):
            api.close()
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
        if not (pid := int(struct.unpack("3i", credentials)[0])):
            raise GpufracError(f"The sandbox is hidden from here. Run this on {NODE_NAME}, or outside.")
        return pid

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
