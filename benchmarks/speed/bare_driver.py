"""The least that any DRA driver for NVIDIA GPUs must do for a pod, as a baseline for gpufrac's.

It reads no claim, stores nothing, has no webhook and sets no limit. Each prepare only names the node's
CDI device for NVIDIA's libraries, so what it adds to a start is Kubernetes' and the runtime's own work.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from benchmarks.speed.stage import NAMESPACE, Stage
from dra_driver.errors import GpufracError
from dra_driver.kube import CLAIM_TEMPLATES, CLASSES, SLICES
from kubelet_plugin.prepare.cdi import DRIVER_DEVICE
from kubelet_plugin.rpc import dra_pb2, registration_pb2
from sandbox.settings import NODE_NAME

# Of the driver, and of its slice, class and template.
NAME = "bare.invalid"
_DEVICES = 64
_SOCKET = "/var/lib/kubelet/plugins_registry/bare.sock"


@contextmanager
def bare_driver(stage: Stage) -> Iterator[None]:
    devices = [{"name": f"device-{number}"} for number in range(_DEVICES)]
    pool = {"name": NAME, "generation": 1, "resourceSliceCount": 1}
    request = {"name": "gpu", "exactly": {"deviceClassName": NAME}}
    specs = {
        SLICES.path(): {"driver": NAME, "nodeName": NODE_NAME, "pool": pool, "devices": devices},
        CLASSES.path(): {"selectors": [{"cel": {"expression": f'device.driver == "{NAME}"'}}]},
        CLAIM_TEMPLATES.path(NAMESPACE): {"spec": {"devices": {"requests": [request]}}},
    }
    with _registered(stage):
        for path, spec in specs.items():
            stage.kube.create(path, {"metadata": {"name": NAME}, "spec": spec})
        try:
            yield
        finally:
            for path in specs:
                stage.kube.delete(f"{path}/{NAME}")


@contextmanager
def _registered(stage: Stage) -> Iterator[None]:
    registered = threading.Event()

    def notified(request: bytes, context: object) -> bytes:
        registered.set()
        return b""

    services = {
        "pluginregistration.Registration": {"GetInfo": _info, "NotifyRegistrationStatus": notified},
        f"{dra_pb2.DESCRIPTOR.package}.DRAPlugin": {
            "NodePrepareResources": _prepare,
            "NodeUnprepareResources": _unprepare,
        },
    }
    server = grpc.server(ThreadPoolExecutor(4))
    for service, methods in services.items():
        handlers: dict[str, Any] = {
            name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.add_insecure_port(f"unix:{stage.sandbox.path(_SOCKET)}")
    server.start()
    try:
        if not registered.wait(60):
            raise GpufracError("the kubelet did not register the bare driver")
        yield
    finally:
        server.stop(None).wait()


def _info(request: bytes, context: object) -> bytes:
    info = registration_pb2.PluginInfo(
        type="DRAPlugin", name=NAME, endpoint=_SOCKET, supported_versions=["v1.DRAPlugin"]
    )
    return info.SerializeToString()


def _prepare(request: bytes, context: object) -> bytes:
    response = dra_pb2.NodePrepareResourcesResponse()
    for claim in dra_pb2.NodePrepareResourcesRequest.FromString(request).claims:
        response.claims[claim.uid].devices.add(request_names=["gpu"], cdi_device_ids=[DRIVER_DEVICE])
    return response.SerializeToString()


def _unprepare(request: bytes, context: object) -> bytes:
    response = dra_pb2.NodeUnprepareResourcesResponse()
    for claim in dra_pb2.NodeUnprepareResourcesRequest.FromString(request).claims:
        response.claims.get_or_create(claim.uid)
    return response.SerializeToString()
