"""Takes back the claims that were made for a pod which still waits, so that Kubernetes makes them anew.

The scheduler retries a refused allocation every 10 s for ever, but does not look at a pod that lacks a claim.
Deleting the claim is not enough, because of two habits of kube-controller-manager's claim controller:

- It remembers the last 100 claims that it made, for an hour, and would give the pod the deleted one again. It
  forgets a claim when it finds it by its pod, which it does when the pod's status has ceased to name it.
- Up to 1.36 it applies only the names of the claims that it has just made, which removes the pod's others
  from the status, and so on for ever. A name that has a second field manager stays.

Whichever step is the last, the pod is left as Kubernetes can carry on with.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from dra_driver.kube import APPLY_PATCH, CLAIMS, PODS, ApiError, Json, Kube, tolerating

log = logging.getLogger(__name__)

POD_CLAIM = "resource.kubernetes.io/pod-claim-name"
# The status is not written at all while another of the pod's claims is refused.
_PATIENCE_SECONDS = 30.0
_FORGET_SECONDS = 600.0


class Unallocated(Protocol):
    """A claim that had no allocation at this version."""

    @property
    def name(self) -> str: ...
    @property
    def uid(self) -> str: ...
    @property
    def version(self) -> int: ...


def owner_of(claim: Json, kinds: Sequence[str] = ("Pod", "PodGroup")) -> Json | None:
    """The reference to the pod or PodGroup for which `claim` was made from a template."""
    metadata = claim["metadata"]
    if POD_CLAIM not in (metadata.get("annotations") or {}):
        return None
    return next((each for each in metadata.get("ownerReferences") or () if each["kind"] in kinds), None)


def can_be_made_again(pod: Json, template_exists: Callable[[str], object]) -> bool:
    """Whether the claims from the pod's templates may be withdrawn. A gang's are left alone."""
    spec = pod["spec"]
    templates = (each.get("resourceClaimTemplateName") for each in spec.get("resourceClaims") or ())
    return not (spec.get("nodeName") or spec.get("schedulingGroup")) and all(
        map(template_exists, filter(None, templates))
    )


class Withdrawer:
    """For one thread."""

    def __init__(self, kube: Kube, clock: Callable[[], float] = time.monotonic) -> None:
        self._kube = kube
        self._clock = clock
        self._unnamed_at: dict[str, float] = {}
        self._forbidden_at = -math.inf

    def allowed(self) -> bool:
        return self._clock() - self._forbidden_at >= _FORGET_SECONDS

    def withdraw(self, pod: Json, claims: Sequence[Unallocated]) -> None:
        """Takes one step. Call it with the pod as it then is, until the claims are gone. Raises ApiError."""
        metadata, now = pod["metadata"], self._clock()
        path = PODS.path(metadata["namespace"], metadata["name"], "status")
        named = (pod.get("status") or {}).get("resourceClaimStatuses") or []
        self._unnamed_at = {uid: at for uid, at in self._unnamed_at.items() if now - at < _FORGET_SECONDS}
        with tolerating(404, 409):  # The pod or a claim has changed, and the next step starts from there.
            if any(claim.uid not in self._unnamed_at for claim in claims):
                precondition = {"resourceVersion": metadata["resourceVersion"]}
                self._kube.patch(path, {"metadata": precondition, "status": {"resourceClaimStatuses": None}})
                self._unnamed_at |= {claim.uid: now for claim in claims}
            elif named or now - self._unnamed_at[claims[0].uid] >= _PATIENCE_SECONDS:
                if len(named) > 1:
                    same = {key: metadata[key] for key in ("name", "resourceVersion")}
                    body = {"apiVersion": "v1", "kind": "Pod", "metadata": same}
                    body |= {"status": {"resourceClaimStatuses": named}}
                    self._kube.patch(path, body, APPLY_PATCH, fieldManager="gpufrac")
                for claim in claims:
                    self._delete(metadata["namespace"], claim)

    def _delete(self, namespace: str, claim: Unallocated) -> None:
        # The version, so that a claim which has been allocated since is never deleted.
        preconditions = {"uid": claim.uid, "resourceVersion": str(claim.version)}
        try:
            self._kube.delete(CLAIMS.path(namespace, claim.name), {"preconditions": preconditions})
        except ApiError as error:
            if error.status != 403:
                raise
            self._forbidden_at = self._clock()
            log.warning(
                "the scheduler will keep retrying pods that a budget or a reserved tier refuses, because the "
                "controller may not delete their claims: apply this version's RBAC (%s)",
                error,
            )
        else:
            del self._unnamed_at[claim.uid]
            log.info("withdrew ResourceClaim %s/%s, whose pod waits", namespace, claim.name)
