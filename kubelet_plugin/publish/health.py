"""Which GPUs are unhealthy. A restart loses NVML's events, so state is also polled and stored."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from dra_driver.errors import GpufracError
from dra_driver.event_reasons import EventReason
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.devices.discovery import Hardware
from kubelet_plugin.events import Reporter
from kubelet_plugin.host import nvml
from kubelet_plugin.host.files import Stored
from kubelet_plugin.settings import APPLICATION_XIDS

log = logging.getLogger(__name__)

# Those of a GPU that does not answer.
SILENT_FAULTS = ("lost", "unresponsive")
REPARTITIONED = "it is gone, since its GPU's MIG layout has changed or --mig is off: delete its pods"
_POLL_SECONDS = 5.0
# While all is well, polling only backs up the driver's events, which arrive at once.
_QUIET_POLL_SECONDS = 15.0


class Fault(BaseModel):
    model_config = ConfigDict(frozen=True)

    # Becomes the taint's value.
    code: str
    message: str
    last_seen: float = 0
    # These name the GPU in metrics once the driver no longer can.
    uuid: str = ""
    index: int | None = None
    # The UIDs of the pods that have had an event.
    told: frozenset[str] = frozenset()


class StoredFaults(Stored):
    faults: dict[str, Fault] = {}  # noqa: RUF012 - pydantic copies defaults


def fault_in_event(
    event: nvml.Event, application_xids: frozenset[int] = APPLICATION_XIDS
) -> tuple[str, str] | None:
    if event.kind & nvml.EVENT_XID:
        return None if event.xid in application_xids else (f"xid-{event.xid}", f"it reported Xid {event.xid}")
    if event.kind & nvml.EVENT_DOUBLE_BIT_ECC:
        return "ecc", "it had an uncorrectable ECC error"
    return ("lost", "it has become unavailable") if event.kind & nvml.EVENT_UNAVAILABLE else None


def fault_in_state(device: nvml.Device) -> tuple[str, str] | None:
    try:
        device.memory()
        if device.uncorrected_ecc_errors():
            return "ecc", "it has had uncorrectable ECC errors since its last reset"
        if device.row_remapping_failed():
            return "remapping", "it could not remap a faulty memory row"
        if device.needs_recovery():
            return "reset-required", "the driver asks for it to be reset"
    except nvml.MigGoneError:  # The next look at the layout deals with it.
        return None
    except nvml.NvmlError as error:
        codes = {nvml.GPU_IS_LOST: "lost", nvml.RESET_REQUIRED: "reset-required"}
        return codes.get(error.code, "unresponsive"), str(error)
    return None


class Health:
    def __init__(
        self,
        path: Path,
        hardware: Hardware,
        bookings: ClaimStore,
        reporter: Reporter,
        recovery_seconds: float,
        wake: Callable[[], None],
        application_xids: frozenset[int] = APPLICATION_XIDS,
    ) -> None:
        self.faults = (StoredFaults.load(path) or StoredFaults()).faults
        # When each GPU last reported a fault of an application, which leaves it healthy.
        self.application_faults: dict[str, float] = {}
        self._path = path
        self._hardware = hardware
        self._bookings = bookings
        self._reporter = reporter
        self._recovery_seconds = recovery_seconds
        self._wake = wake
        self._application_xids = application_xids
        self._changed = threading.Condition()
        self._waits_ended = False
        self._poll_due = threading.Event()
        self._listeners: dict[str, threading.Thread] = {}

    def codes(self) -> dict[str, str]:
        return {gpu: fault.code for gpu, fault in self.faults.items()}

    def silent_gpus(self) -> set[str]:
        return {gpu for gpu, fault in self.faults.items() if fault.code in SILENT_FAULTS}

    def wait_for_change(self, known: dict[str, str], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._waits_ended or self.codes() != known, seconds)

    def end_waits(self) -> None:
        """From now on, `wait_for_change` returns at once."""
        with self._changed:
            self._waits_ended = True
            self._changed.notify_all()

    def run(self) -> None:
        while True:
            self._poll_due.clear()
            self._poll()
            all_listened_to = all(listener.is_alive() for listener in self._listeners.values())
            is_quiet = all_listened_to and not (self.faults or self._hardware.machine.left_out)
            pause = _QUIET_POLL_SECONDS if is_quiet else _POLL_SECONDS
            self._poll_due.wait(min(pause, self._recovery_seconds))

    def _poll(self) -> None:
        left_out = self._hardware.left_out
        if self._hardware.look_again() or self._hardware.left_out != left_out:
            self._wake()
        devices = self._hardware.devices
        self._listeners = {gpu: each for gpu, each in self._listeners.items() if gpu in devices}
        for gpu in devices.keys() - self._listeners.keys():
            self._listeners[gpu] = threading.Thread(
                target=self._listen, args=(gpu, devices[gpu]), name=f"events {gpu}", daemon=True
            )
            self._listeners[gpu].start()
        claimed = {gpu for record in self._bookings.records() for gpu in record.gpus}
        # A GPU that was lost before this process started is known only from what its predecessor stored.
        for gpu in (claimed | self.faults.keys()) - devices.keys():
            if not self._hardware.is_repartitioned(gpu):
                self._fall_sick(gpu, "lost", "the NVIDIA driver no longer shows it")
            elif gpu in claimed:
                self._fall_sick(gpu, "repartitioned", REPARTITIONED)
            else:
                with self._changed:
                    self._store({name: each for name, each in self.faults.items() if name != gpu})
        for gpu, device in devices.items():
            if found := fault_in_state(device):
                self._fall_sick(gpu, *found)
            else:
                self._recover_if_quiet(gpu)
        for gpu in self.faults:
            self._tell_pods(gpu)

    def _listen(self, gpu: str, device: nvml.Device) -> None:
        """An event set for each GPU, since a lost one fails every wait on its set, and a hung one blocks."""
        events, subscribed = None, False
        while self._listeners.get(gpu) is threading.current_thread():
            try:
                events = events or nvml.Events()
                if not subscribed or gpu in self.faults:  # A reset may end the subscription.
                    events.add(device)
                    subscribed = True
                if (event := events.wait(_POLL_SECONDS)) and _concerns(event, device):
                    self._handle(gpu, event)
            except nvml.NvmlError as error:
                if error.unsupported:
                    log.warning("%s reports no events, so its health is only polled: %s", gpu, error)
                    return
                subscribed = False
                self._poll_due.set()
                time.sleep(min(_POLL_SECONDS, self._recovery_seconds))
        if events:
            events.close()

    def _handle(self, gpu: str, event: nvml.Event) -> None:
        """`gpu` is the one that was listened to, and stands in if the event names none."""
        gpu = next(
            (each.name for each in self._hardware.machine.gpus.values() if each.uuid == event.uuid), gpu
        )
        if found := fault_in_event(event, self._application_xids):
            was_well = gpu not in self.faults
            self._fall_sick(gpu, *found)
            if was_well:  # Ends a quiet node's longer pause.
                self._poll_due.set()
        else:
            log.info("%s reported Xid %d, an application's fault", gpu, event.xid)
            earlier, self.application_faults[gpu] = self.application_faults.get(gpu), time.monotonic()
            if earlier is None or time.monotonic() - earlier > _POLL_SECONDS:
                self._poll_due.set()  # The driver's recovery action has the last word.

    def _fall_sick(self, gpu: str, code: str, message: str) -> None:
        with self._changed:
            known = self.faults.get(gpu)
            # The first cause stands: what follows is usually its consequence.
            fault = known or self._new_fault(gpu, code, message)
            # A poll can see the call for a reset a moment before what caused it.
            if fault.code == "reset-required" and (code.startswith("xid-") or code in ("ecc", "remapping")):
                fault = fault.model_copy(update={"code": code, "message": message})
            self._store(self.faults | {gpu: fault.model_copy(update={"last_seen": time.time()})})
            if not known:
                self._reporter.tell_node(EventReason.GPU_UNHEALTHY, _announcement(gpu, fault))
                self._tell_pods(gpu)

    def _new_fault(self, gpu: str, code: str, message: str) -> Fault:
        if present := self._hardware.machine.gpus.get(gpu):
            return Fault(code=code, message=message, uuid=present.uuid, index=present.description.index)
        shares = (share for record in self._bookings.records_on(gpu) for share in record.shares)
        return Fault(code=code, message=message, uuid=next((s.uuid for s in shares if s.gpu == gpu), ""))

    def _tell_pods(self, gpu: str) -> None:
        """Each once, also one that was allocated before the fault and arrives after it."""
        with self._changed:
            pods = {pod.uid: pod for record in self._bookings.records_on(gpu) for pod in record.known_pods}
            if (fault := self.faults.get(gpu)) and (untold := pods.keys() - fault.told):
                for uid in untold:
                    self._reporter.warn_pod(pods[uid], EventReason.GPU_UNHEALTHY, _announcement(gpu, fault))
                self._store(self.faults | {gpu: fault.model_copy(update={"told": frozenset(pods)})})

    def _recover_if_quiet(self, gpu: str) -> None:
        with self._changed:
            if (fault := self.faults.get(gpu)) and time.time() - fault.last_seen >= self._recovery_seconds:
                self._store({name: each for name, each in self.faults.items() if name != gpu})
                self._reporter.tell_node(
                    EventReason.GPU_RECOVERED, f"{gpu} takes new shares again", warning=False
                )

    def _store(self, faults: dict[str, Fault]) -> None:
        """The caller holds `_changed`. The file comes first, so that a successor knows all that was told."""
        try:
            StoredFaults(faults=faults).save(self._path)
        except GpufracError as error:
            log.error("%s", error)
        before, self.faults = self.codes(), faults
        if self.codes() != before:
            self._changed.notify_all()
            self._wake()


def _concerns(event: nvml.Event, device: nvml.Device) -> bool:
    """Each MIG instance hears all of its GPU's events."""
    return not isinstance(device, nvml.MigDevice) or event.gpu_instance in (None, device.gpu_instance)


def _announcement(gpu: str, fault: Fault) -> str:
    return f"{gpu} is unhealthy and takes no new shares: {fault.message}"
