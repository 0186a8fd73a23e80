"""The plugin's life: wait for the driver, register, take over the node, and serve until told to stop.

One plugin owns a node at a time. In a rolling update the new one registers and reports ready beside the old
one, but holds its calls until it has the node's lock. Only then does it load records and publish.
"""

import fcntl
import logging
import os
import threading
from concurrent.futures import Future

from prometheus_client import REGISTRY

from dra_driver.errors import GpufracError
from dra_driver.kube import Kube
from kubelet_plugin.cgroups import Hierarchy
from kubelet_plugin.discovery import Hardware, wait_for_driver
from kubelet_plugin.node import Node
from kubelet_plugin.rpc.server import Endpoints
from kubelet_plugin.rpc.service import DraService
from kubelet_plugin.settings import Settings
from kubelet_plugin.status_server import serving_status

log = logging.getLogger(__name__)


def run_plugin(settings: Settings, kube: Kube, stop: threading.Event) -> None:
    node: Future[Node] = Future()
    endpoints = Endpoints(settings, DraService(node))
    serving = threading.Event()
    failures: list[BaseException] = []

    def ready() -> None:
        if not serving.is_set():
            raise GpufracError("waiting for the NVIDIA driver")

    def alive() -> None:
        if serving.is_set():
            endpoints.check()
        if node.done() and not settings.hook_socket.is_socket():
            raise GpufracError(f"{settings.hook_socket} is gone")

    def fail(error: BaseException) -> None:
        failures.append(error)
        stop.set()

    with serving_status(settings.status_address, settings.status_port, {"/readyz": ready, "/healthz": alive}):
        if (driver := wait_for_driver(settings.driver_root, settings.host_driver_root, stop)) is None:
            return
        hardware = Hardware(*driver, Hierarchy.find(settings.cgroup_backend))
        log.info("found %d GPUs under driver %s", len(hardware.devices), hardware.machine.driver_version)
        with endpoints.serving():
            serving.set()
            if _take_node(settings, stop):
                owned = Node(settings, kube, hardware)
                owned.start(fail)
                REGISTRY.register(owned.usage)
                node.set_result(owned)
                stop.wait()
            else:
                node.set_exception(GpufracError("the plugin is stopping"))
    if failures:
        raise failures[0]


def _take_node(settings: Settings, stop: threading.Event) -> bool:
    """The lock lasts until the process ends, and so outlasts every thread that might still write."""
    settings.state_dir.mkdir(parents=True, exist_ok=True)
    settings.state_dir.chmod(0o700)
    lock = os.open(settings.state_dir / "plugin.lock", os.O_CREAT | os.O_RDWR, 0o600)
    announced = False
    while not stop.is_set():
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not announced:
                log.info("waiting for the plugin that owns this node to stop")
            announced = True
            stop.wait(0.05)
        else:
            return True
    return False
