"""The least that a driver which keeps its state on disk must do for a prepare.

That is one GET of the claim over kept-alive TLS, one 2 KiB write with fsync and rename, and one empty round
trip to a grpcio server in another process. Run as a module, this is that server.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

from dra_driver.kube import Kube
from sandbox.settings import default_cache


@contextmanager
def floor(kube: Kube) -> Iterator[Callable[[str], None]]:
    """Yields a function that does it once, for the claim at an API path."""
    # The cache is on a disk, as the kubelet's directory is; the temporary directory may not be.
    with (
        tempfile.TemporaryDirectory(dir=default_cache()) as directory,
        subprocess.Popen([sys.executable, "-m", __name__, f"{directory}/s"], stdin=subprocess.PIPE),
        grpc.insecure_channel(f"unix:{directory}/s") as channel,
    ):
        call = channel.unary_unary("/floor/Empty", bytes, bytes)
        call(b"", timeout=60, wait_for_ready=True)

        def once(claim_path: str) -> None:
            kube.read(claim_path)
            with (temporary := Path(directory, "new")).open("wb", buffering=0) as file:
                file.write(bytes(2048))
                os.fsync(file.fileno())
            temporary.replace(Path(directory, "state"))
            call(b"")

        yield once


if __name__ == "__main__":
    methods: "dict[str, grpc.RpcMethodHandler[bytes, bytes]]"
    methods = {"Empty": grpc.unary_unary_rpc_method_handler(lambda request, context: b"")}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("floor", methods)])
    server.add_insecure_port(f"unix:{sys.argv[1]}")
    server.start()
    sys.stdin.read()
