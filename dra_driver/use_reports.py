"""A share's use, as the plugin writes it into its claim's status for the claim's owner to read."""

from collections.abc import Iterator

from pydantic import ValidationError

from dra_driver.claims import ApiModel
from dra_driver.kube import Json
from dra_driver.names import DRIVER


class UseReport(ApiModel):
    """Of the container that last started on the share, on all of that GPU. None is unknown."""

    time: str
    # These two are None for a whole GPU, which is not followed by container.
    pod: str | None
    container: str | None
    capacity_bytes: int
    request_bytes: int
    limit_bytes: int
    used_bytes: int | None = None
    # Across the container's restarts.
    peak_bytes: int | None = None
    sm_percent: int | None = None


def read_use_reports(claim: Json) -> Iterator[tuple[str, UseReport]]:
    """Each with its GPU's pool."""
    for device in claim.get("status", {}).get("devices") or ():
        if device["driver"] == DRIVER and (written := (device.get("data") or {}).get("use")):
            try:
                yield device["pool"], UseReport.model_validate(written)
            except ValidationError:  # From a later release.
                continue
