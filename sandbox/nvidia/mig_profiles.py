"""The ways in which a GPU can be cut into MIG instances, as `nvidia-smi mig -lgip` and `-lgipp` list them."""

from dataclasses import dataclass

from sandbox.nvidia.spec import MODELS, Model

MEMORY_SLICES = 8
# NVML_GPU_INSTANCE_PROFILE_COUNT and NVML_COMPUTE_INSTANCE_PROFILE_COUNT.
GPU_INSTANCE_PROFILES, COMPUTE_INSTANCE_PROFILES = 18, 9
# The NVML_COMPUTE_INSTANCE_PROFILE_ of each number of slices, which is its ID too.
COMPUTE_PROFILE_IDS = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4}
# What a model that has MIG on is cut into at boot: the MIG manager's `all-balanced`.
BOOT_LAYOUT = ("3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb")

_SMS_OF_A_SLICE = 16


@dataclass(frozen=True)
class Profile:
    """A GPU instance profile. `index` is its NVML_GPU_INSTANCE_PROFILE_, which is not its `id`."""

    name: str
    index: int
    id: int
    slices: int
    most: int
    memory_mib: int
    sm_count: int
    # Copy engines, decoders, encoders, JPEG engines and optical flow accelerators.
    engines: tuple[int, int, int, int, int]
    # Placements, in memory slices. The driver takes the first start that is free.
    size: int
    starts: tuple[int, ...]

    @property
    def compute_sizes(self) -> list[int]:
        """The numbers of slices that a compute instance in it may have."""
        return [size for size in COMPUTE_PROFILE_IDS if size == self.slices or 2 * size <= self.slices + 1]

    def name_with(self, compute_slices: int) -> str:
        return self.name if compute_slices == self.slices else f"{compute_slices}c.{self.name}"

    def sm_count_with(self, compute_slices: int) -> int:
        return self.sm_count if compute_slices == self.slices else compute_slices * _SMS_OF_A_SLICE


_H100 = (
    Profile("1g.10gb", 0, 19, 1, 7, 9984, 16, (1, 1, 0, 1, 0), 1, (6, 4, 5, 0, 1, 2, 3)),
    Profile("1g.10gb+me", 7, 20, 1, 1, 9984, 16, (1, 1, 0, 1, 1), 1, (6, 4, 5, 0, 1, 2, 3)),
    Profile("1g.20gb", 9, 15, 1, 4, 20096, 26, (1, 1, 0, 1, 0), 2, (6, 4, 0, 2)),
    Profile("2g.20gb", 1, 14, 2, 3, 20096, 32, (2, 2, 0, 2, 0), 2, (4, 0, 2)),
    Profile("3g.40gb", 2, 9, 3, 2, 40448, 60, (3, 3, 0, 3, 0), 4, (4, 0)),
    Profile("4g.40gb", 3, 5, 4, 1, 40448, 64, (4, 4, 0, 4, 0), 4, (0,)),
    Profile("7g.80gb", 4, 0, 7, 1, 81152, 132, (8, 7, 0, 7, 1), 8, (0,)),
)


def profiles_of(model: Model) -> tuple[Profile, ...]:
    """Only the H100's are simulated."""
    return _H100 if model.name == MODELS["h100"].name else ()
