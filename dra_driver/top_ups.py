"""A top-up: the claim that holds a resized container's new size, since an allocation cannot be changed.

It is in the pod's namespace and reserved for the pod, which does not list it. Its allocation books what the
container has above its first size, and states the size in a config entry that no tenant can write. Each
resize makes a new top-up. Once the node has answered, either that one or the one before it is released.
"""

from enum import StrEnum

from pydantic import ValidationError

from dra_driver.claims import ApiModel
from dra_driver.kube import Json
from dra_driver.names import DRIVER, Mode
from dra_driver.shares import TOP_UP_KIND, allocation_of, top_up_parameters

# Of its one request. No class has this name, so no scheduler allocates a top-up.
REQUEST = DEVICE_CLASS = "fraction-top-up"
# The key of an Answer in a share's `data`.
ANSWER_KEY = "resize"


class Cause(StrEnum):
    """Why a resize is refused."""

    INVALID = "Invalid"
    """The annotation cannot be read, names no container of the pod, or puts the limit below the request."""
    NOT_RESIZABLE = "NotResizable"
    """The share is of a kind that has no size to change, or its node cannot change one."""
    BELOW_FIRST_SIZE = "BelowFirstSize"
    """The request is below the one that the pod started with."""
    BELOW_USE = "BelowUse"
    """The container uses more than the new limit."""
    NO_ROOM = "NoRoom"
    """Its GPU has too little free memory, or takes no new shares."""
    OVER_BUDGET = "OverBudget"
    """Its namespace's budget has too little room."""
    FORBIDDEN = "Forbidden"
    """Resizing is turned off, Kueue or Volcano has charged the pod, or the node policy, the claim's class or
    one of the cluster's admission rules forbids it.
    """
    DRIVER_FAILED = "DriverFailed"
    """NVIDIA's driver refused the new limit. The old one stays."""


class Size(ApiModel):
    """Of one share of the pod's own claim."""

    share_id: str
    request: str
    device: str
    pool: str
    first_memory: int
    memory: int
    limit: int

    @property
    def extra(self) -> int:
        return self.memory - self.first_memory


class TopUp(ApiModel):
    kind: str = TOP_UP_KIND
    # Higher for each resize of the container.
    generation: int
    pod_uid: str
    container: str
    # The pod's own claim.
    claim: str
    claim_uid: str
    mode: Mode
    sizes: tuple[Size, ...]
    # The UID of the top-up that it follows, whose memory it need not find again.
    replaces: str = ""
    # False if it books no more than that one, so that nothing can be in its way.
    grows: bool = True
    # As the pod's annotation had it, in one spelling.
    asked: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults

    def size_of(self, share_id: str | None) -> Size | None:
        return next((each for each in self.sizes if each.share_id == share_id), None)

    def config(self) -> list[Json]:
        """For its allocation. A release that knows no top-ups finds it bad, and so never prepares it."""
        mark = self.model_dump(mode="json", by_alias=True)
        return [{"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": mark}}]


class Answer(ApiModel):
    """What the node has made of a container's top-ups, which it names by UID."""

    in_force: str = ""
    refused: str = ""
    cause: str = ""
    message: str = ""


def read_top_up(claim: Json) -> TopUp | None:
    """None for any other claim, and for a top-up that is not allocated."""
    parameters = top_up_parameters(allocation_of(claim))
    return TopUp.model_validate(parameters) if parameters else None


def read_answers(claim: Json) -> dict[str, Answer]:
    """From the status of a pod's own claim, by share ID."""
    answers = {}
    for device in (claim.get("status") or {}).get("devices") or ():
        if device["driver"] == DRIVER and (written := (device.get("data") or {}).get(ANSWER_KEY)):
            try:
                answers[device.get("shareID", "")] = Answer.model_validate(written)
            except ValidationError:  # From a later release.
                continue
    return answers
