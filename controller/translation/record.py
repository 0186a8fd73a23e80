"""The annotation that translation leaves on a pod or pod template.

It lets the same object, or a copy or a child of it, be translated again without gaining a second claim.
Users can write it too, so nothing in it grants more than the annotations themselves could.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from controller.translation import keys
from controller.translation.model import MOST_SLOTS, Supply, TranslationError
from dra_driver.claims import ApiModel
from dra_driver.sizes import LARGEST_SIZE, MIB


class RecordedClaim(ApiModel):
    # Its name in the pod.
    name: str
    template: str
    containers: tuple[str, ...] = Field(min_length=1)
    # The GPU sizes that a portion was planned for.
    sizes_mib: tuple[Annotated[int, Field(ge=1, le=LARGEST_SIZE // MIB)], ...] = Field((), max_length=256)
    # The numbers of slots that it may be met with, and whether only with those.
    slots: tuple[Annotated[int, Field(ge=1, le=MOST_SLOTS)], ...] = Field((), max_length=MOST_SLOTS)
    slots_only: bool = False
    # Whether its shares have a selector that keeps them off slots.
    avoids_slots: bool = False
    # The policy's resource that it stands for.
    resource: str | None = None
    # Whether that resource's slots prefer distinct GPUs.
    apart: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size * MIB for size in self.sizes_mib)

    @property
    def supply(self) -> Supply:
        shares = not (self.slots and self.slots_only)
        return Supply(self.sizes, tuple(dict.fromkeys(self.slots)), shares, self.avoids_slots, self.apart)


class Record(ApiModel):
    version: Literal[1]
    # Other webhooks may put a container in front of it.
    first_container: str
    claims: tuple[RecordedClaim, ...] = ()
    # Whether Kueue charges for these claims.
    queued: bool = False
    # Those that were taken off the pod.
    annotations: dict[str, str] = Field(default_factory=dict)
    # Likewise the resources, by container.
    resources: dict[str, dict[str, str]] = Field(default_factory=dict)
    # For each of those that is HAMi's under another name, its usual name.
    renamed: dict[str, str] = Field(default_factory=dict)

    def supply_for(self, container: str) -> Supply | None:
        """None unless the container's claim depended on the GPUs of the time."""
        supplies = (claim.supply for claim in self.claims if container in claim.containers)
        return next((supply for supply in supplies if supply != Supply()), None)

    def text(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_defaults=True)


def read_record(annotations: Mapping[str, str]) -> Record | None:
    if keys.RECORD not in annotations:
        return None
    try:
        return Record.model_validate_json(annotations[keys.RECORD])
    except ValidationError:
        raise TranslationError(
            f"annotation {keys.RECORD} was not written by this version of gpufrac: "
            "remove it and the claims that it names, and put the fraction annotations back"
        ) from None
