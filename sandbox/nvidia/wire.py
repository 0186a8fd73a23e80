"""The private protocol between the driver's C clients and the kernel process; native/wire.h is its twin.

A request is a length, then strings that each end in NUL: the caller's driver root, its device nodes, its
environment, a verb and arguments. A reply is a code, a length and bytes laid out as the C caller needs them.
"""

import os
import socket
import struct
from pathlib import Path

from sandbox.linux import short_address

SOCKET = Path("run/nvidia-simulator/kernel.sock")
# A second name for it, by driver version. NVIDIA's own toolkit mounts this into containers, as firmware.
FIRMWARE = "lib/firmware/nvidia/{}/gsp_simulator.bin"
ALL_DEVICES = "*"

REQUEST_HEADER = struct.Struct("=I")
REPLY_HEADER = struct.Struct("=iI")


def call(root: Path, verb: str, *args: str, timeout: float = 30) -> tuple[int, bytes]:
    """One request to the kernel process of `root`. Raises OSError if it does not answer."""
    body = b"".join(os.fsencode(field) + b"\0" for field in (str(root), ALL_DEVICES, "", verb, *args))
    with socket.socket(socket.AF_UNIX) as connection, short_address(root / SOCKET) as address:
        connection.settimeout(timeout)
        connection.connect(address)
        connection.sendall(REQUEST_HEADER.pack(len(body)) + body)
        with connection.makefile("rb") as replies:
            header = replies.read(REPLY_HEADER.size)
            if len(header) < REPLY_HEADER.size:
                raise ConnectionResetError("the kernel process hung up")
            code, length = REPLY_HEADER.unpack(header)
            return code, replies.read(length)
