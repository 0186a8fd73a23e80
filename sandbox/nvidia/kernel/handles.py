"""NVML's handles, which are opaque to its callers."""

import struct
from enum import IntEnum
from typing import NamedTuple, Self

_FIRST = 0x6E760000


class Kind(IntEnum):
    GPU = 0
    MIG_DEVICE = 1
    GPU_INSTANCE = 2
    COMPUTE_INSTANCE = 3


class Handle(NamedTuple):
    """`number` is a MIG device's index, or the ID of a GPU instance."""

    gpu: int
    kind: int = Kind.GPU
    number: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        first, kind, number = struct.unpack("IHH", struct.pack("Q", int(text)))
        return cls(first - _FIRST, kind, number)

    def pack(self) -> bytes:
        return struct.pack("IHH", _FIRST + self.gpu, self.kind, self.number)
