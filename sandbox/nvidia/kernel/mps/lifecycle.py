"""How daemons, servers and namespaces come and go, and what that does to their sockets and clients.

Nothing documents what becomes of a directory that is already there, so both bad answers are given: a server's
is refused, and a namespace's is replaced, which leaves a container's mount of it empty.
"""

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from sandbox.nvidia.kernel import memory
from sandbox.nvidia.kernel.codes import Cuda
from sandbox.nvidia.kernel.loop import Connection
from sandbox.nvidia.kernel.mps.values import parse_name
from sandbox.nvidia.kernel.programs.invocation import Instruction, tell
from sandbox.nvidia.kernel.state import Driver, Gpu, MpsDaemon, MpsNamespace, MpsServer, MpsSocket, find_gpu

_PID_FILE = "nvidia-cuda-mps-control.pid"
_LONGEST_SOCKET_PATH = 107
# A server that names no GPU tries all of these, also the ones that are lost or divided by MIG.
_opened_by_default: WeakKeyDictionary[MpsDaemon, list[Gpu]] = WeakKeyDictionary()


def start_daemon(driver: Driver, daemon: MpsDaemon, *, sees_every_gpu: bool = True) -> None:
    control = daemon.directory / "control"
    if daemon.caller.exists(control):
        raise ValueError(f"cannot bind {control}: Address already in use")
    _listen(driver, MpsSocket(daemon, None, control))
    driver.daemons[daemon.connection] = daemon
    if sees_every_gpu:
        _opened_by_default[daemon] = driver.gpus
    daemon.connection.on_close = lambda: _end_daemon(driver, daemon)
    with daemon.caller.permissions():
        daemon.caller.path(daemon.directory / _PID_FILE).write_text(
            f"{daemon.caller.pid_of(daemon.caller)}\n"
        )
    daemon.log(f"Starting control daemon using socket {control}")


def stop_daemon(driver: Driver, daemon: MpsDaemon, status: int = 0) -> None:
    """A clean stop, which unlike a kill leaves no socket behind."""
    sockets = [entry.path for entry in driver.mps_sockets.values() if entry.daemon is daemon]
    _unlink(daemon, [*sockets, daemon.directory / _PID_FILE])
    daemon.log("Exit with status 0" if status == 0 else "Exit after an error")
    _end_daemon(driver, daemon)
    daemon.connection.on_close = None
    daemon.connection.send(status)


def create_server(
    driver: Driver, daemon: MpsDaemon, name: str, uid: int, allowed_devices: str = ""
) -> MpsServer:
    """Returns before the server's process is there."""
    if parse_name(name) in daemon.servers:
        raise ValueError(f"server '{name}' already exists")
    if (daemon.multiuser or daemon.caller.uid != 0) and uid != daemon.caller.uid:
        raise ValueError(f"this daemon runs servers only with uid {daemon.caller.uid}")
    server = MpsServer(name, daemon, uid, allowed_devices.split(",") if allowed_devices else [])
    default = create_namespace(driver, server, "default")
    default.settings = replace(daemon.defaults, pinned_limits=dict(daemon.defaults.pinned_limits))
    if daemon.protocol == 3:
        _listen(driver, MpsSocket(daemon, default, server.directory / "control"))
    daemon.servers[name] = server
    ticket = secrets.token_hex(8)
    driver.starting_servers[ticket] = server
    tell(daemon.connection, Instruction.START_SERVER, ticket)
    return server


def attach_server_process(driver: Driver, ticket: str, connection: Connection) -> None:
    """Makes a server ready. Raises ValueError if its process should exit instead."""
    server = driver.starting_servers.pop(ticket, None)
    if server is None:
        raise ValueError("only the control daemon starts servers")
    daemon = server.daemon
    found = {name: find_gpu(daemon.gpus, name) for name in server.allowed_devices}
    if not found and daemon.protocol == 3:
        found = {gpu.uuid: gpu for gpu in _opened_by_default.get(daemon, daemon.gpus)}
    absent = [name for name, gpu in found.items() if gpu not in daemon.gpus or gpu.health.lost]
    if all(gpu.health.lost for gpu in daemon.gpus):
        absent.append("at all")
    if absent:
        daemon.log(f"Failed to start: no device {absent[0]}", f"{server.name}/server.log")
        _end_server(driver, server, Cuda.MPS_RPC_FAILURE)
        raise ValueError(f"server '{server.name}' has no device {absent[0]}")
    server.gpus = [gpu for gpu in daemon.gpus if not gpu.health.lost and (not found or gpu in found.values())]
    for gpu in server.gpus:
        gpu.pinned += memory.MPS_SERVER_SIZE
    server.connection = connection
    connection.on_close = lambda: _end_server(driver, server, Cuda.MPS_RPC_FAILURE)
    daemon.log("Server has started", f"{server.name}/server.log")


def delete_server(driver: Driver, server: MpsServer) -> None:
    for namespace in list(server.namespaces.values()):
        delete_namespace(driver, namespace)
    _end_server(driver, server, Cuda.MPS_CLIENT_TERMINATED)
    _unlink(server.daemon, [server.directory / "control"])
    with suppress(OSError), server.daemon.caller.permissions():
        server.daemon.caller.path(server.directory).rmdir()


def create_namespace(driver: Driver, server: MpsServer, name: str) -> MpsNamespace:
    if parse_name(name) in server.namespaces:
        raise ValueError(f"namespace '{name}' already exists on server '{server.name}'")
    namespace = MpsNamespace(name, server)
    if server.daemon.protocol == 3:
        _remove_directory(namespace)
        _listen(driver, MpsSocket(server.daemon, namespace, namespace.directory / "control"))
    server.namespaces[name] = namespace
    return namespace


def delete_namespace(driver: Driver, namespace: MpsNamespace) -> None:
    for client in driver.clients_of(namespace.server):
        if client.namespace is namespace:
            memory.cut_off(client, Cuda.MPS_CLIENT_TERMINATED)
    _stop_listening(driver, lambda entry: entry.namespace is namespace)
    del namespace.server.namespaces[namespace.name]
    if namespace.server.daemon.protocol == 3:
        _remove_directory(namespace)


def _remove_directory(namespace: MpsNamespace) -> None:
    caller = namespace.server.daemon.caller
    with caller.permissions():
        shutil.rmtree(caller.path(namespace.directory), ignore_errors=True)


def _end_daemon(driver: Driver, daemon: MpsDaemon) -> None:
    for server in list(daemon.servers.values()):
        _end_server(driver, server, Cuda.MPS_RPC_FAILURE)
    for process in driver.processes.values():
        if process.daemon is daemon:  # it has a context of its own, and carries on unknown to MPS
            process.daemon, process.accounted = None, False
    _stop_listening(driver, lambda entry: entry.daemon is daemon)
    del driver.daemons[daemon.connection]


def _end_server(driver: Driver, server: MpsServer, error: Cuda) -> None:
    for client in driver.clients_of(server):
        memory.cut_off(client, error)
    _stop_listening(driver, lambda entry: entry.namespace in server.namespaces.values())
    for gpu in server.gpus:
        gpu.pinned -= memory.MPS_SERVER_SIZE
    starting = driver.starting_servers.items()
    driver.starting_servers = {ticket: other for ticket, other in starting if other is not server}
    del server.daemon.servers[server.name]
    if server.connection:
        server.connection.on_close = None
        server.connection.send(0)


def _listen(driver: Driver, entry: MpsSocket) -> None:
    if len(os.fsencode(entry.path)) > _LONGEST_SOCKET_PATH:
        raise ValueError(f"socket path {entry.path} is longer than {_LONGEST_SOCKET_PATH} bytes")
    with entry.daemon.caller.permissions():
        path = entry.daemon.caller.path(entry.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        driver.mps_sockets[driver.loop.listen(path)] = entry


def _stop_listening(driver: Driver, is_chosen: Callable[[MpsSocket], bool]) -> None:
    for listener in [listener for listener, entry in driver.mps_sockets.items() if is_chosen(entry)]:
        driver.loop.stop_listening(listener)
        del driver.mps_sockets[listener]


def _unlink(daemon: MpsDaemon, paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError), daemon.caller.permissions():
            daemon.caller.path(path).unlink()
