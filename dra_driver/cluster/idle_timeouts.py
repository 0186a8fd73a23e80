"""How long a pod's GPU memory may lie idle before a waiting pod can have it."""

from dataclasses import dataclass

from dra_driver.durations import parse_duration
from dra_driver.kube import Json
from dra_driver.names import DRIVER

IDLE_TIMEOUT_ANNOTATION = f"{DRIVER}/idle-timeout"
"""On a Namespace or a pod: how long a pod may be idle, such as `2h`, before a waiting pod may evict it.
It needs a unit. A pod whose own cannot be read keeps its namespace's.
"""


@dataclass(frozen=True, slots=True)
class IdleTimeout:
    # None if it cannot be read, with the reason in `problem`.
    seconds: float | None
    problem: str | None = None


def read_idle_timeout(pod_or_namespace: Json) -> IdleTimeout | None:
    metadata = pod_or_namespace["metadata"]
    if (text := (metadata.get("annotations") or {}).get(IDLE_TIMEOUT_ANNOTATION)) is None:
        return None
    try:
        if seconds := parse_duration(text):
            return IdleTimeout(seconds)
        fault = "is zero, which could mean never or at once"
    except ValueError:
        fault = f"is {text[:64]!r}, which is not a duration with a unit"
    name, namespace = metadata["name"], metadata.get("namespace")
    subject, where = (f"pod {name}", f" -n {namespace}") if namespace else (f"namespace {name}", "")
    fix = f"kubectl annotate --overwrite{where} {subject} {IDLE_TIMEOUT_ANNOTATION}=2h"
    return IdleTimeout(None, f"the idle timeout of {subject} {fault}: remove it, or correct it as in `{fix}`")
