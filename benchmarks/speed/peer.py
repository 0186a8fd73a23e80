"""Another driver's DRA plugin, run on the sandbox's node and found as Kubernetes finds it."""

import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

from benchmarks.speed.plugin_socket import PluginSocket
from benchmarks.speed.stage import NAMESPACE, Stage
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIMS, SLICES, Json
from kubelet_plugin.rpc import dra_pb2, registration_pb2
from sandbox.settings import NODE_NAME

_REGISTRY = "/var/lib/kubelet/plugins_registry"
_SERVICE = "v1.DRAPlugin"
_START_SECONDS = 60


@dataclass(frozen=True)
class Peer:
    stage: Stage
    driver: str
    socket: PluginSocket
    # Each with the name of its pool.
    devices: list[tuple[str, Json]]

    @property
    def shares_devices(self) -> bool:
        return all(device.get("allowMultipleAllocations") for _, device in self.devices)

    def allocate(self, number: int, *, admin_access: bool = False) -> dra_pb2.Claim:
        """A claim on the device of that number, with the driver's default configuration and amounts."""
        pool, device = self.devices[number % len(self.devices)]
        access = {"adminAccess": True} if admin_access else {}
        result: Json = {"request": "gpu", "driver": self.driver, "pool": pool, "device": device["name"]}
        if self.shares_devices:
            amounts = {
                name: capacity.get("requestPolicy", {}).get("default", capacity["value"])
                for name, capacity in device.get("capacity", {}).items()
            }
            result |= {"shareID": str(uuid.uuid4()), "consumedCapacity": amounts}
        request = {"name": "gpu", "exactly": {"deviceClassName": self.driver, **access}}
        body = {"metadata": {"name": self.stage.name("peer")}, "spec": {"devices": {"requests": [request]}}}
        claim = self.stage.kube.create(CLAIMS.path(NAMESPACE), body)
        allocation = {"devices": {"results": [result | access]}}
        return self.stage.commit(claim | {"status": {"allocation": allocation}})


@contextmanager
def running(stage: Stage, driver: str, command: Sequence[str]) -> Iterator[Peer]:
    label = "resource.kubernetes.io/admin-access=true"
    stage.sandbox.run(["kubectl", "label", "--overwrite", "namespace", NAMESPACE, label], check=True)
    with (
        tempfile.NamedTemporaryFile() as log,
        stage.sandbox.popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            yield _await(stage, driver, process, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def _await(stage: Stage, driver: str, process: "subprocess.Popen[bytes]", log: Path) -> Peer:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        endpoint, devices = _endpoint(stage, driver), _devices(stage, driver)
        if endpoint and devices:
            return Peer(stage, driver, PluginSocket(driver, stage.sandbox.path(endpoint)), devices)
        if process.poll() is not None:
            problem = f"ended with status {process.returncode}. --peer-command must stay in the foreground"
            break
        if time.monotonic() > deadline:
            missing = f"device on {NODE_NAME}" if endpoint else f"{_SERVICE} socket in {_REGISTRY}"
            problem = f"has no {missing} after {_START_SECONDS} s. Check its flags, and --peer-driver"
            break
        time.sleep(0.2)
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
    raise GpufracError(f"The plugin of {driver} {problem}. The end of its output:\n{ending}")


def _endpoint(stage: Stage, driver: str) -> str | None:
    for path in filter(Path.is_socket, stage.sandbox.path(_REGISTRY).iterdir()):
        with grpc.insecure_channel(f"unix:{path}") as channel:
            get_info = channel.unary_unary("/pluginregistration.Registration/GetInfo", bytes, bytes)
            try:
                info = registration_pb2.PluginInfo.FromString(get_info(b"", timeout=5))
            except grpc.RpcError:  # It is not listening yet, or no longer.
                continue
        if info.name == driver and _SERVICE in info.supported_versions:
            return info.endpoint or f"{_REGISTRY}/{path.name}"
    return None


def _devices(stage: Stage, driver: str) -> list[tuple[str, Json]]:
    return [
        (spec["pool"]["name"], device)
        for spec in (each["spec"] for each in stage.kube.items(SLICES.path()))
        if spec["driver"] == driver and spec.get("nodeName") == NODE_NAME
        for device in spec.get("devices") or ()
    ]
