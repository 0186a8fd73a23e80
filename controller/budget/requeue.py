"""Has a pod's claims tried again as soon as its namespace has room for them.

kube-controller-manager retries a refused claim after 5 ms, doubling up to 1,000 s, and another claim's
deletion does not hurry it. Any change to the pod does. Waiting pods are found by listing, so a replica that
has just started knows all that it needs. A PodGroup's own claims are retried on a change to the PodGroup.
"""

import math
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cache

from controller.budget.pod_groups import group_name, group_path, group_reader
from controller.budget.rules import Draft, pod_claim_key
from dra_driver.charges import Tariff, Wanted, read_wanted
from dra_driver.kube import CLAIM_TEMPLATES, PODS, ApiError, Json, Kube
from dra_driver.names import DRIVER

ANNOTATION = f"{DRIVER}/budget-retry"
# Finds the pods that only another replica, since gone, knew to be waiting.
LOOK_ANYWAY_SECONDS = 60.0
# A pod that is still without its claims this soon after a waking does not keep others from their turn.
_TURN_SECONDS = 3.0

# Gives the spec that a claim has once it is created in a namespace, where a reserved tier may change it.
Steer = Callable[[Json, str], Json]


def template_reader(kube: Kube, namespace: str, steer: Steer) -> Callable[[str], Wanted | None]:
    """What a claim made from a template would ask. Reads each template once."""

    @cache
    def read(name: str) -> Wanted | None:
        template = kube.find(CLAIM_TEMPLATES.path(namespace, name))
        return read_wanted(steer(template["spec"].get("spec") or {}, namespace)) if template else None

    return read


def missing_claims(pod: Json, group: Json | None = None) -> Mapping[str, str]:
    """The template of each claim that the pod's status does not show yet, by the claim's key.

    One that its `group` lists too is the group's, not the pod's. `pod` may itself be a PodGroup.
    """
    shared = (group["spec"].get("resourceClaims") or ()) if group else ()
    made = {each["name"] for each in (pod.get("status") or {}).get("resourceClaimStatuses") or ()}
    return {
        pod_claim_key(pod["metadata"]["uid"], each["name"]): each["resourceClaimTemplateName"]
        for each in pod["spec"].get("resourceClaims") or ()
        if each.get("resourceClaimTemplateName") and each["name"] not in made and each not in shared
    }


class Waker:
    """`note_refusal` may be called from any thread, and the rest from one."""

    def __init__(self, kube: Kube, steer: Steer, clock: Callable[[], float] = time.monotonic) -> None:
        self._kube = kube
        self._steer = steer
        self._clock = clock
        # The least that a waiting pod is known to need.
        self._least: dict[str, float] = {}
        self._looked_at: dict[str, float] = {}
        self._woken_at: dict[str, float] = {}

    def note_refusal(self, namespace: str, needed: int) -> None:
        self._least[namespace] = min(needed, self._least.get(namespace, math.inf))

    def known(self) -> set[str]:
        return {*self._looked_at, *self._least.copy()}

    def release(self, namespace: str, draft: Draft, tariff: Tariff) -> None:
        """For a namespace whose budget has been removed."""
        self.offer(namespace, math.inf, draft, tariff)
        if namespace not in self._least:
            del self._looked_at[namespace]

    def offer(self, namespace: str, room: float, draft: Draft, tariff: Tariff) -> None:
        """Wakes the pods that `room` holds, oldest first. Raises ApiError."""
        now = self._clock()
        overdue = now - self._looked_at.get(namespace, -math.inf) >= LOOK_ANYWAY_SECONDS
        if room < self._least.get(namespace, math.inf) and not overdue:
            return
        self._least.pop(namespace, None)
        self._looked_at[namespace] = -math.inf  # Should this fail, the next turn tries again.
        self._woken_at = {uid: at for uid, at in self._woken_at.items() if now - at < _TURN_SECONDS}
        read = template_reader(self._kube, namespace, self._steer)
        for metadata, path, claims in self._waiting(namespace):
            wanted = (read(template) for key, template in claims.items() if not draft.holds(key))
            if not (needed := sum(tariff.charge(each) for each in wanted if each)):
                continue
            if needed > room or metadata["uid"] in self._woken_at:
                self.note_refusal(namespace, needed)
            else:
                self._touch(path)
                self._woken_at[metadata["uid"]] = now
                room -= needed
        self._looked_at[namespace] = now

    def _waiting(self, namespace: str) -> list[tuple[Json, str, Mapping[str, str]]]:
        """The pods that lack claims, and the PodGroups of such pods, each with the path of its status."""
        waiting, read_group = {}, group_reader(self._kube, namespace)

        def note(owner: Json, path: str, claims: Mapping[str, str]) -> None:
            if claims and not owner["metadata"].get("deletionTimestamp"):
                metadata = {key: owner["metadata"][key] for key in ("creationTimestamp", "name", "uid")}
                waiting[path] = metadata, path, claims

        for pod in self._kube.items(PODS.path(namespace), fieldSelector="status.phase=Pending"):
            if not missing_claims(pod):
                continue
            if group := read_group(name := group_name(pod)):
                note(group, group_path(group["apiVersion"], namespace, name, "status"), missing_claims(group))
            note(pod, PODS.path(namespace, pod["metadata"]["name"], "status"), missing_claims(pod, group))
        return sorted(waiting.values(), key=lambda each: (each[0]["creationTimestamp"], each[0]["name"]))

    def _touch(self, status_path: str) -> None:
        patch = {"metadata": {"annotations": {ANNOTATION: datetime.now(UTC).isoformat()}}}
        try:
            # Through the status, so that the controller needs no right to change a pod's spec.
            self._kube.patch(status_path, patch)
        except ApiError as error:
            if error.status != 404:
                raise
