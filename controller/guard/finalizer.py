"""Gives Kubernetes' finalizer to claims that were allocated without it, as KAI's binder allocates them.

Kubernetes releases a claim after its last pod only if it has that finalizer. Without it, a claim that
outlives its pod would keep its memory, and its GPU's mode, until someone deleted it.
"""

from collections.abc import Iterable

from controller.guard.rules import ClaimState, lacks_finalizer
from dra_driver.kube import CLAIMS, ApiError, Kube
from dra_driver.names import FINALIZER


def protect(kube: Kube, watched: Iterable[ClaimState]) -> None:
    """Raises ApiError, after trying every claim."""
    failure = None
    for state in watched:
        if not state.lacks_finalizer:
            continue
        path = CLAIMS.path(state.namespace, state.name)
        try:
            claim = kube.find(path)
            if claim and claim["metadata"]["uid"] == state.uid and lacks_finalizer(claim):
                metadata = claim["metadata"]
                finalizers = [*metadata.get("finalizers", ()), FINALIZER]
                # On this version only: nothing would take it off a claim that has just been released.
                version = metadata["resourceVersion"]
                kube.patch(path, {"metadata": {"resourceVersion": version, "finalizers": finalizers}})
        except ApiError as error:
            if error.status not in (404, 409):
                failure = error
    if failure:
        raise failure
