"""What the controller is assembled from: its settings, what its parts share, and the shape of a part."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from controller.cluster.feature_gates import CapacityGate
from controller.cluster.gpus import Inventory
from controller.cluster.leader import Leader
from controller.cluster.policy import PolicyKeeper
from controller.cluster.view import ClusterView
from controller.serving.review import Review, Verdict, Webhook
from dra_driver.kube import Kube
from dra_driver.room.settings import ANNOTATION, Preemption, RoomSettings
from dra_driver.watching import Watcher


@dataclass(frozen=True)
class Settings:
    """One field for each option of `gpufrac controller`, which describes them."""

    namespace: str
    service: str
    bind_address: str | None
    port: int
    status_port: int
    tls_cert_file: Path | None
    tls_key_file: Path | None
    drain_seconds: float
    gpu_memory: Sequence[str]
    tolerate: Sequence[str]
    translate_namespaces: str
    template_grace_seconds: float
    placement: str
    plain_claims: bool
    policy: Path | None
    translate_hami: bool
    translate_whole_gpus: bool
    preemption: str = Preemption.ON
    defragment: bool = False
    preempt_scheduler: Sequence[str] = ()
    preempt_kueue: bool = False
    pod_name: str = ""
    pod_uid: str = ""
    steer_other_pods: bool = False
    hami_resource: Sequence[str] = ()
    translate_mig: bool = False
    client_ca_file: Path | None = None
    client_name: Sequence[str] = ()

    @property
    def room(self) -> RoomSettings:
        return RoomSettings(
            preemption=Preemption(self.preemption),
            defragment=self.defragment,
            schedulers=tuple(self.preempt_scheduler),
            kueue=self.preempt_kueue,
        )


@dataclass(frozen=True)
class Shared:
    settings: Settings
    kube: Kube
    inventory: Inventory
    policy: PolicyKeeper
    gate: CapacityGate

    @cached_property
    def leader(self) -> Leader:
        return Leader(self.kube, self.settings.namespace, {ANNOTATION: self.settings.room.model_dump_json()})

    @cached_property
    def view(self) -> ClusterView:
        """Only the leader starts it."""
        return ClusterView(self.kube)


@dataclass(frozen=True)
class Chore:
    """Work that is repeated on a thread of its own. A failure is logged, and the next turn comes as usual."""

    run: Callable[[], None]
    every_seconds: float
    # Set it to have the next turn now.
    wake: threading.Event | None = None


# Decides on a write that gives a claim one of our GPUs. It is asked about every namespace.
AllocationCheck = Callable[[Review], Verdict]


@dataclass(frozen=True)
class Recorded(Verdict):
    """An AllocationCheck's approval that holds something. `undo` is called if a later check refuses."""

    undo: Callable[[], None] = lambda: None


class LastingRefusal(Verdict):
    """An AllocationCheck's refusal that the scheduler cannot see the cause of, and so will meet again."""


@dataclass(frozen=True)
class Part:
    """One job of the controller. No webhook is called and no chore runs until every watcher has synced."""

    webhooks: Sequence[Webhook] = ()
    watchers: Sequence[Watcher[Any]] = ()
    chores: Sequence[Chore] = ()
    # The guard's webhook asks these first. Webhooks run in parallel, so with one of their own the guard
    # would hold GPUs for allocations that they refuse.
    allocation_checks: Sequence[AllocationCheck] = ()
    # Called after SIGTERM, if this replica was the leader, once it has resigned.
    on_resigning: Sequence[Callable[[], None]] = ()
    # Each gives more of /metrics, in Prometheus's text format.
    metrics: Sequence[Callable[[], str]] = ()
