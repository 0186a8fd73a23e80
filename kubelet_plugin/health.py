"""Which GPUs are sick. Events tell at once but are lost in a restart, so state is also polled and stored."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from dra_driver.errors import GpufracError
from kubelet_plugin import nvml
from kubelet_plugin.bookings import Bookings
from kubelet_plugin.discovery import Hardware
from kubelet_plugin.files import Stored
from kubelet_plugin.reporting import Reporter

log = logging.getLogger(__name__)

# Graphics exception, page fault, stopped processing, preemptive cleanup, video processor, context switch.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
_POLL_SECONDS = 5.0


class Fault(BaseModel):
    model_config = ConfigDict(frozen=True)

    # Becomes the taint's value.
    code: str
    message: str
    last_seen: float


class StoredFaults(Stored):
    faults: dict[str, Fault] = {}  # noqa: RUF012 - pydantic copies defaults


def fault_in_event(event: nvml.Event) -> tuple[str, str] | None:
    if event.kind & nvml.EVENT_XID:
        return None if event.xid in APPLICATION_XIDS else (f"xid-{event.xid}", f"it reported Xid {event.xid}")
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
    except nvml.NvmlError as error:
        codes = {nvml.GPU_IS_LOST: "lost", nvml.RESET_REQUIRED: "reset-required"}
        return codes.get(error.code, "unresponsive"), str(error)
    return None


class Health:
    def __init__(
        self,
        path: Path,
        hardware: Hardware,
        bookings: Bookings,
        reporter: Reporter,
        recovery_seconds: float,
        wake: Callable[[], None],
    ) -> None:
        self.faults = (StoredFaults.load(path) or StoredFaults()).faults
        # When each GPU last reported a fault of an application, which is no sickness.
        self.application_faults: dict[str, float] = {}
        self._path = path
        self._hardware = hardware
        self._bookings = bookings
        self._reporter = reporter
        self._recovery_seconds = recovery_seconds
        self._wake = wake
        self._changed = threading.Condition()
        self._subscribed: set[str] = set()

    def codes(self) -> dict[str, str]:
        return {gpu: fault.code for gpu, fault in self.faults.items()}

    def wait_for_change(self, known: dict[str, str], seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.codes() != known, seconds)

    def run(self) -> None:
        events = nvml.Events()
        while True:
            self._poll(events)
            deadline = time.monotonic() + min(_POLL_SECONDS, self._recovery_seconds)
            while (left := deadline - time.monotonic()) > 0:
                try:
                    if event := events.wait(left):
                        self._handle(event)
                except nvml.NvmlError:  # A lost GPU fails the wait without being named; the poll finds it.
                    time.sleep(min(left, 1))
                    break

    def _poll(self, events: nvml.Events) -> None:
        if self._hardware.look_again():
            self._wake()
        for gpu, device in self._hardware.devices.items():
            if found := fault_in_state(device):
                self._subscribed.discard(gpu)
                self._fall_sick(gpu, *found)
                continue
            if gpu not in self._subscribed:
                self._subscribe(events, gpu, device)
            if (fault := self.faults.get(gpu)) and time.time() - fault.last_seen >= self._recovery_seconds:
                self._store({name: each for name, each in self.faults.items() if name != gpu})
                self._reporter.tell_node("GpuRecovered", f"{gpu} takes new shares again", warning=False)

    def _subscribe(self, events: nvml.Events, gpu: str, device: nvml.Device) -> None:
        try:
            events.add(device)
        except nvml.NvmlError as error:
            log.warning("%s reports no events, so its health is only polled: %s", gpu, error)
        self._subscribed.add(gpu)

    def _handle(self, event: nvml.Event) -> None:
        for gpu in self._hardware.machine.gpus.values():
            if gpu.uuid != event.uuid:
                continue
            if found := fault_in_event(event):
                self._fall_sick(gpu.name, *found)
            else:
                log.info("%s reported Xid %d, an application's fault", gpu.name, event.xid)
                self.application_faults[gpu.name] = time.monotonic()

    def _fall_sick(self, gpu: str, code: str, message: str) -> None:
        known = self.faults.get(gpu)
        # The first cause stands: what follows is usually its consequence.
        fault = known or Fault(code=code, message=message, last_seen=0)
        self._store(self.faults | {gpu: fault.model_copy(update={"last_seen": time.time()})})
        if known:
            return
        text = f"{gpu} is unhealthy and takes no new shares: {message}"
        self._reporter.tell_node("GpuUnhealthy", text)
        for pod in {pod for record in self._bookings.records_on(gpu) for pod in record.known_pods}:
            self._reporter.warn_pod(pod, "GpuUnhealthy", text)

    def _store(self, faults: dict[str, Fault]) -> None:
        before = self.codes()
        with self._changed:
            self.faults = faults
            self._changed.notify_all()
        if self.codes() != before:
            self._wake()
        try:
            StoredFaults(faults=faults).save(self._path)
        except GpufracError as error:
            log.error("%s", error)
