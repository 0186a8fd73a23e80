"""Describes the simulated machine: which GPUs it has and which driver runs them."""

import hashlib
import json
import uuid
from dataclasses import asdict, dataclass
from typing import Literal, Self, get_args

from dra_driver.errors import GpufracError

MIB = 1 << 20
MAX_GPUS = 64

Backend = Literal["misc", "dmem", "off"]


@dataclass(frozen=True)
class Model:
    """A GPU product, with the sizes that real cards report rather than the marketed ones."""

    name: str
    total_mib: int
    reserved_mib: int
    sm_count: int
    architecture: int
    compute_capability: tuple[int, int]
    pci_device: int
    mig: Literal["absent", "off", "on"] = "absent"
    unified_memory: bool = False


MODELS = {
    "t4": Model("Tesla T4", 15360, 393, 40, 6, (7, 5), 0x1EB8),
    "l4": Model("NVIDIA L4", 23034, 471, 58, 8, (8, 9), 0x27B8),
    "l40s": Model("NVIDIA L40S", 46068, 580, 142, 8, (8, 9), 0x26B9),
    "a100-40": Model("NVIDIA A100-SXM4-40GB", 40960, 520, 108, 7, (8, 0), 0x20B0, mig="off"),
    "a100": Model("NVIDIA A100-SXM4-80GB", 81920, 763, 108, 7, (8, 0), 0x20B2, mig="off"),
    "h100": Model("NVIDIA H100 80GB HBM3", 81559, 480, 132, 9, (9, 0), 0x2330, mig="off"),
    "h100-mig": Model("NVIDIA H100 80GB HBM3", 81559, 480, 132, 9, (9, 0), 0x2330, mig="on"),
    "h200": Model("NVIDIA H200", 143771, 700, 132, 9, (9, 0), 0x2335, mig="off"),
    "b200": Model("NVIDIA B200", 183359, 727, 148, 10, (10, 0), 0x2901, mig="off"),
    "gb10": Model("NVIDIA GB10", 122880, 0, 48, 10, (12, 1), 0x2E12, unified_memory=True),
}


@dataclass(frozen=True)
class Release:
    """What differs between driver branches."""

    version: str
    cuda: int
    mps_clients_per_gpu: int
    has_memory_limits: bool
    has_mps_v3: bool


RELEASES = {
    580: Release("580.95.05", 13000, 48, has_memory_limits=False, has_mps_v3=False),
    615: Release("615.71.09", 13040, 60, has_memory_limits=True, has_mps_v3=True),
}


@dataclass(frozen=True)
class GpuSpec:
    """One card. Its identity follows from its model, slot and node, so it is the same in every run."""

    kind: str
    index: int
    minor: int
    node: int = 0

    @property
    def model(self) -> Model:
        return MODELS[self.kind]

    @property
    def uuid(self) -> str:
        digest = hashlib.sha256(f"{self.kind}/{self.node * MAX_GPUS + self.index}".encode()).digest()
        return f"GPU-{uuid.UUID(bytes=digest[:16])}"

    @property
    def pci_bus(self) -> int:
        return 0x1A + 3 * self.index

    @property
    def bus_id(self) -> str:
        return f"00000000:{self.pci_bus:02X}:00.0"

    @property
    def device_node(self) -> str:
        return f"nvidia{self.minor}"


def parse_gpus(text: str, node: int = 0) -> tuple[GpuSpec, ...]:
    """The GPUs of a list such as `h100=6,l40s=2`. A model without a count means one."""
    kinds: list[str] = []
    for item in text.split(","):
        kind, has_count, count = item.strip().lower().partition("=")
        if kind not in MODELS:
            raise GpufracError(f"there is no simulated GPU {kind!r}; choose from {', '.join(MODELS)}")
        if not has_count:
            count = "1"
        if not count.isdecimal() or not 0 < int(count) <= MAX_GPUS - len(kinds):
            raise GpufracError(
                f"{item.strip()!r} has a bad count; write a list such as h100=6,l40s=2, "
                f"with 1 to {MAX_GPUS} GPUs in all"
            )
        kinds += [kind] * int(count)
    # No minor number equals its index, so code that confuses the two fails here as on real machines.
    slots = max(len(kinds), 2)
    return tuple(GpuSpec(kind, index, (index + 1) % slots, node) for index, kind in enumerate(kinds))


@dataclass(frozen=True)
class DriverSpec:
    """A machine. With `enforce` off, limits are accepted and read back but bind nobody."""

    gpus: tuple[GpuSpec, ...]
    version: int = 615
    backend: Backend = "misc"
    enforce: bool = True

    def __post_init__(self) -> None:
        if self.version not in RELEASES:
            raise GpufracError(f"driver {self.version} is not simulated; choose 580 or 615")
        if self.backend not in get_args(Backend):
            raise GpufracError(f"there is no memory backend {self.backend!r}; choose misc, dmem or off")

    @property
    def release(self) -> Release:
        return RELEASES[self.version]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(gpus=tuple(GpuSpec(**gpu) for gpu in fields.pop("gpus")), **fields)
