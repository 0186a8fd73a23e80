"""The least that a driver which keeps its state on disk must do for a prepare.

That is one GET of the claim over kept-alive TLS, one 2 KiB write with fsync and rename, and one empty round
trip to a grpcio server in another process. Run as a module, this is that server.

gpufrac does no fsync, so there is also a floor without one, whose write goes to the node's /run.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc

from benchmarks.speed.stage import Stage
from sandbox.settings import default_cache


@dataclass(frozen=True)
class Floor:
    """Each does it once, for the claim at an API path."""

    synced: Callable[[str], None]
    unsynced: Callable[[str], None]


@contextmanager
def floor(stage: Stage) -> Iterator[Floor]:
    # The cache is on a disk, as the kubelet's directory is; the temporary directory may not be.
    with (
        tempfile.TemporaryDirectory(dir=default_cache()) as directory,
        # On a disk, a rename over a file can start a flush even without fsync.
        tempfile.TemporaryDirectory(dir=stage.sandbox.path("/run")) as in_memory,
        subprocess.Popen([sys.executable, "-m", __name__, f"{directory}/s"], stdin=subprocess.PIPE),
        grpc.insecure_channel(f"unix:{directory}/s") as channel,
    ):
        call = channel.unary_unary("/floor/Empty", bytes, bytes)
        call(b"", timeout=60, wait_for_ready=True)

        def once(folder: str, claim_path: str, *, sync: bool) -> None:
            stage.kube.read(claim_path)
            with (temporary := Path(folder, "new")).open("wb", buffering=0) as file:
                file.write(bytes(2048))
                if sync:
                    os.fsync(file.fileno())
            temporary.replace(Path(folder, "state"))
            call(b"")

        yield Floor(partial(once, directory, sync=True), partial(once, in_memory, sync=False))


if __name__ == "__main__":
    methods: "dict[str, grpc.RpcMethodHandler[bytes, bytes]]"
    methods = {"Empty": grpc.unary_unary_rpc_method_handler(lambda request, context: b"")}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("floor", methods)])
    server.add_insecure_port(f"unix:{sys.argv[1]}")
    server.start()
    sys.stdin.read()
