"""What a container asks for, whichever way that was spelt."""

from dataclasses import dataclass
from fractions import Fraction

from dra_driver.errors import GpufracError
from dra_driver.names import Mode


class TranslationError(GpufracError):
    """A refusal: it names the key, the value and the right form."""


class UnknownSizeError(TranslationError):
    """Nothing is wrong with the pod, but there is no GPU size to take its portion of."""


@dataclass(frozen=True)
class Size:
    """Bytes on each GPU, in whole MiB."""

    request: int
    limit: int


@dataclass(frozen=True)
class Portion:
    """A part of each GPU's memory."""

    request: Fraction
    limit: Fraction


@dataclass(frozen=True)
class GpuFraction:
    amount: Size | Portion
    mode: Mode = Mode.TIME_SLICING
    devices: int = 1
    # Only where the user set it.
    compute_percent: int | None = None
