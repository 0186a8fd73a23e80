"""The plugin's life: wait for the driver, register, take over the node, and serve until told to stop.

One plugin owns a node at a time. In a rolling update the new one registers and reports ready beside the old
one, but holds its calls until it has the node's lock. Only then does it load records and publish. One
that could offer no GPU does not get ready, so the update stops there.
"""

import logging
import os
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from prometheus_client import REGISTRY

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.errors import GpufracError
from dra_driver.kube import Kube
from dra_driver.names import NO_GPU
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.events import Reporter
from kubelet_plugin.host.cgroups import Hierarchy
from kubelet_plugin.host.files import try_to_lock
from kubelet_plugin.host.startup import wait_for_driver
from kubelet_plugin.monitoring.server import serving_status
from kubelet_plugin.node import Node
from kubelet_plugin.prepare.readiness import rehearse
from kubelet_plugin.publish.publisher import withdraw_slices
from kubelet_plugin.publish.reconfigure import Shapes
from kubelet_plugin.publish.withheld import Notices
from kubelet_plugin.rpc.server import Endpoints
from kubelet_plugin.rpc.service import DraService
from kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

_REHEARSAL_SECONDS = 10


class Plugin:
    def __init__(self, settings: Settings, kube: Kube, stop: threading.Event) -> None:
        self._settings = settings
        self._kube = kube
        self._stop = stop
        self._node: Future[Node] = Future()
        self._service = DraService(self._node)
        self._endpoints = Endpoints(settings, self._service)
        self._lock = _NodeLock(settings.state_dir)
        self._running = ExitStack()
        self._serving = self._ready = False
        self._failure: BaseException | None = None
        self._not_ready = "waiting for the NVIDIA driver"
        self._notices: Notices | None = None

    def run(self) -> None:
        """Returns when `stop` is set, or raises what the plugin could not go on without."""
        settings = self._settings
        checks = {"/readyz": self._require_ready, "/healthz": self._require_alive}
        with serving_status(settings.status_address, settings.status_port, checks), self._running:
            try:
                if driver := wait_for_driver(
                    settings.driver_root,
                    settings.host_driver_root,
                    self._stop,
                    self._without_driver,
                    settings.dev_root,
                    self._note_reason,
                ):
                    hierarchy = Hierarchy.find(settings.cgroup_backend)
                    names = Shapes(settings.shapes_file).current
                    self._own(
                        Hardware(
                            *driver,
                            hierarchy,
                            lift_own_limit=True,
                            earlier_names=names,
                            with_mig=settings.mig,
                        )
                    )
            finally:
                if not self._node.done():
                    self._node.set_exception(GpufracError("the plugin is stopping"))
        if self._failure:
            raise self._failure

    def _own(self, hardware: Hardware) -> None:
        log.info("found %d GPUs under driver %s", len(hardware.devices), hardware.machine.driver_version)
        self._service.driver_missing = False
        if self._notices:
            self._notices.update({})
        if not self._is_fit_to_replace(hardware):
            return
        self._serve()
        self._ready = True
        if self._lock.wait(self._stop):
            node = Node(self._settings, self._kube, hardware)
            node.start(self._fail)
            REGISTRY.register(node.usage)
            self._node.set_result(node)
            self._stop.wait()

    def _is_fit_to_replace(self, hardware: Hardware) -> bool:
        """Waits, unready, while another plugin runs and ours fails its rehearsal. False if told to stop."""
        while not self._lock.try_to_take() and (why := rehearse(self._settings, hardware)):
            self._not_ready = (
                f"leaving the node to the running plugin, since no GPU would be on offer: {why.message}"
            )
            log.error("%s", self._not_ready)
            if self._stop.wait(_REHEARSAL_SECONDS):
                return False
        return True

    def _note_reason(self, reason: str) -> None:
        self._not_ready = f"waiting for the NVIDIA driver: {reason}"

    def _without_driver(self) -> None:
        """Pods must still be able to end, or the drain before the reboot that fixes the driver would hang."""
        if self._lock.try_to_take():
            self._service.driver_missing = True
            self._serve()
            node = self._settings.node_name
            if self._notices is None:
                (reporter := Reporter(self._kube, node)).start()
                self._notices = Notices(node, reporter)
            why = Withheld(WithheldReason.DRIVER, self._not_ready)
            self._notices.update({NO_GPU: why})
            withdraw_slices(self._kube, node, why)

    def _serve(self) -> None:
        if not self._serving:
            self._running.enter_context(self._endpoints.serving())
            self._serving = True

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._stop.set()

    def _require_ready(self) -> None:
        if not self._ready:
            raise GpufracError(self._not_ready)
        if self._node.done() and (problem := self._node.result().inventory.problem):
            raise GpufracError(f"no GPU is on offer: {problem}")

    def _require_alive(self) -> None:
        if self._serving:
            self._endpoints.check()
        if self._node.done() and not self._settings.hook_socket.is_socket():
            raise GpufracError(f"{self._settings.hook_socket} is gone")


class _NodeLock:
    """Once taken it lasts until the process ends, and so outlasts every thread that might still write."""

    def __init__(self, state_dir: Path) -> None:
        try:
            state_dir.mkdir(parents=True, exist_ok=True)
            state_dir.chmod(0o700)
            self._descriptor = os.open(state_dir / "plugin.lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise GpufracError(f"cannot use {state_dir}: {error.strerror}: the plugin needs root") from error

    def try_to_take(self) -> bool:
        return try_to_lock(self._descriptor)

    def wait(self, stop: threading.Event) -> bool:
        """False if `stop` is set first."""
        if not self.try_to_take():
            log.info("waiting for the plugin that owns this node to stop")
        while not self.try_to_take():
            if stop.wait(0.05):
                return False
        return True
