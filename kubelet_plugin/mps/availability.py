"""Which modes could not be prepared on a GPU, because of MPS. Only a failure that lasts counts."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from dra_driver.errors import GpufracError
from dra_driver.names import Burst, Mode
from kubelet_plugin.claims.plan import server_name
from kubelet_plugin.devices.offers import Offer
from kubelet_plugin.mps import directories
from kubelet_plugin.mps.control import Control, Server
from kubelet_plugin.mps.layout import Layout, MpsDownError

# Longer than a restart of the daemon, or of its supervisor's pod.
_DOWN_SECONDS = 30
_PROBE_AGAIN_SECONDS = 60


class Availability:
    def __init__(self, layout: Layout, control: Control) -> None:
        self._layout = layout
        self._control = control
        self._down_since: float | None = None
        self._down: str | None = None
        # Since when the daemon, although it runs, has failed the probe's commands, and how.
        self._refused_since: float | None = None
        self._refusal = ""
        # Whether a server has started, and the UUIDs of the GPUs on which the probe's did not.
        self._proven = False
        self._failed: frozenset[str] = frozenset()
        self._probe_due = 0.0
        self._probed_generation: str | None = None
        self._servers: Mapping[str, Server] = {}
        self._servers_in_use: set[str] = set()

    def saw(self, servers: Mapping[str, Server]) -> None:
        self._servers = {**self._servers, **servers}
        if ready := [server for server in servers.values() if server.ready]:
            self._proven, self._refused_since = True, None
            self._failed = frozenset(
                uuid for uuid in self._failed if not any(server.serves(uuid) for server in ready)
            )

    def doubt(self) -> None:
        """A claim got no server, so an earlier success no longer counts."""
        self._proven = False

    def check(self, offers: Collection[Offer], idle: Collection[str], down: Collection[str] = ()) -> None:
        sharing = [each.gpu for each in offers if Mode.SM_SHARING in each.modes and each.gpu.name not in down]
        if offers:
            self._layout.offer_gpus(gpu.uuid for gpu in sharing)
        self._servers_in_use = {each.partition("/")[0] for each in self._layout.wanted_directories()}
        try:
            generation = self._layout.generation()
        except MpsDownError as error:
            if self._down_since is None:
                self._down_since = time.monotonic()
            if time.monotonic() - self._down_since >= _DOWN_SECONDS:
                self._down = str(error)
            return
        self._down_since = self._down = None
        if any(self._layout.set_aside.glob("*")):
            with self._layout.locked():
                directories.put_back(self._layout)

        uuids = [gpu.uuid for gpu in sharing if gpu.name in idle]
        # A legacy server opens every GPU, and would take memory from a container that has a whole one.
        disturbs = not self._control.chooses_gpus and any(offer.gpu.name not in idle for offer in offers)
        due = time.monotonic() >= self._probe_due or generation != self._probed_generation
        if due and self._unproven(uuids) and (self._failed or not disturbs):
            self._probe(uuids, generation)
        elif self._refused_since is not None:
            with suppress(GpufracError):  # A question disturbs nobody.
                self._control.servers()
                self._refused_since = None

    def why_unusable(self, offer: Offer) -> dict[Mode, str]:
        if self._down:
            needing = [Mode.SM_SHARING, *([Mode.TIME_SLICING] if offer.burst is Burst.ALL else [])]
            return {mode: self._down for mode in needing if mode in offer.modes}
        if Mode.SM_SHARING not in offer.modes:
            return {}
        if self._refused_since is not None and time.monotonic() - self._refused_since >= _DOWN_SECONDS:
            return {Mode.SM_SHARING: f"{self._refusal}: delete this node's `gpufrac mps` pod to replace it"}
        if offer.gpu.uuid in self._failed or (self._failed and not self._proven):
            return {Mode.SM_SHARING: f"an MPS server does not start: see the logs in {self._layout.logs}"}
        name = server_name(offer)
        server = self._servers.get(name) if name in self._servers_in_use else None
        if server and not server.serves(offer.gpu.uuid):
            return {
                Mode.SM_SHARING: f"the MPS server {name} started without this GPU, and can take it only "
                "when the node's other sm-sharing pods have ended"
            }
        return {}

    def _unproven(self, uuids: list[str]) -> list[str]:
        return [uuid for uuid in uuids if not self._proven or uuid in self._failed]

    def _probe(self, uuids: list[str], generation: str) -> None:
        try:
            with self._layout.locked():
                self.saw(self._control.servers())
                uuids = self._unproven(uuids)
                working = self._control.probe(uuids) if uuids else []
            if self._layout.generation() != generation:
                return
        except GpufracError as error:  # It says nothing about servers.
            self._refusal = f"the MPS daemon does not take commands ({error})"
            if self._refused_since is None:
                self._refused_since = time.monotonic()
            return
        self._refused_since = None
        self._proven = self._proven or bool(working)
        self._failed = self._failed.union(uuids).difference(working)
        self._probe_due, self._probed_generation = time.monotonic() + _PROBE_AGAIN_SECONDS, generation
