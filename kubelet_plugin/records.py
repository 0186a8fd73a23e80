"""What the node remembers about a prepared claim: a small file each, so no write grows with their number."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from dra_driver.names import Enforcement, Mode
from kubelet_plugin.host.files import Stored


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class PodRef(_Frozen):
    namespace: str
    name: str
    uid: str


class MpsAccess(_Frozen):
    """How a share's container reaches MPS."""

    # Below the daemon's pipe directory: "<server>/<namespace>", or "" for that directory itself.
    directory: str
    compute_percent: int | None = None


class Resize(_Frozen):
    """The top-up whose size a share has, and the size to which it goes back."""

    top_up_uid: str
    top_up_name: str
    pod_uid: str
    first_memory: int
    first_limit: int


class Share(_Frozen):
    """One allocation result: an amount of one GPU."""

    request: str
    pool: str
    device: str
    share_id: str | None
    gpu: str
    uuid: str
    # None under admin access, which takes nothing from the GPU and is not limited.
    mode: Mode | None
    memory: int
    limit: int
    enforcement: Enforcement
    mps: MpsAccess | None = None
    # `memory` and `limit` are then the new ones, which a release that knows no resize goes on enforcing.
    resize: Resize | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def is_fraction(self) -> bool:
        return self.mode in (Mode.TIME_SLICING, Mode.SM_SHARING)

    @property
    def span_attributes(self) -> dict[str, str | int]:
        return {
            "gpufrac.gpu.uuid": self.uuid,
            "gpufrac.compute_mode": str(self.mode or "admin-access"),
            "gpufrac.memory.request": self.memory,
            "gpufrac.memory.limit": self.limit,
            "gpufrac.memory.enforcement": str(self.enforcement),
        }


class Container(_Frozen):
    id: str
    name: str
    pod: PodRef
    cgroup: Path
    # The MPS that it started under, which tells when that one has been replaced.
    mps_instance: str | None = None
    # Set while its processes are unknown to the MPS daemon, which then cannot act for or against them.
    orphaned: bool = False
    # Held to its request although its claim has a higher limit.
    capped: bool = False
    # Its GPU processes when it was last seen above its request.
    borrowers: frozenset[int] = frozenset()


class Record(Stored):
    uid: str
    namespace: str
    name: str
    pods: tuple[PodRef, ...]
    shares: tuple[Share, ...]
    # The container that last started on each fraction, by its index in `shares`.
    holders: dict[int, Container] = {}  # noqa: RUF012 - pydantic copies defaults

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def gpus(self) -> set[str]:
        return {share.gpu for share in self.shares}

    @property
    def container_ids(self) -> set[str]:
        return {holder.id for holder in self.holders.values()}

    @property
    def known_pods(self) -> set[PodRef]:
        """The kubelet prepares a shared claim for its first pod only; later ones show through the hook."""
        return {*self.pods, *(holder.pod for holder in self.holders.values())}

    @property
    def indivisible_shares(self) -> list[Share]:
        """Those limited through one environment variable, which must name exactly the container's GPUs."""
        return [share for share in self.shares if share.enforcement is Enforcement.MPS]

    def same_allocation(self, other: "Record") -> bool:
        def places(record: Record) -> list[tuple[str, str, str | None]]:
            return [(share.request, share.device, share.share_id) for share in record.shares]

        return places(self) == places(other)
