"""The two settings of a whole GPU that gpufrac changes, and how each is put back.

The original value is on disk before the change is made, so a plugin that is killed half-way, or its
successor, can still restore it.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from dra_driver.devices import Withheld, WithheldReason
from dra_driver.errors import GpufracError
from dra_driver.names import Enforcement, Mode
from dra_driver.sharing import TIME_SLICES
from kubelet_plugin.claims.store import ClaimStore
from kubelet_plugin.devices.discovery import Gpu, Hardware
from kubelet_plugin.devices.offers import Offer
from kubelet_plugin.host.files import Stored
from kubelet_plugin.host.nvml import EXCLUSIVE_PROCESS
from kubelet_plugin.publish.reconciler import SliceReconciler


class Originals(Stored):
    values: dict[str, int] = {}  # noqa: RUF012 - pydantic copies defaults


class GpuSettings:
    def __init__(
        self, directory: Path, hardware: Hardware, inventory: SliceReconciler, bookings: ClaimStore
    ) -> None:
        self._directory = directory
        self._hardware = hardware
        self._inventory = inventory
        self._bookings = bookings
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._applied: dict[str, dict[str, int]] = {}
        self._originals_lost: set[str] = set()
        # For each GPU, the settings that it last failed to take, and what it was offering then.
        self._refused: dict[str, tuple[set[str], Offer | None]] = {}
        self._accessors: dict[str, tuple[Callable[[str], int], Callable[[str, int], None]]] = {
            "computeMode": (self._compute_mode, self._set_compute_mode),
            "timeSlice": (self._time_slice, self._set_time_slice),
        }

    def settle(self, gpu: str) -> None:
        """Brings the GPU in line with the shares that it has now. Raises GpufracError."""
        with self._locks[gpu]:
            wanted = self._wanted(gpu)
            if self._applied.get(gpu) == wanted:
                return
            self._applied.pop(gpu, None)
            try:
                self._apply(gpu, wanted)
            except GpufracError:
                if wanted:
                    self._refused[gpu] = set(wanted), self._inventory.offers.get(gpu)
                raise
            self._applied[gpu] = wanted
            self._originals_lost.discard(gpu)

    def check_settable(self, gpu: Gpu) -> Withheld | None:
        """Writes a setting that the GPU has refused back unchanged, until it takes that."""
        with self._locks[gpu.name]:
            names, offer = self._refused.get(gpu.name, (set(), None))
            # A new policy may not need the setting.
            for name in names if offer == self._inventory.offers.get(gpu.name) else ():
                read, write = self._accessors[name]
                try:
                    write(gpu.name, read(gpu.name))
                except GpufracError as error:
                    return Withheld(WithheldReason.SETTINGS, f"its {name} cannot be set: {error}")
            self._refused.pop(gpu.name, None)
            return None

    def assume_changed(self, gpu: str) -> None:
        """For a GPU whose originals were lost: what it has now is ours, so the driver's defaults stand in."""
        self._originals_lost.add(gpu)

    def _apply(self, gpu: str, wanted: dict[str, int]) -> None:
        path = self._directory / f"{gpu}.json"
        originals = (Originals.load(path) or Originals()).values
        if unsaved := wanted.keys() - originals.keys():
            lost = gpu in self._originals_lost
            originals = originals | {name: 0 if lost else self._accessors[name][0](gpu) for name in unsaved}
            Originals(values=originals).save(path)
        for name, (_, write) in self._accessors.items():
            if name in originals:
                write(gpu, wanted.get(name, originals[name]))
        if wanted:
            Originals(values={name: originals[name] for name in wanted}).save(path)
        else:
            path.unlink(missing_ok=True)

    def _wanted(self, gpu: str) -> dict[str, int]:
        share, offer = self._bookings.any_share_on(gpu), self._inventory.offers.get(gpu)
        if share and share.enforcement is Enforcement.MPS:
            # Leaves the MPS server as the only way onto the GPU, and so its limits too.
            return {"computeMode": EXCLUSIVE_PROCESS}
        if share and share.mode is Mode.TIME_SLICING and offer and offer.shape.sharing.time_slice:
            return {"timeSlice": TIME_SLICES.index(offer.shape.sharing.time_slice)}
        return {}

    def _compute_mode(self, gpu: str) -> int:
        return self._hardware.device(gpu).compute_mode()

    def _set_compute_mode(self, gpu: str, mode: int) -> None:
        self._hardware.device(gpu).set_compute_mode(mode)

    def _time_slice(self, gpu: str) -> int:
        listed = re.search(rf"timeslice\W+({'|'.join(TIME_SLICES)})", self._compute_policy(gpu, "-l").lower())
        return TIME_SLICES.index(listed[1]) if listed else 0

    def _set_time_slice(self, gpu: str, number: int) -> None:
        self._compute_policy(gpu, "--set-timeslice", str(number))

    def _compute_policy(self, gpu: str, *arguments: str) -> str:
        root, uuid = self._hardware.root, self._hardware.machine.gpus[gpu].uuid
        return root.run([root.require("nvidia-smi"), "compute-policy", "-i", uuid, *arguments])
