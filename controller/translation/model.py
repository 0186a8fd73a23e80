"""What a container asks for, whichever way that was spelt."""

from dataclasses import dataclass, field
from fractions import Fraction

from dra_driver.errors import GpufracError
from dra_driver.names import Mode

# Before Kubernetes 1.36, a search for N slots that fails tries every order of the N - 1 that are free.
MOST_SLOTS = 8
# A search for slots on distinct GPUs does that once for each slot of a GPU, so six cost about as much.
MOST_SLOTS_APART = 6


class Blocker(str):
    """A warning about something that keeps a pod from running on gpufrac's nodes."""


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
class Slots:
    """Some of the slots that a node policy keeps for one resource name or, with `profile`, MIG instances."""

    resource: str
    count: int
    profile: str | None = None


@dataclass(frozen=True)
class GpuFraction:
    amount: Size | Portion | Slots
    mode: Mode = Mode.TIME_SLICING
    devices: int = 1
    # Only where the user set it.
    compute_percent: int | None = None
    # For messages: what asked for it, unless that was an annotation.
    origin: str = field(default="", compare=False)


def whole_gpus(count: int) -> GpuFraction:
    return GpuFraction(Portion(Fraction(1), Fraction(1)), Mode.WHOLE, count)


@dataclass(frozen=True)
class Supply:
    """The ways in which a fraction's claim may be met."""

    # The GPU sizes that a portion is taken of.
    sizes: tuple[int, ...] = ()
    # Each is a number of one GPU's slots that covers the fraction on some GPU, the best first.
    slots: tuple[int, ...] = ()
    # Whether consumable capacity may meet it.
    shares: bool = True
    # Whether a share must be kept off slots, which it would take whole however little it asked for.
    avoids_slots: bool = False
    # Whether a resource name's slots prefer distinct GPUs.
    apart: bool = False
