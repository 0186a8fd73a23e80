"""Has the claims that were made before a tier was reserved made again, which steers them away from it.

Any replica may refuse such a claim's allocation, and notes that on the claim. The leader withdraws it.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache, partial

from controller.cluster.withdrawal import Withdrawer, can_be_made_again, owner_of
from dra_driver.claim_specs import options_of, requests_of
from dra_driver.kube import CLAIM_TEMPLATES, CLAIMS, PODS, ApiError, Json, Kube
from dra_driver.names import DRIVER
from dra_driver.shares import allocation_of
from dra_driver.watching import Watcher

log = logging.getLogger(__name__)

ANNOTATION = f"{DRIVER}/refused-for-tier"
"""Written by the controller on a claim that was refused a reserved GPU, so that the claim is made again."""
_MOST_AT_ONCE = 100


@dataclass(frozen=True, slots=True)
class _Claim:
    namespace: str
    pod: str
    pod_uid: str
    name: str
    uid: str
    version: int


class OutdatedClaims:
    def __init__(self, kube: Kube, leading: Callable[[], bool]) -> None:
        self.watcher = Watcher(kube, CLAIMS.path(), _noted)
        self._kube = kube
        self._leading = leading
        self._withdrawer = Withdrawer(kube)
        # Those that Kubernetes could not make again.
        self._spared: set[_Claim] = set()

    def note(self, claim: Json, our_classes: Container[str]) -> None:
        """From any thread. A claim of another class is not steered, so a new one would fare no better."""
        metadata = claim["metadata"]
        if not owner_of(claim, ["Pod"]) or ANNOTATION in metadata["annotations"]:
            return
        options = (option for request in requests_of(claim["spec"]) for option in options_of(request))
        if all(option.get("deviceClassName") not in our_classes for option in options):
            return
        patch = {"metadata": {"uid": metadata["uid"], "annotations": {ANNOTATION: "true"}}}
        try:
            self._kube.patch(CLAIMS.path(metadata["namespace"], metadata["name"]), patch)
        except ApiError as error:
            log.warning("cannot note that ResourceClaim %s is refused: %s", metadata["name"], error)

    def tick(self) -> None:
        """Raises ApiError."""
        if not self._leading():
            return
        noted, by_pod = set(self.watcher.snapshot().values()), defaultdict(list)
        self._spared &= noted
        for claim in noted - self._spared:
            by_pod[claim.namespace, claim.pod, claim.pod_uid].append(claim)
        template = cache(lambda namespace, name: self._kube.find(CLAIM_TEMPLATES.path(namespace, name)))
        for (namespace, name, uid), claims in sorted(by_pod.items())[:_MOST_AT_ONCE]:
            if not self._withdrawer.allowed():
                return
            pod = self._kube.find(PODS.path(namespace, name))
            if pod and pod["metadata"]["uid"] == uid and can_be_made_again(pod, partial(template, namespace)):
                self._withdrawer.withdraw(pod, claims)
            else:
                self._spared.update(claims)


def _noted(claim: Json) -> _Claim | None:
    metadata = claim["metadata"]
    if ANNOTATION not in (metadata.get("annotations") or {}) or "deletionTimestamp" in metadata:
        return None
    if allocation_of(claim) or not (pod := owner_of(claim, ["Pod"])):
        return None
    version = int(metadata["resourceVersion"])
    return _Claim(metadata["namespace"], pod["name"], pod["uid"], metadata["name"], metadata["uid"], version)
