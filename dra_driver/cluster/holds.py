"""A hold: GPUs that are closed to all but the pods for which room is being made on them.

It is a ResourceClaim in the controller's namespace that no pod uses. Its annotation is the whole of a plan,
so that a new leader can carry on with it. Its allocation books the GPUs in full, on top of their tenants,
which keeps the scheduler off them.
"""

from dataclasses import dataclass
from enum import StrEnum

from pydantic import ValidationError

from dra_driver.claims import ApiModel
from dra_driver.kube import Json
from dra_driver.names import DRIVER, Mode
from dra_driver.shares import allocation_of, is_hold

ANNOTATION = f"{DRIVER}/hold"
"""Written by the controller on a hold, which is a ResourceClaim in its own namespace: the whole plan."""
FORMAT = 1
# Of its one request. No class has this name, so no scheduler allocates a hold and no budget charges for it.
REQUEST = DEVICE_CLASS = "fraction-hold"


class Reason(StrEnum):
    """Why room is made. Those that end pods are in order of cost, the cheapest first."""

    DEFRAGMENT = "Defragment"
    IDLE = "Idle"
    RECLAIM = "Reclaim"
    PRIORITY = "Priority"
    # The room is free, or the pods that have it are ending already.
    FREED = "Freed"
    # Nobody may be evicted, so the pod waits for the tenants to end by themselves.
    WAITING = "Waiting"


class Place(ApiModel):
    """One share or slot that a pod is to get."""

    pool: str
    mode: Mode
    memory: int


class Booking(ApiModel):
    """The room for one pod."""

    namespace: str
    name: str
    # For a move, this is empty until the moved pod's replacement exists.
    uid: str
    priority: int
    node: str
    places: tuple[Place, ...]
    # Of the node, in thousandths.
    requests: dict[str, int]
    # The names of its claims, which alone may be allocated on the hold's GPUs.
    claims: tuple[str, ...] = ()
    # For a move, the UIDs of the pod that is moved and of its owner.
    replaces: str = ""
    owner: str = ""


class Victim(ApiModel):
    namespace: str
    name: str
    uid: str
    reason: Reason


class Hold(ApiModel):
    format: int = FORMAT
    name: str
    reason: Reason
    # In seconds since 1970.
    deadline: float
    # The GPUs that are closed.
    pools: tuple[str, ...]
    bookings: tuple[Booking, ...]
    # The pods that are yet to be evicted.
    victims: tuple[Victim, ...] = ()
    # The victims' standalone claims, as "namespace/name". A pod that joined one would keep it allocated.
    closed_claims: tuple[str, ...] = ()
    # The GPU to empty, where pods are moved although nobody waits.
    empties: str = ""

    @property
    def waiter(self) -> Booking | None:
        """The booking of the pod for which all this is done."""
        return next((each for each in self.bookings if not each.replaces), None)

    def manifest(self) -> Json:
        """The claim, before it is allocated."""
        labels = {"app.kubernetes.io/name": "gpufrac", "app.kubernetes.io/component": "hold"}
        annotations = {ANNOTATION: self.model_dump_json(by_alias=True)}
        request = {"name": REQUEST, "exactly": {"deviceClassName": DEVICE_CLASS}}
        return {
            "metadata": {"name": self.name, "labels": labels, "annotations": annotations},
            "spec": {"devices": {"requests": [request]}},
        }


@dataclass(frozen=True, slots=True)
class HoldClaim:
    """Anyone can annotate a claim, so believe one only in the controller's namespace or if it `is_booked`."""

    namespace: str
    name: str
    version: str
    # None if it is damaged, or from a newer release.
    hold: Hold | None
    # Whether it has a hold's allocation, which no tenant can bring about.
    is_booked: bool
    # The pool and name of each device in that allocation.
    devices: frozenset[tuple[str, str]]
    # The UID of the controller's pod with which it is deleted.
    owner: str


def hold_name(pod_uid: str) -> str:
    return f"hold-{pod_uid}"


def read_hold(claim: Json) -> HoldClaim | None:
    metadata, allocation = claim["metadata"], allocation_of(claim)
    if (text := (metadata.get("annotations") or {}).get(ANNOTATION)) is None:
        return None
    try:
        hold = Hold.model_validate_json(text)
    except ValidationError:
        hold = None
    results = (allocation.get("devices") or {}).get("results") or ()
    return HoldClaim(
        namespace=metadata["namespace"],
        name=metadata["name"],
        version=metadata["resourceVersion"],
        hold=hold if hold and hold.format <= FORMAT and hold.name == metadata["name"] else None,
        is_booked=is_hold(allocation),
        devices=frozenset((each["pool"], each["device"]) for each in results),
        owner=next((each["uid"] for each in metadata.get("ownerReferences") or ()), ""),
    )
