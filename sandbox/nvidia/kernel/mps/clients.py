"""What becomes of a CUDA process that reaches an MPS socket: whose context it shares, under which limits."""

from contextlib import suppress

from sandbox.nvidia.kernel.codes import Cuda, NotYet, Refused
from sandbox.nvidia.kernel.loop import Request
from sandbox.nvidia.kernel.mps import lifecycle
from sandbox.nvidia.kernel.mps.values import parse_percentage, parse_size
from sandbox.nvidia.kernel.state import (
    Driver,
    Gpu,
    MpsDaemon,
    MpsNamespace,
    MpsServer,
    MpsSettings,
    Process,
    find_gpu,
)


def choose_namespace(driver: Driver, request: Request) -> MpsNamespace | None:
    """None for a process that keeps a context of its own. Blocks while its server is not there yet."""
    entry = driver.mps_sockets.get(request.connection.listener)
    if entry is None:
        return None
    daemon, uid = entry.daemon, request.caller.uid
    if daemon.caller.uid not in (0, uid):
        raise Refused(Cuda.NOT_PERMITTED)
    if not daemon.features.context_share or not (entry.namespace or daemon.features.default_socket):
        return None
    namespace = entry.namespace or server_for_user(driver, daemon, uid).default_namespace
    if not daemon.multiuser and namespace.server.uid != uid:
        raise Refused(Cuda.NOT_PERMITTED)
    if namespace.server.connection is None:
        raise NotYet
    if driver.is_faulted(namespace.server):
        raise Refused(Cuda.MPS_SERVER_NOT_READY)
    return namespace


def server_for_user(driver: Driver, daemon: MpsDaemon, uid: int) -> MpsServer:
    """The server that starts by itself. Protocol 2 has one at a time, so another user waits for its turn."""
    owner = 0 if daemon.multiuser else uid
    name = f"uid_{owner}"
    if name in daemon.servers:
        return daemon.servers[name]
    for other in list(daemon.servers.values()) if daemon.protocol == 2 else []:
        if other.connection is None or driver.clients_of(other):
            raise NotYet
        lifecycle.delete_server(driver, other)
    return lifecycle.create_server(driver, daemon, name, owner)


def join(driver: Driver, request: Request, process: Process, namespace: MpsNamespace | None) -> None:
    """Fixes the process's limits: later changes to its namespace reach only later clients."""
    entry = driver.mps_sockets.get(request.connection.listener)
    if entry is None:
        return
    process.daemon = daemon = entry.daemon
    if daemon.features.memacct:
        process.accounted = daemon.caller.pid_of(process.caller) != 0
        if not process.accounted:
            daemon.log("[memacct] failed to register client pid 0")
    if namespace:
        process.namespace = namespace
        process.thread_percentage = _thread_percentage(namespace, request.environment)
        process.pinned_limits = _pinned_limits(namespace.settings, process.gpus, request.environment)


def _thread_percentage(namespace: MpsNamespace, environment: dict[str, str]) -> float:
    own, ceiling = 100.0, namespace.settings.thread_percentage
    with suppress(ValueError):
        own = parse_percentage(environment.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", ""))
    if ceiling is None:
        return own
    return ceiling if namespace.server.daemon.protocol == 3 else min(own, ceiling)


def _pinned_limits(settings: MpsSettings, gpus: list[Gpu], environment: dict[str, str]) -> dict[Gpu, int]:
    given = settings.pinned_limits
    limits = {gpu: size for gpu in gpus if (size := given.get(gpu, given.get(None))) is not None}
    for item in filter(None, environment.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "").split(",")):
        name, _, text = item.partition("=")
        gpu = find_gpu(gpus, name)
        if gpu is None:
            return {}  # one invisible GPU in the list drops every limit, the server's too
        with suppress(ValueError):
            size = parse_size(text)
            limits[gpu] = min(size, limits.get(gpu, size))
    return limits
