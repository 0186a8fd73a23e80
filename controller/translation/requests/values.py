"""Reads one annotation's or resource's value, or refuses it with its key and the right form."""

from dataclasses import dataclass
from fractions import Fraction

from controller.translation.model import TranslationError
from dra_driver import sizes
from dra_driver.names import Mode
from dra_driver.sizes import (
    LARGEST_SIZE,
    MIB,
    format_size,
    has_unit,
    parse_decimal,
    parse_exact_quantity,
    parse_quantity,
    round_up_to_mib,
)

_MODES = {"time-slicing": Mode.TIME_SLICING, "time-sharing": Mode.TIME_SLICING, "sm-sharing": Mode.SM_SHARING}


def parse_size(text: str) -> int:
    """A size above zero with a unit, rounded up to whole MiB. Raises ValueError with the right form."""
    try:
        size = sizes.parse_size(text)
    except ValueError:
        size = 0
    if size <= 0 or not has_unit(text):
        raise ValueError("must be a size above zero with a unit, like 40Gi or 1500Mi")
    if size > LARGEST_SIZE:
        raise ValueError(f"is above {format_size(LARGEST_SIZE)}: write the memory on each GPU, like 40Gi")
    return round_up_to_mib(size)


def is_zero(quantity: object) -> bool:
    """An absent one is too."""
    try:
        return not quantity or parse_quantity(str(quantity)) == 0
    except ValueError:
        return False


@dataclass(frozen=True)
class ResourceAmount:
    """An extended resource in a container's limits. The API server respells 3000 as 3k."""

    container: str
    name: str
    text: str

    def __str__(self) -> str:
        return f"container {self.container:.64}: {self.name:.320}: {self.text[:64]!r}"

    def refusal(self, problem: str) -> TranslationError:
        return TranslationError(f"{self} {problem}")

    def value(self) -> int:
        try:
            amount = parse_exact_quantity(self.text)
        except ValueError:
            amount = Fraction(-1)
        if amount < 0 or amount.denominator != 1:
            raise self.refusal("must be a whole number that is not negative, like 1")
        return amount.numerator

    def within(self, lowest: int, highest: int, what: str = "a whole number") -> int:
        if not lowest <= (value := self.value()) <= highest:
            raise self.refusal(f"must be {what} from {lowest} to {highest}")
        return value


@dataclass(frozen=True)
class Annotation:
    key: str
    text: str

    def __str__(self) -> str:
        return f"{self.key:.320}: {self.text[:64]!r}"

    def refusal(self, problem: str) -> TranslationError:
        return TranslationError(f"annotation {self} {problem}")

    def size(self) -> int:
        try:
            return parse_size(self.text)
        except ValueError as error:
            raise self.refusal(str(error)) from None

    def size_in_mib(self) -> int:
        """Like `size`, but a bare whole number counts MiB."""
        try:
            return parse_size(f"{self.text}Mi" if self.text.isdigit() else self.text)
        except ValueError:
            raise self.refusal(
                f"must be a whole number of MiB from 1 to {LARGEST_SIZE // MIB}, like 4096, "
                "or a size with a unit, like 4Gi"
            ) from None

    def portion(self) -> Fraction:
        try:
            portion = parse_decimal(self.text)
        except ValueError:
            portion = Fraction(0)
        if not 0 < portion < 1:
            raise self.refusal("must be a decimal number above 0 and below 1, like 0.25")
        return portion

    def whole_number(self, highest: int) -> int:
        if self.text.isascii() and self.text.isdigit() and len(self.text) < 10:
            number = int(self.text)
            if 1 <= number <= highest:
                return number
        raise self.refusal(f"must be a whole number from 1 to {highest}")

    def mode(self) -> Mode:
        if mode := _MODES.get(self.text.lower()):
            return mode
        raise self.refusal("must be time-slicing or sm-sharing")
