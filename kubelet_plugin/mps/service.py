"""The plugin's side of MPS: gives a share its namespace, and tells which daemon and server are running."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from dra_driver.errors import GpufracError
from dra_driver.names import Mode
from kubelet_plugin.devices.offers import Offer
from kubelet_plugin.mps import directories
from kubelet_plugin.mps.availability import Availability
from kubelet_plugin.mps.control import Control, Server, ServerStartError, server_of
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
        self._unusable: dict[str, dict[Mode, str]] = {}
        self.use(control)

    def use(self, control: Control) -> None:
        """For a daemon of another protocol, of which nothing is known yet."""
        self._control = control
        self._availability = Availability(self.layout, control)

    def check(self, offers: Collection[Offer], idle: Collection[str], down: Collection[str] = ()) -> bool:
        """Call it every few seconds. True if an answer of `why_unusable` has changed.

        `idle` names the healthy GPUs that have no share, where a server may be started as a probe.
        `down` names those that would keep a server from starting, so that none is given them.
        """
        self._availability.check(offers, idle, down)
        unusable = {
            offer.gpu.name: why for offer in offers if (why := self._availability.why_unusable(offer))
        }
        changed, self._unusable = unusable != self._unusable, unusable
        return changed

    def why_unusable(self, gpu: str) -> Mapping[Mode, str]:
        """The modes in which MPS has lastingly kept claims on this GPU from being prepared. Never waits."""
        return self._unusable.get(gpu, {})

    def provide(self, share: Share, patience: Callable[[], float]) -> str:
        """Makes MPS ready for the share, trying until `patience()` seconds run out. Returns its instance."""
        while True:
            try:
                return self._provide(share, share.uuid)
            except GpufracError:
                if patience() <= 0:
                    raise
            time.sleep(0.2)

    def restore(self, share: Share) -> str:
        """`provide`, for a container that is already running: one try, and its GPU may be gone."""
        return self._provide(share, None)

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
            directories.remove(self.layout, access.directory)

    def state(self, *, with_servers: bool) -> MpsState | None:
        """None while MPS is down. Raises GpufracError if that cannot be told."""
        try:
            state = MpsState(self.layout.generation(), self._control.servers() if with_servers else {})
        except MpsSilentError:
            raise
        except MpsDownError:
            return None
        self._availability.saw(state.servers)
        return state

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

    def _provide(self, share: Share, uuid: str | None) -> str:
        assert share.mps is not None
        generation = self.layout.generation()
        if share.mode is not Mode.SM_SHARING:
            return generation
        with self.layout.locked():
            if share.mps.directory:
                self.layout.want(share.mps)
            try:
                server = self._control.ensure(share.mps, uuid)
            except ServerStartError:
                self._availability.doubt()
                raise
        self._availability.saw({server_of(share.mps): server})
        if server.faulted:
            raise GpufracError(
                "the MPS server has faulted, and takes no clients until the affected ones exit"
            )
        return MpsState(generation, {server_of(share.mps): server}).instance_for(share)
