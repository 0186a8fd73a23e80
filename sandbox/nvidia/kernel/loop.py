"""Serves every socket from one thread, so that the driver's state needs no locks and changes in one order."""

import logging
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandbox.linux import short_address
from sandbox.nvidia import wire
from sandbox.nvidia.kernel.caller import Caller
from sandbox.nvidia.kernel.codes import NotYet, Nvml, Refused

_log = logging.getLogger(__name__)
_CREDENTIALS = struct.Struct("3i")
_SEND_TIMEOUT_SECONDS = 5


class Connection:
    """A client. `listener` is the socket that it came through."""

    def __init__(self, peer: socket.socket, listener: socket.socket) -> None:
        self.socket = peer
        self.listener = listener
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.caller = Caller(*_CREDENTIALS.unpack(credentials))
        self.on_close: Callable[[], object] | None = None
        self.unread = b""

    def send(self, code: int, payload: bytes = b"") -> None:
        with suppress(OSError):  # the loop is about to see the hang-up
            self.socket.sendall(wire.REPLY_HEADER.pack(code, len(payload)) + payload)


@dataclass(frozen=True, eq=False)
class Request:
    """A call. `root` is the driver root as the caller sees it; `devices` is None outside a container."""

    connection: Connection
    root: Path
    devices: frozenset[str] | None
    environment: dict[str, str]
    verb: str
    args: list[str]
    received: float = field(default_factory=time.monotonic)

    @property
    def caller(self) -> Caller:
        return self.connection.caller


def _parse(connection: Connection, body: bytes) -> Request:
    root, devices, environment, verb, *args = os.fsdecode(body).split("\0")[:-1]
    return Request(
        connection,
        Path(root or "/"),
        None if devices == wire.ALL_DEVICES else frozenset(devices.split()),
        dict(line.partition("=")[::2] for line in environment.splitlines()),
        verb,
        args,
    )


# Returns the reply, or None if it has replied by itself. It may raise Refused or NotYet.
Handler = Callable[[Request], bytes | None]


class Loop:
    def __init__(self) -> None:
        self._poller = select.epoll()
        self._listeners: dict[int, socket.socket] = {}
        self._connections: dict[int, Connection] = {}
        self._blocked: dict[Request, float | None] = {}

    @property
    def blocked(self) -> list[Request]:
        return list(self._blocked)

    def listen(self, path: Path) -> socket.socket:
        """Serves a new socket at `path`, open to every user."""
        listener = socket.socket(socket.AF_UNIX)
        with short_address(path) as address:
            listener.bind(address)
        path.chmod(0o666)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self._listeners[listener.fileno()] = listener
        self._poller.register(listener, select.EPOLLIN)
        return listener

    def stop_listening(self, listener: socket.socket) -> None:
        """Leaves the file behind, as a process that dies does."""
        while self._accept(listener):
            pass  # those who connected in time still get an answer
        del self._listeners[listener.fileno()]
        listener.close()

    def run(self, handle: Handler) -> None:
        while True:
            events = self._poller.poll(self._seconds_to_deadline())
            # Exits come first: whoever saw a process end must find its memory free.
            for descriptor, _ in sorted(events, key=lambda event: not event[1] & select.EPOLLHUP):
                if descriptor in self._listeners:
                    self._accept(self._listeners[descriptor])
                elif descriptor in self._connections:
                    self._read(self._connections[descriptor], handle)
            while any(self._answer(request, handle) for request in self.blocked):
                pass

    def _seconds_to_deadline(self) -> float | None:
        deadlines = [deadline for deadline in self._blocked.values() if deadline is not None]
        return max(0, min(deadlines) - time.monotonic()) if deadlines else None

    def _accept(self, listener: socket.socket) -> bool:
        try:
            peer, _ = listener.accept()
        except BlockingIOError:
            return False
        peer.settimeout(_SEND_TIMEOUT_SECONDS)
        self._connections[peer.fileno()] = Connection(peer, listener)
        self._poller.register(peer, select.EPOLLIN)
        return True

    def _read(self, connection: Connection, handle: Handler) -> None:
        try:
            data = os.read(connection.socket.fileno(), 1 << 16)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._close(connection)
            return
        connection.unread += data
        while len(connection.unread) >= (start := wire.REQUEST_HEADER.size):
            end = start + wire.REQUEST_HEADER.unpack_from(connection.unread)[0]
            if len(connection.unread) < end:
                return
            body, connection.unread = connection.unread[start:end], connection.unread[end:]
            try:
                request = _parse(connection, body)
            except ValueError:
                self._close(connection)
                return
            self._answer(request, handle)

    def _answer(self, request: Request, handle: Handler) -> bool:
        """Whether the request is done with."""
        try:
            if (reply := handle(request)) is not None:
                request.connection.send(0, reply)
        except NotYet as blocked:
            self._blocked[request] = blocked.deadline
            return False
        except Refused as refusal:
            request.connection.send(refusal.code, os.fsencode(str(refusal)))
        except Exception:
            # One bad call must not reboot the machine under every other client.
            _log.exception("%s %s from pid %d failed", request.verb, request.args, request.caller.pid)
            request.connection.send(Nvml.UNKNOWN, b"the kernel process failed; see its log")
        self._blocked.pop(request, None)
        return True

    def _close(self, connection: Connection) -> None:
        del self._connections[connection.socket.fileno()]
        connection.socket.close()
        for request in [request for request in self._blocked if request.connection is connection]:
            del self._blocked[request]
        if connection.on_close:
            connection.on_close()
