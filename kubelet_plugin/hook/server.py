"""The socket that the hook calls. Hooks written by any earlier release must keep working against it."""

import logging
import os
import re
import socket
import socketserver
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from dra_driver.errors import GpufracError

log = logging.getLogger(__name__)

LARGEST_REQUEST = 1 << 20
_LONGEST_REPLY = 2000
_CHUNK = 1 << 15
_PATIENCE_SECONDS = 5
_SPARE_THREADS = 4
_ONLY_FROM_CRI_O = "io.kubernetes.cri-o.SandboxID"
_HEADER = re.compile(rb"gpufrac-hook/1 ([0-9A-Za-z-]{1,64}) ([0-9]{1,8})")


class _OciState(BaseModel, cache_strings=False):
    id: str = Field(min_length=1, max_length=256)
    pid: int = Field(gt=0)
    annotations: dict[str, str] | None = None


@dataclass(frozen=True)
class HookRequest:
    claim_uid: str
    share_index: int
    container_id: str
    pid: int
    container_name: str
    pod_namespace: str
    pod_name: str
    pod_uid: str


def parse_request(data: bytes) -> HookRequest:
    if len(data) > LARGEST_REQUEST:
        raise GpufracError("the hook's request is larger than 1 MiB")
    first_line, _, rest = data.partition(b"\n")
    if not (header := _HEADER.fullmatch(first_line)):
        raise GpufracError("this is not a request from gpufrac-hook")
    try:
        state = _OciState.model_validate_json(rest)
    except ValidationError as error:
        raise GpufracError(f"the container's OCI state is unusable: {error.errors()[0]['msg']}") from None

    found = state.annotations or {}
    if _ONLY_FROM_CRI_O in found:
        # CRI-O passes on the pod's own annotations, which may pose as containerd's. It writes its own last.
        found = {key: value for key, value in found.items() if not key.startswith("io.kubernetes.cri.")}

    def annotation(containerd: str, cri_o: str) -> str:
        return found.get(f"io.kubernetes.cri.{containerd}") or found.get(f"io.kubernetes.{cri_o}", "")

    return HookRequest(
        claim_uid=header[1].decode(),
        share_index=int(header[2]),
        container_id=state.id,
        pid=state.pid,
        container_name=annotation("container-name", "container.name"),
        pod_namespace=annotation("sandbox-namespace", "pod.namespace"),
        pod_name=annotation("sandbox-name", "pod.name"),
        pod_uid=annotation("sandbox-uid", "pod.uid"),
    )


class HookServer(socketserver.UnixStreamServer):
    """`admit` returns to let the container start, and raises to keep it from starting."""

    request_queue_size = 512

    def __init__(self, path: Path, admit: Callable[[HookRequest], None]) -> None:
        path.unlink(missing_ok=True)
        super().__init__(str(path), _Handler)
        path.chmod(0o600)
        self.admit = admit
        self._counting = threading.Lock()
        self._free_threads = 0

    def start(self) -> None:
        """Threads wait in `accept`, so that a hook is neither handed on nor waits for one to start."""
        self._count_free(+1)
        threading.Thread(target=self._serve, name="hook", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                connection, _ = self.get_request()
            except OSError as error:
                log.warning("cannot accept a hook: %s", error)
                time.sleep(1)
                continue
            with connection:
                if self._count_free(-1) == 0:
                    self.start()
                if self.verify_request(connection, ""):
                    self.finish_request(connection, "")
            with self._counting:
                if self._free_threads >= _SPARE_THREADS:
                    return
                self._free_threads += 1

    def _count_free(self, change: int) -> int:
        with self._counting:
            self._free_threads += change
            return self._free_threads

    def verify_request(self, request: object, client_address: object) -> bool:
        assert isinstance(request, socket.socket)
        _, uid, _ = struct.unpack("iII", request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return uid in (0, os.geteuid())


class _Handler(socketserver.BaseRequestHandler):
    server: HookServer
    request: socket.socket

    def handle(self) -> None:
        try:
            self.request.settimeout(_PATIENCE_SECONDS)
            data = bytearray()
            while len(data) <= LARGEST_REQUEST and (more := self.request.recv(_CHUNK)):
                data += more
            self.request.sendall(f"{self._answer(bytes(data))}\n".encode())
        except OSError as error:
            log.warning("a hook went away: %s", error)

    def _answer(self, data: bytes) -> str:
        try:
            self.server.admit(parse_request(data))
        except GpufracError as error:
            reason = str(error)
        except Exception as error:
            log.exception("the hook's request failed")
            reason = f"internal error: {error!r}"
        else:
            return "ok"
        return " ".join(reason.split()).encode()[:_LONGEST_REPLY].decode(errors="ignore")
