"""`ApiModel`, and the typed view of an allocated ResourceClaim that was released.

gpufrac itself reads allocations with `shares`.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from dra_driver.fraction_config import RequestConfig
from dra_driver.names import DRIVER, MEMORY, gpu_of_pool
from dra_driver.shares import config_of, covers, node_of


class ApiModel(BaseModel):
    """A frozen view of Kubernetes JSON."""

    # pydantic's cache of strings would fill up with the names and UIDs of claims long gone.
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, cache_strings=False
    )


class Metadata(ApiModel):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    annotations: dict[str, str] = Field(default_factory=dict)


class Result(ApiModel):
    """One allocated device, or one share of it."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = Field(default=None, alias="shareID")
    consumed_capacity: dict[str, str] = Field(default_factory=dict)

    @property
    def amount(self) -> str | None:
        return self.consumed_capacity.get(MEMORY)

    @property
    def gpu(self) -> str:
        return gpu_of_pool(self.pool)

    @property
    def top_request(self) -> str:
        """The name that a container refers to: without the `firstAvailable` subrequest."""
        return self.request.partition("/")[0]


class Opaque(ApiModel):
    driver: str
    parameters: Any = None


class ConfigEntry(ApiModel):
    source: str = "FromClaim"
    requests: tuple[str, ...] = ()
    opaque: Opaque | None = None

    def covers(self, request: str) -> bool:
        return covers(self.requests, request)


class AllocatedDevices(ApiModel):
    results: tuple[Result, ...] = ()
    config: tuple[ConfigEntry, ...] = ()


class Allocation(ApiModel):
    devices: AllocatedDevices = AllocatedDevices()
    node_selector: dict[str, Any] | None = None

    @property
    def our_results(self) -> list[Result]:
        return [result for result in self.devices.results if result.driver == DRIVER]

    @property
    def node(self) -> str | None:
        return node_of({"nodeSelector": self.node_selector})

    def config_for(self, result: Result) -> RequestConfig:
        """Raises ConfigError."""
        return config_of(self.model_dump(by_alias=True), result.request)


class Consumer(ApiModel):
    resource: str
    name: str
    uid: str


class ClaimStatus(ApiModel):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class Claim(ApiModel):
    metadata: Metadata
    status: ClaimStatus = ClaimStatus()
