"""The MIG instances of one GPU: where each lies, and the IDs, index and UUID that follow from that."""

from __future__ import annotations

import hashlib
import uuid
from dataclasses import dataclass, field

from sandbox.nvidia.kernel.codes import Nvml, Refused
from sandbox.nvidia.mig_profiles import BOOT_LAYOUT, MEMORY_SLICES, Profile, profiles_of
from sandbox.nvidia.spec import MIB, GpuSpec

# The header allows an index without a device, so one in the middle is given out last.
MIG_INDEXES = (0, 1, 3, 4, 5, 6, 2)


@dataclass(eq=False)
class GpuInstance:
    """It owns memory, which its compute instances share."""

    profile: Profile
    start: int

    @property
    def id(self) -> int:
        """Its place in a binary tree over the memory slices. Profiles of one size share their IDs."""
        return (MEMORY_SLICES + self.start) // self.profile.size - 1

    @property
    def capacity(self) -> int:
        return self.profile.memory_mib * MIB


@dataclass(eq=False)
class MigDevice:
    """A compute instance, which NVML and CUDA show as a device."""

    gpu_instance: GpuInstance
    id: int
    start: int
    slices: int
    index: int
    uuid: str
    # The pids that have asked for its handle. To others, that handle still means a destroyed device.
    known_to: set[int] = field(default_factory=set)

    @property
    def profile_name(self) -> str:
        return self.gpu_instance.profile.name_with(self.slices)

    @property
    def sm_count(self) -> int:
        return self.gpu_instance.profile.sm_count_with(self.slices)


class Mig:
    """A GPU's MIG mode and layout. Who may change them, and when, is for `mig.py` to say."""

    def __init__(self, spec: GpuSpec) -> None:
        self._spec = spec
        self.profiles = profiles_of(spec.model)
        self.enabled = self.pending = spec.model.mig == "on"
        self.gpu_instances: list[GpuInstance] = []
        self.devices: list[MigDevice] = []
        self.uuid_generation = 0
        if self.enabled:
            self.add_layout(list(BOOT_LAYOUT))

    def clear(self) -> None:
        self.gpu_instances, self.devices = [], []

    def devices_in(self, gpu_instance: GpuInstance) -> list[MigDevice]:
        return [device for device in self.devices if device.gpu_instance is gpu_instance]

    def add_layout(self, names: list[str]) -> None:
        """Makes a device of each profile, such as `3g.40gb` or `1c.3g.40gb`, the largest first."""
        known = {each.name_with(size): (each, size) for each in self.profiles for size in each.compute_sizes}
        if unknown := set(names) - known.keys():
            choices = ", ".join(profile.name for profile in self.profiles) or "none that is simulated"
            raise Refused(Nvml.NOT_SUPPORTED, f"there is no profile {min(unknown)}; this GPU has {choices}")
        wanted = sorted(map(known.__getitem__, names), key=lambda it: (it[0].size, it[0].slices, it[1]))
        for profile, slices in reversed(wanted):
            alike = (each for each in self.gpu_instances if each.profile is profile)
            with_room = next((each for each in alike if self._free_starts(each, slices)), None)
            self.add_device(with_room or self.add_gpu_instance(profile), slices)

    def add_gpu_instance(self, profile: Profile, start: int | None = None) -> GpuInstance:
        taken = {each.start + n for each in self.gpu_instances for n in range(each.profile.size)}
        starts = [
            candidate
            for candidate in profile.starts
            if start in (None, candidate) and taken.isdisjoint(range(candidate, candidate + profile.size))
        ]
        if not starts or sum(each.profile is profile for each in self.gpu_instances) >= profile.most:
            raise Refused(Nvml.INSUFFICIENT_RESOURCES, f"there is no room for a {profile.name}")
        self.gpu_instances.append(GpuInstance(profile, starts[0]))
        return self.gpu_instances[-1]

    def add_device(self, gpu_instance: GpuInstance, slices: int) -> MigDevice:
        if not (starts := self._free_starts(gpu_instance, slices)):
            raise Refused(Nvml.INSUFFICIENT_RESOURCES, f"GPU instance {gpu_instance.id} is full")
        ids = set(range(MEMORY_SLICES)) - {device.id for device in self.devices_in(gpu_instance)}
        index = next(n for n in MIG_INDEXES if all(device.index != n for device in self.devices))
        # NVIDIA's kernel module hashes the chip and the place too, and nothing of the profile.
        place = f"{self._spec.uuid}/{gpu_instance.id}/{starts[0]}/{self.uuid_generation}"
        name = f"MIG-{uuid.UUID(bytes=hashlib.sha256(place.encode()).digest()[:16], version=5)}"
        device = MigDevice(gpu_instance, min(ids), starts[0], slices, index, name)
        self.devices = sorted([*self.devices, device], key=lambda each: each.index)
        return device

    def _free_starts(self, gpu_instance: GpuInstance, slices: int) -> list[int]:
        taken = {each.start + n for each in self.devices_in(gpu_instance) for n in range(each.slices)}
        starts = range(gpu_instance.profile.slices - slices + 1)
        return [start for start in starts if taken.isdisjoint(range(start, start + slices))]
