"""`nvidia-cuda-mps-control`: starts a daemon, or hands a command to the one whose socket it reached."""

import argparse
import time
from functools import cache
from pathlib import Path

from sandbox.nvidia.kernel.loop import Request
from sandbox.nvidia.kernel.mps import commands_v2, commands_v3, lifecycle
from sandbox.nvidia.kernel.mps.config import Config, ServerConfig, parse_config
from sandbox.nvidia.kernel.programs.invocation import Failure, Instruction, Invocation, Parser, tell
from sandbox.nvidia.kernel.state import Driver, MpsDaemon, MpsFeatures, MpsSocket


@cache
def _parser(has_v3: bool) -> Parser:
    parser = Parser(prog="nvidia-cuda-mps-control", add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.set_defaults(protocol="2", apply=None, quit=False, command=[])
    parser.add_argument("-d", "--daemon", action="store_true")
    parser.add_argument("-f", "--foreground", action="store_true")
    parser.add_argument("-v", "--version", action="store_true")
    parser.add_argument("-M", "-multiuser-server", dest="multiuser", action="store_true")
    if has_v3:
        parser.add_argument("-m", "--multiuser", action="store_true")
        parser.add_argument("-p", "--protocol", choices=["2", "3"], default="2")
        parser.add_argument("-a", "--apply", metavar="FILE")
        parser.add_argument("-q", "--quit", action="store_true")
        parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def main(invocation: Invocation) -> str | None:
    release = invocation.driver.spec.release
    options = _parser(release.has_mps_v3).parse_args(invocation.args)
    entry = invocation.driver.mps_sockets.get(invocation.request.connection.listener)
    if options.help:
        raise Failure(_parser(release.has_mps_v3).format_help())
    if options.version:
        return f"Binary version: {release.cuda}\n"
    try:
        if options.daemon or options.foreground:
            if entry:
                raise Failure("An instance of this daemon is already running")
            _start(invocation, options)
            return None
        if entry is None:
            raise Failure("Cannot find MPS control daemon process")
        return _command(invocation, options, entry)
    except ValueError as error:
        raise Failure(f"Error: {error}") from error


def serve(invocation: Invocation) -> None:
    """`nvidia-cuda-mps-server`, which the daemon starts with the ticket that it was handed."""
    try:
        lifecycle.attach_server_process(
            invocation.driver, "".join(invocation.args), invocation.request.connection
        )
    except ValueError as error:
        raise Failure(f"Error: {error}") from error


def take_daemon_input(driver: Driver, request: Request) -> None:
    """A v3 daemon in the foreground stops when it reads `quit` or its input ends. A legacy one reads none."""
    daemon, text = driver.daemons.get(request.connection), request.args[0]
    if daemon and daemon.protocol == 3 and (not text or "quit" in text.split()):
        lifecycle.stop_daemon(driver, daemon)


def _command(invocation: Invocation, options: argparse.Namespace, entry: MpsSocket) -> str:
    driver, daemon = invocation.driver, entry.daemon
    if daemon.protocol == 2:
        if options.command:
            raise ValueError("the running daemon uses protocol 2, which reads commands from standard input")
        text = "quit" if options.quit else invocation.read_input()
        _log_command(daemon, text)
        return commands_v2.execute(driver, daemon, text)
    if _protocol(invocation, options) != 3:
        raise ValueError("the running daemon uses protocol 3: give -p 3 or CUDA_MPS_PROTOCOL_VERSION=3")
    words = options.command or (["quit"] if options.quit else invocation.read_input().split())
    if words == ["quit"] and entry.namespace is None:
        lifecycle.stop_daemon(driver, daemon)
        return ""
    return commands_v3.execute(driver, entry, invocation.caller, words)


def _log_command(daemon: MpsDaemon, text: str) -> None:
    """A legacy daemon tells of every command, in its log and on its standard error."""
    for line in ("Accepting connection...", "NEW UI", f"Cmd:{text.strip()}", "UI closed"):
        daemon.log(line)
        tell(daemon.connection, Instruction.COMPLAIN, f"[{time.strftime('%F %T')} Control] {line}\n")


def _start(invocation: Invocation, options: argparse.Namespace) -> None:
    driver, request = invocation.driver, invocation.request
    if not (options.foreground or invocation.is_detached):
        tell(request.connection, Instruction.DETACH)
        return
    protocol = _protocol(invocation, options)
    if options.multiuser and invocation.caller.uid != 0:
        raise ValueError("multiuser mode needs root")
    if options.apply and protocol == 2:
        raise ValueError("a configuration file needs protocol 3")
    config = parse_config(invocation.caller.read(options.apply)) if options.apply else Config()
    # The defaults lie in the driver root, so that the simulator never meets a real daemon's.
    default_pipe = "run/nvidia-mps" if protocol == 3 and invocation.caller.uid == 0 else "tmp/nvidia-mps"
    daemon = MpsDaemon(
        request.connection,
        Path(request.environment.get("CUDA_MPS_PIPE_DIRECTORY", request.root / default_pipe)),
        Path(request.environment.get("CUDA_MPS_LOG_DIRECTORY", request.root / "var/log/nvidia-mps")),
        protocol,
        options.multiuser,
        driver.cuda_gpus(request, among=driver.gpus),
        config.features if protocol == 3 else MpsFeatures(memacct=False),
    )
    lifecycle.start_daemon(driver, daemon, sees_every_gpu="CUDA_VISIBLE_DEVICES" not in request.environment)
    try:
        for server in config.servers:
            _create_configured_server(driver, daemon, server)
    except (ValueError, OSError) as error:
        invocation.warn(f"Error: {error}")
        lifecycle.stop_daemon(driver, daemon, status=1)
    else:
        tell(request.connection, Instruction.SERVE)


def _protocol(invocation: Invocation, options: argparse.Namespace) -> int:
    if not invocation.driver.spec.release.has_mps_v3:
        return 2
    protocol = invocation.request.environment.get("CUDA_MPS_PROTOCOL_VERSION", options.protocol)
    if protocol not in ("2", "3"):
        raise ValueError(f"CUDA_MPS_PROTOCOL_VERSION must be 2 or 3, not '{protocol}'")
    return int(protocol)


def _create_configured_server(driver: Driver, daemon: MpsDaemon, config: ServerConfig) -> None:
    uid = daemon.caller.uid if config.uid is None else config.uid
    server = lifecycle.create_server(driver, daemon, config.name, uid, config.allowed_devices)
    for name, settings in config.namespaces.items():
        namespace = server.namespaces.get(name) or lifecycle.create_namespace(driver, server, name)
        namespace.settings = settings
