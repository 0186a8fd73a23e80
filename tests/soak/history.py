"""What the soak has asked for and the API server has shown. Sizes are MiB, and times the observer's own."""

import json
import re
from dataclasses import dataclass, field

from tests.soak.workloads import CAPACITY, DRIVER, Kind

_MIB_IN = {"Mi": 1, "Gi": 1024, "": 1 / (1 << 20)}


@dataclass
class Resize:
    request: int
    limit: int
    # Done or Refused, once the pod's annotation says so.
    state: str = ""


@dataclass(eq=False)
class Life:
    """A pod, with the moments at which it was first seen in each state."""

    name: str
    namespace: str
    kind: Kind
    priority: int = 0
    created: float = 0
    uid: str = ""
    node: str = ""
    bound: float | None = None
    on_gpu: float | None = None
    # By the soak, which notes that before it asks.
    deleted: float | None = None
    # Through the Eviction API, and so by gpufrac.
    evicted: float | None = None
    # Why Kubernetes itself ended it, if it did.
    failure: str = ""
    ending: float | None = None
    gone: float | None = None
    devices: set = field(default_factory=set)
    resizes: list = field(default_factory=list)
    # From which moment on how much was allocated or held for it. Nothing counts once it is ending.
    memory: list = field(default_factory=list)

    def __str__(self):
        return f"{self.namespace}/{self.name} ({self.kind.name}, priority {self.priority})"

    def memory_at(self, moment):
        return next((amount for since, amount in reversed(self.memory) if since <= moment), 0)

    def waits_at(self, moment):
        return self.created <= moment and all(
            end is None or moment < end for end in (self.bound, self.ending)
        )


@dataclass(frozen=True)
class Claim:
    name: str
    # own, top-up or hold
    role: str
    # The name of the pod that it is for.
    pod: str
    mode: str = ""
    # By pool. A device that is not shared counts as a full GPU.
    shares: dict = field(default_factory=dict)
    # The rest is of a hold: whom it means to evict, and the pools in which its pod is to get room.
    victims: tuple = ()
    places: tuple = ()
    is_a_promise: bool = False


def read_claim(claim):
    metadata = claim["metadata"]
    role = metadata.get("labels", {}).get("app.kubernetes.io/component", "own")
    if role == "hold":
        plan = json.loads(metadata["annotations"][f"{DRIVER}/hold"])
        [booking] = plan["bookings"]
        return Claim(
            metadata["name"],
            role,
            booking["name"],
            victims=tuple(each["name"] for each in plan["victims"]),
            places=tuple(each["pool"] for each in booking["places"]),
            is_a_promise=plan["reason"] != "Waiting",
        )
    devices = claim["status"].get("allocation", {}).get("devices", {})
    configs = (each["opaque"]["parameters"] for each in devices.get("config", ()))
    mode = next((found for each in configs if (found := each.get("computeMode", each.get("mode")))), "")
    shares = {
        each["pool"]: _mib(each.get("consumedCapacity", {}).get("memory", f"{CAPACITY}Mi"))
        for each in devices.get("results", ())
    }
    return Claim(metadata["name"], role, metadata["ownerReferences"][0]["name"], mode, shares)


def _mib(quantity):
    amount, unit = re.fullmatch(r"(\d+)(\w*)", quantity).groups()
    return int(int(amount) * _MIB_IN[unit])


class History:
    def __init__(self):
        # By name, and by UID once that is known.
        self.lives, self.by_uid = {}, {}
        # The lives that have not gone, or only lately.
        self.recent = {}
        # Those that exist, by UID.
        self.claims = {}
        # By a pod's name: the last hold that meant to evict it.
        self.doomed_by = {}

    def add(self, life):
        self.lives[life.name] = self.recent[life.name] = life

    def forget_before(self, moment):
        self.recent = {
            name: each for name, each in self.recent.items() if not each.gone or each.gone > moment
        }

    def take_pod(self, pod, is_gone, now):
        metadata, status = pod["metadata"], pod["status"]
        if (life := self.lives.get(metadata["name"])) is None:
            return
        life.uid, life.node = metadata["uid"], pod["spec"].get("nodeName", "")
        self.by_uid[life.uid] = life
        reasons = {each["type"]: each.get("reason") for each in status.get("conditions", ())}
        if (disruption := reasons.get("DisruptionTarget")) == "EvictionByEvictionAPI":
            life.evicted = life.evicted or now
        elif disruption or (status["phase"] == "Failed" and not (life.deleted or life.evicted)):
            life.failure = life.failure or disruption or status.get("reason", "Failed")
        if life.node:
            life.bound = life.bound or now
        if is_gone or "deletionTimestamp" in metadata or status["phase"] == "Failed":
            self._end(life, is_gone, now)
        outcome = json.loads(metadata.get("annotations", {}).get(f"{DRIVER}/resize-status", "{}")).get("main")
        for resize in life.resizes[-1:] if outcome and outcome["state"] != "InProgress" else ():
            if [_mib(outcome["asked"][key]) for key in ("request", "limit")] == [
                resize.request,
                resize.limit,
            ]:
                resize.state = outcome["state"]

    def take_pods(self, pods, now):
        names = {each["metadata"]["name"] for each in pods}
        for life in self.recent.values():
            if life.uid and life.name not in names:
                self._end(life, True, now)
        for pod in pods:
            self.take_pod(pod, False, now)

    def take_claim(self, stored, is_gone, now):
        uid, claim = stored["metadata"]["uid"], read_claim(stored)
        if (life := self.lives.get(claim.pod)) is None:
            return
        self.claims[uid] = claim
        if is_gone:
            del self.claims[uid]
        life.devices.update(claim.shares)
        self.doomed_by.update(dict.fromkeys(claim.victims, claim))
        self._count(life, now)

    def take_claims(self, claims, now):
        self.claims = {}
        for claim in claims:
            self.take_claim(claim, False, now)
        for life in self.recent.values():
            self._count(life, now)

    def _end(self, life, is_gone, now):
        life.ending = life.ending or now
        life.gone = life.gone or (now if is_gone else None)
        self._count(life, now)

    def _count(self, life, now):
        claims = [each for each in self.claims.values() if each.pod == life.name and not life.ending]
        has_room = any(each.is_a_promise or (each.role == "own" and each.shares) for each in claims)
        extra = sum(sum(each.shares.values()) for each in claims if each.role == "top-up")
        amount = has_room * life.kind.request * life.kind.gpus + extra
        if amount != life.memory_at(now):
            life.memory.append((now, amount))
