"""Asks the API server about its feature gates. With one off, it drops its fields and reports success.

This takes the right to create a ResourceClaimTemplate. A node's plugin lacks that, and asks with a slice.
"""

from dra_driver.kube import CLAIM_TEMPLATES, ApiError, Json, Kube
from dra_driver.names import DRIVER, MEMORY

# Its class is none of ours, so none of our webhooks is asked.
NO_CLASS = {"deviceClassName": f"probe.{DRIVER}"}


def dry_run_request(kube: Kube, namespace: str, request: Json) -> Json:
    """A claim's request as it would be stored. Raises ApiError."""
    template = {
        "apiVersion": CLAIM_TEMPLATES.api_version,
        "kind": "ResourceClaimTemplate",
        "metadata": {"generateName": "gpufrac-probe-"},
        "spec": {"spec": {"devices": {"requests": [{"name": "gpu", **request}]}}},
    }
    stored = kube.create(CLAIM_TEMPLATES.path(namespace), template, dryRun="All")
    kept: Json = stored["spec"]["spec"]["devices"]["requests"][0]
    return kept


def probe_gates(kube: Kube, namespace: str) -> tuple[bool, bool]:
    """Whether DRAConsumableCapacity is on, and whether DRADeviceTaints is. Raises ApiError."""
    gated = {"capacity": {"requests": {MEMORY: "1Mi"}}, "tolerations": [{"operator": "Exists"}]}
    kept = dry_run_request(kube, namespace, {"exactly": NO_CLASS | gated})["exactly"]
    return "capacity" in kept, "tolerations" in kept


def keeps_subrequests(kube: Kube, namespace: str) -> bool:
    """Whether DRAPrioritizedList is on. Raises ApiError."""
    try:
        kept = dry_run_request(kube, namespace, {"firstAvailable": [{"name": "one", **NO_CLASS}]})
    except ApiError as error:
        if error.status != 422:  # What is left of the request once the field is dropped is invalid.
            raise
        return False
    return "firstAvailable" in kept
