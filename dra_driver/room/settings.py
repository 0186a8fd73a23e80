"""How the controller is set up to make room. The leader puts it on its Lease for the command line."""

from enum import StrEnum

from dra_driver.claims import ApiModel
from dra_driver.cluster.pods import DEFAULT_SCHEDULER, Pod
from dra_driver.names import DRIVER

ANNOTATION = f"{DRIVER}/making-room"
"""Written by the controller on the Lease `gpufrac-leader`: its preemption settings, for the command line."""


class Preemption(StrEnum):
    ON = "on"
    DRY_RUN = "dry-run"
    OFF = "off"


class RoomSettings(ApiModel):
    preemption: Preemption = Preemption.ON
    defragment: bool = False
    # Besides the default one.
    schedulers: tuple[str, ...] = ()
    kueue: bool = False

    def includes(self, pod: Pod) -> bool:
        """Whether `pod` may evict or be evicted. Other people's queues and gangs are not ours to upset."""
        return (
            (pod.spec.scheduler == DEFAULT_SCHEDULER or pod.spec.scheduler in self.schedulers)
            and (self.kueue or not pod.is_queued_by_kueue)
            and not pod.is_in_gang
        )
