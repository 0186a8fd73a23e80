"""What a translated pod needs under Volcano, which goes by ordinary resources more than by claims."""

from controller.translation import keys
from controller.translation.workloads import Site
from dra_driver.kube import Json

_SCHEDULER = "volcano"
_TOKEN_CPU = "1m"


def is_scheduled_by_volcano(site: Site) -> bool:
    name = site.template["spec"].get("schedulerName")
    job = site.holders.get("", {})
    if not name and str(job.get("apiVersion")).startswith("batch.volcano.sh/"):
        name = job["spec"].get("schedulerName") or _SCHEDULER
    return bool(name == _SCHEDULER)


def keep_out_of_backfill(site: Site) -> None:
    """Volcano backfills a pod that requests nothing but claims, past its gang and its queue's quota."""
    if not is_scheduled_by_volcano(site):
        return
    spec = site.template["spec"]
    containers = [*spec["containers"], *(spec.get("initContainers") or ())]
    if not any(map(_names_cpu_or_memory, containers)):
        resources = containers[0]["resources"] = containers[0].get("resources") or {}
        resources["requests"] = (resources.get("requests") or {}) | {"cpu": _TOKEN_CPU}


def quota_warnings(site: Site, container: str, claim_spec: Json) -> list[str]:
    has_choices = any("firstAvailable" in request for request in claim_spec["devices"]["requests"])
    if not (has_choices and is_scheduled_by_volcano(site)):
        return []
    return [
        f"container {container} could get different amounts on different GPUs, so Volcano charges its queue "
        f"nothing: keep the pod to one kind of GPU with a nodeSelector, or ask for a size with {keys.SIZE}"
    ]


def _names_cpu_or_memory(container: Json) -> bool:
    resources = container.get("resources") or {}
    named = {name for field in ("requests", "limits") for name in resources.get(field) or ()}
    return not named.isdisjoint(("cpu", "memory"))
