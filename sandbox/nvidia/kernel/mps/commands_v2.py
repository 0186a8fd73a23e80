"""Legacy MPS's commands, one to a line of standard input."""

from sandbox.nvidia.kernel import memory
from sandbox.nvidia.kernel.codes import Cuda
from sandbox.nvidia.kernel.mps import clients, lifecycle
from sandbox.nvidia.kernel.mps.values import format_size, parse_percentage, parse_size
from sandbox.nvidia.kernel.state import Driver, MpsDaemon, MpsServer, MpsSettings, find_gpu


def execute(driver: Driver, daemon: MpsDaemon, text: str) -> str:
    """What the commands print. Raises ValueError at the first bad one."""
    output: list[object] = []
    for words in filter(None, map(str.split, text.splitlines())):
        if words == ["quit"]:
            lifecycle.stop_daemon(driver, daemon)
            break
        output += _execute(driver, daemon, words)
    return "".join(f"{line}\n" for line in output)


def _execute(driver: Driver, daemon: MpsDaemon, words: list[str]) -> list[object]:
    match words:
        case ["get_server_list"]:
            return [server.pid for server in daemon.servers.values() if server.pid]
        case ["start_server", "-uid", uid] if uid.isdecimal():
            clients.server_for_user(driver, daemon, int(uid))
            return []
        case ["ps"]:
            return _process_table(driver, daemon)
        case [command, *args] if "_default_" in command:
            return _setting(daemon, daemon.defaults, [command.replace("_default", ""), *args])
        case [command, pid, *args] if pid.isdecimal():
            server = next((server for server in daemon.servers.values() if server.pid == int(pid)), None)
            if server is None:
                raise ValueError(f"Server {pid} not found")
            return _server_command(driver, server, [command, *args])
    raise ValueError(f"Invalid command: {' '.join(words)}")


def _server_command(driver: Driver, server: MpsServer, words: list[str]) -> list[object]:
    by_pid = {str(server.daemon.caller.pid_of(client.caller)): client for client in driver.clients_of(server)}
    match words:
        case ["get_client_list"]:
            return list(by_pid)
        case ["get_server_status"]:
            return ["FAULT" if driver.is_faulted(server) else "ACTIVE"]
        case ["shutdown_server"]:
            if by_pid:
                raise ValueError(f"Server {server.pid} has clients")
            lifecycle.delete_server(driver, server)
            return []
        case ["terminate_client", pid]:
            if pid not in by_pid:
                raise ValueError(f"Client {pid} not found")
            memory.cut_off(by_pid[pid], Cuda.MPS_CLIENT_TERMINATED)
            return [0]
    return _setting(server.daemon, server.default_namespace.settings, words)


def _setting(daemon: MpsDaemon, settings: MpsSettings, words: list[str]) -> list[object]:
    match words:
        case ["set_active_thread_percentage", percentage]:
            settings.thread_percentage = parse_percentage(percentage)
            return [settings.thread_percentage]
        case ["get_active_thread_percentage"]:
            return [settings.thread_percentage or 100.0]
        case ["set_device_pinned_mem_limit", device, text]:
            size = parse_size(text)
            if gpu := find_gpu(daemon.gpus, device):  # an unknown device is accepted, and limits nothing
                settings.pinned_limits[gpu] = size
            return []
        case ["get_device_pinned_mem_limit", device]:
            gpu = find_gpu(daemon.gpus, device)
            return [format_size(settings.pinned_limits[gpu])] if gpu in settings.pinned_limits else []
    raise ValueError(f"Invalid command: {words[0]}")


def _process_table(driver: Driver, daemon: MpsDaemon) -> list[object]:
    rows: list[tuple[object, ...]] = [("PID", "ID", "SERVER", "DEVICE", "NAMESPACE", "COMMAND")]
    for server in daemon.servers.values():
        for number, client in enumerate(driver.clients_of(server), start=1):
            pid, caller = daemon.caller.pid_of(client.caller), client.caller
            rows += [
                (pid, number, server.pid, gpu.spec.bus_id[4:], caller.pid_namespace, caller.command)
                for gpu in client.contexts
            ]
    return ["{:<9} {:<4} {:<9} {:<14} {:<12} {}".format(*row) for row in rows]
