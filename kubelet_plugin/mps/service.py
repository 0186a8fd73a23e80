"""The plugin's side of MPS: gives a share its namespace, and tells which daemon and server are running."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from kubelet_plugin.mps.control import Control, Server, server_of
from kubelet_plugin.mps.layout import Layout, MpsDownError, MpsSilentError
from kubelet_plugin.records import MpsAccess, Share

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MpsState:
    generation: str
    servers: Mapping[str, Server]

    def server_for(self, share: Share) -> Server | None:
        """None if it has none running, or like a time-sliced share needs none."""
        return self.servers.get(server_of(share.mps)) if share.mps and share.mode is Mode.SM_SHARING else None

    def instance_for(self, share: Share) -> str:
        """Changes whenever a client of this share would have lost its connection."""
        server = self.server_for(share)
        return f"{self.generation}/{server.pid}" if server else self.generation


class MpsService:
    def __init__(self, layout: Layout, control: Control) -> None:
        self.layout = layout
        self._control = control

    def provide(self, share: Share, patience: Callable[[], float]) -> str:
        """Makes MPS ready for the share, trying until `patience()` seconds run out. Returns its instance."""
        while True:
            try:
                return self._provide(share)
            except GpufracError:
                if patience() <= 0:
                    raise
            time.sleep(0.2)

    def require(self, share: Share, patience: Callable[[], float]) -> None:
        """`provide`, for a caller that needs no instance."""
        if share.mode is Mode.SM_SHARING or not self.layout.is_ready():
            self.provide(share, patience)

    def withdraw(self, access: MpsAccess) -> None:
        """Succeeds whatever state MPS is in, which must not keep a pod from ending."""
        if not access.directory:
            return
        with self.layout.locked():
            self.layout.forget(access)
            try:
                self.layout.generation()
                self._control.remove_namespace(access)
            except GpufracError as error:
                log.warning("MPS namespace %s stays until the daemon restarts: %s", access.directory, error)
            shutil.rmtree(self.layout.pipe / access.directory, ignore_errors=True)

    def state(self, *, with_servers: bool) -> MpsState | None:
        """None while MPS is down. Raises GpufracError if that cannot be told."""
        try:
            return MpsState(self.layout.generation(), self._control.servers() if with_servers else {})
        except MpsSilentError:
            raise
        except MpsDownError:
            return None

    def stop_unused_servers(self, in_use: Callable[[], set[str]]) -> None:
        """An idle server still holds a context on each GPU."""
        with self.layout.locked():
            for name in self._control.servers().keys() - in_use():
                self._control.remove_server(name)

    def terminate_client(self, server: Server, pid: int) -> None:
        """Before a signal: a client killed with work in flight can hang the server's other clients."""
        try:
            self._control.terminate_client(server, pid)
        except GpufracError as error:
            log.warning("cannot detach process %d from MPS: %s", pid, error)

    def _provide(self, share: Share) -> str:
        assert share.mps is not None
        generation = self.layout.generation()
        if share.mode is not Mode.SM_SHARING:
            return generation
        with self.layout.locked():
            if share.mps.directory:
                self.layout.want(share.mps)
            server = self._control.ensure(share.mps)
        if server.faulted:
            raise GpufracError(
                "the MPS server has faulted, and takes no clients until the affected ones exit"
            )
        return MpsState(generation, {server_of(share.mps): server}).instance_for(share)
