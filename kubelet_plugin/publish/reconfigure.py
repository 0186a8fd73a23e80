"""Which shape each GPU should have under the policy, and which it has now.

Allocations are counted against a shape, so a GPU in use keeps its own. That holds across a reboot too, since
allocations do, and so the shapes are stored on disk rather than on the tmpfs.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from dra_driver.names import Burst
from dra_driver.policy import GpuFacts, Policy, PolicyError, PolicyFile
from dra_driver.sharing import Sharing
from kubelet_plugin import metrics
from kubelet_plugin.devices.discovery import Gpu, Machine
from kubelet_plugin.devices.offers import Shape
from kubelet_plugin.events import Reporter
from kubelet_plugin.host.files import Stored
from kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

# How long an idle GPU is withdrawn before it changes, so that an allocation under way shows up first.
_WITHDRAWAL_SECONDS = 2.0


class StoredShapes(Stored):
    shapes: dict[str, Shape] = {}  # noqa: RUF012 - pydantic copies defaults


class PolicyReader:
    """Keeps the last good policy in force while the file is bad."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._file = PolicyFile(settings.policy) if settings.policy else None
        self._default_burst = Burst.ALL if settings.time_sliced_burst else Burst.SM_SHARING
        self._reporter = reporter
        self._latest: Policy | None = None if settings.policy else Policy()
        self._unreadable: str | None = None
        self._last_good: dict[str, Sharing] = {}
        self.problem: str | None = None

    def sharing(self, machine: Machine, node_labels: Mapping[str, str]) -> dict[str, Sharing]:
        """By GPU name. Empty if there has been no good policy yet."""
        try:
            if self._file and (changed := self._file.poll()) is not None:
                self._latest, self._unreadable = changed, None
        except PolicyError as error:
            self._unreadable = str(error)
        problem = self._unreadable
        if self._latest is not None:
            try:
                self._last_good = self._resolve(self._latest, machine, node_labels)
            except PolicyError as error:
                problem = problem or str(error)
        if problem != self.problem:
            if problem:
                self._reporter.tell_node(
                    EventReason.POLICY_INVALID, f"The last good policy stays in force: {problem}"
                )
            else:
                self._reporter.tell_node(
                    EventReason.POLICY_VALID, "The policy file is in force again", warning=False
                )
        self.problem = problem
        metrics.POLICY_VALID.set(problem is None)
        return self._last_good

    def _resolve(
        self, policy: Policy, machine: Machine, node_labels: Mapping[str, str]
    ) -> dict[str, Sharing]:
        gpus = machine.gpus.values()
        described = dict.fromkeys(gpu.description for gpu in gpus)
        by_uuid = policy.resolve([GpuFacts(d.index, d.uuid, d.product) for d in described], node_labels)

        def sharing_of(gpu: Gpu) -> Sharing:
            given = by_uuid[gpu.description.uuid]
            if gpu.mig:  # The rest of its GPU's settings are about dividing it.
                return Sharing(tier=given.tier, reserved=given.reserved, exclude=given.exclude)
            return replace(given, burst=given.burst or self._default_burst)

        return {gpu.name: sharing_of(gpu) for gpu in gpus}


def _with_reservation(shape: Shape, wanted: Sharing) -> Shape:
    """A reservation starts at once, or other tenants could keep the GPU in use for ever."""
    leaving_its_tier = shape.sharing.reserved and shape.sharing.tier != wanted.tier
    return replace(shape, sharing=replace(shape.sharing, reserved=wanted.reserved or leaving_its_tier))


class Shapes:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.current = (StoredShapes.load(path) or StoredShapes()).shapes
        # For each GPU about to change: since when the API server has been seen not to offer it.
        self.withdrawn: dict[str, float | None] = {}
        self._deferred: dict[str, Shape] = {}

    def move_towards(self, wanted: Mapping[str, Shape], in_use: Callable[[str], bool]) -> None:
        shapes = dict(self.current)
        withdrawn: dict[str, float | None] = {}
        for gpu, shape in wanted.items():
            if gpu not in shapes or (shapes[gpu].sharing.exclude and not in_use(gpu)):
                shapes[gpu] = shape
            shapes[gpu] = _with_reservation(shapes[gpu], shape.sharing)
            if shapes[gpu] == shape:
                continue
            since = self.withdrawn.get(gpu)
            if in_use(gpu):
                if self._deferred.get(gpu) != shape:
                    log.info("%s keeps its old sharing settings until it is idle", gpu)
                self._deferred[gpu] = shape
            elif since is not None and time.monotonic() - since >= _WITHDRAWAL_SECONDS:
                log.info("%s takes its new sharing settings", gpu)
                shapes[gpu] = shape
            else:
                withdrawn[gpu] = since
        if shapes != self.current:
            try:
                StoredShapes(shapes=shapes).save(self._path)
            except GpufracError as error:
                log.error("%s; after a restart, a GPU in use may get new sharing settings", error)
        self.current, self.withdrawn = shapes, withdrawn

    def saw_published(self) -> None:
        now = time.monotonic()
        self.withdrawn = {gpu: now if since is None else since for gpu, since in self.withdrawn.items()}
