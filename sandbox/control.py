"""The control socket's protocol: one JSON request, then lines of progress, then a result or an error."""

import contextlib
import json
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from dra_driver.errors import GpufracError

Progress = Callable[[str], None]
Handler = Callable[[dict[str, Any], Progress], Any]


def call(connection: socket.socket, request: dict[str, Any], progress: Progress) -> Any:
    """Raises ConnectionError if the supervisor goes away."""
    connection.sendall(json.dumps(request).encode() + b"\n")
    with connection.makefile() as replies:
        for reply in map(json.loads, replies):
            if "error" in reply:
                raise GpufracError(reply["error"])
            if "result" in reply:
                return reply["result"]
            progress(reply["progress"])
    raise ConnectionResetError


def serve(listener: socket.socket, handler: Handler) -> NoReturn:
    # Listening again makes this process the peer that clients see, which is how they find the namespaces.
    listener.listen()
    while True:
        threading.Thread(target=_answer, args=(listener.accept()[0], handler), daemon=True).start()


def _answer(connection: socket.socket, handler: Handler) -> None:
    def send(**reply: Any) -> None:
        # An operation runs to its end even if its client has left.
        with contextlib.suppress(OSError):
            connection.sendall(json.dumps(reply).encode() + b"\n")

    with connection, connection.makefile() as requests:
        if not (line := requests.readline()):
            return
        try:
            send(result=handler(json.loads(line), lambda message: send(progress=message)))
        except GpufracError as error:
            send(error=str(error))
        except Exception:
            send(error=f"The sandbox's supervisor failed:\n{traceback.format_exc()}")
