"""The plugin's HTTP port: probes for the kubelet and metrics for Prometheus."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import disable_created_metrics, make_wsgi_app

from dra_driver.errors import GpufracError


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    # An old and a new plugin overlap in an upgrade, and may share the host's network.
    allow_reuse_port = True

    def server_bind(self) -> None:
        # The base class would look up the host's name, which can take many seconds.
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = "gpufrac", self.server_address[1]
        self.setup_environ()


class _DualStackServer(_Server):
    address_family = socket.AF_INET6


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def serving_status(address: str, port: int, checks: Mapping[str, Callable[[], None]]) -> Iterator[None]:
    """Serves /metrics, and each of `checks` at its path: 200, or 503 with the GpufracError that it raises."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    metrics = make_wsgi_app()

    def application(environment: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        path = environment["PATH_INFO"]
        if path == "/metrics":
            body: Iterable[bytes] = metrics(environment, start)
            return body
        status, text = ("200 OK", "ok") if path in checks else ("404 Not Found", "not found")
        try:
            checks.get(path, lambda: None)()
        except GpufracError as error:
            status, text = "503 Service Unavailable", str(error)
        start(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{text}\n".encode()]

    ipv6 = ":" in address or (not address and socket.has_dualstack_ipv6())
    try:
        server = (_DualStackServer if ipv6 else _Server)((address, port), _QuietHandler)
    except OSError as error:
        raise GpufracError(f"cannot listen on port {port}: {error.strerror}: change --status-port") from error
    with server:
        server.set_app(application)
        threading.Thread(target=server.serve_forever, args=(5,), name="status", daemon=True).start()
        yield
