"""The plugin's two sockets: one by which the kubelet finds it, and one on which the kubelet calls it."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from dra_driver.errors import GpufracError
from dra_driver.names import DRIVER
from kubelet_plugin.rpc import dra_pb2, health_pb2, registration_pb2
from kubelet_plugin.rpc.service import DraService
from kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

_REGISTRATION = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
_DRA = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["DRAResourceHealth"]
_HEALTH_V1 = "v1.DRAResourceHealth"

_CALLS_AT_ONCE = 64
_FINISH_SECONDS = 10
_LONGEST_SOCKET_PATH = 107


class Endpoints:
    """Each instance has sockets of its own, so that an old and a new one can overlap in an upgrade."""

    def __init__(self, settings: Settings, service: DraService) -> None:
        instance = os.urandom(4).hex()
        self.dra_socket = settings.plugin_dir / f"dra-{instance}.sock"
        self.registration_socket = settings.registry_dir / f"{DRIVER}-{instance}-reg.sock"
        self._service = service
        self._refusal = ""

    @contextmanager
    def serving(self) -> Iterator[None]:
        _remove_dead_sockets(self.registration_socket.parent, f"{DRIVER}-*-reg.sock")
        _remove_dead_sockets(self.dra_socket.parent, "dra-*.sock")
        service = self._service
        calls = [
            _handler(_DRA, NodePrepareResources=service.prepare, NodeUnprepareResources=service.unprepare),
            _handler(_HEALTH, NodeWatchResources=service.watch_health),
            _handler(_HEALTH, _HEALTH_V1, NodeWatchResources=service.watch_health),
        ]
        # GetInfo has one second, so it must not queue behind slow prepares.
        registration = [_handler(_REGISTRATION, GetInfo=self._info, NotifyRegistrationStatus=self._notified)]
        with (
            _server(self.dra_socket, calls, _CALLS_AT_ONCE),
            _server(self.registration_socket, registration, 2),
        ):
            try:
                yield
            finally:
                service.end_streams()

    def check(self) -> None:
        """Calls both sockets as the kubelet would. Raises GpufracError if either fails."""
        if self._refusal:
            raise GpufracError(f"the kubelet refused the registration: {self._refusal}")
        for path, method in (
            (self.registration_socket, f"/{_REGISTRATION.full_name}/GetInfo"),
            (self.dra_socket, f"/{_DRA.full_name}/NodePrepareResources"),
        ):
            try:
                with grpc.insecure_channel(f"unix:{path}") as channel:
                    channel.unary_unary(method, bytes, bytes)(b"", timeout=5)
            except grpc.RpcError as error:
                raise GpufracError(f"{path} does not answer: {error.code().name}") from error

    def _info(self, request: object, context: object) -> registration_pb2.PluginInfo:
        return registration_pb2.PluginInfo(
            type="DRAPlugin",
            name=DRIVER,
            endpoint=str(self.dra_socket),
            supported_versions=["v1.DRAPlugin", _HEALTH_V1, _HEALTH.full_name],
        )

    def _notified(
        self, status: registration_pb2.RegistrationStatus, context: object
    ) -> registration_pb2.RegistrationStatusResponse:
        self._refusal = "" if status.plugin_registered else status.error or "no reason given"
        if self._refusal:
            log.error("the kubelet refused the registration: %s", self._refusal)
        else:
            log.info("registered with the kubelet")
        return registration_pb2.RegistrationStatusResponse()


def _handler(
    service: ServiceDescriptor, name: str | None = None, **methods: Callable[[Any, Any], Any]
) -> grpc.GenericRpcHandler:
    handlers = {}
    for method in service.methods:
        make = (
            grpc.unary_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        handlers[method.name] = make(
            methods[method.name],
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(name or service.full_name, handlers)


@contextmanager
def _server(path: Path, handlers: list[grpc.GenericRpcHandler], workers: int) -> Iterator[None]:
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise GpufracError(f"{path} is too long for a socket: use a shorter --kubelet-dir")
    path.parent.mkdir(parents=True, exist_ok=True)
    server = grpc.server(ThreadPoolExecutor(workers, path.stem), handlers)
    server.add_insecure_port(f"unix:{path}")
    path.chmod(0o600)
    server.start()
    try:
        yield
    finally:
        server.stop(_FINISH_SECONDS).wait()


def _remove_dead_sockets(directory: Path, pattern: str) -> None:
    """Those of an instance that was killed; the kubelet would keep trying them."""
    for path in directory.glob(pattern):
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(path))
            except (ConnectionRefusedError, FileNotFoundError):
                path.unlink(missing_ok=True)
