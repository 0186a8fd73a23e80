"""A PodDisruptionBudget, and what the Eviction API makes of it."""

from dataclasses import dataclass

from dra_driver.cluster.node_selectors import LabelSelector
from dra_driver.cluster.pods import Pod
from dra_driver.kube import Json, Resource

DISRUPTION_BUDGETS = Resource("policy/v1", "poddisruptionbudgets")


@dataclass(frozen=True, slots=True)
class DisruptionBudget:
    namespace: str
    name: str
    # None selects no pod.
    selector: LabelSelector | None
    # How many pods may be evicted now.
    allowed: int
    # Whether a pod that is not ready may be evicted without counting.
    spares_unready: bool = False

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"

    def covers(self, pod: Pod) -> bool:
        """The Eviction API ignores budgets for a pod that has not started."""
        return not pod.is_pending and self.selector is not None and self.selector.matches(pod.labels)

    def counts(self, pod: Pod) -> bool:
        return pod.is_ready or not self.spares_unready


def read_disruption_budget(budget: Json) -> DisruptionBudget:
    metadata, spec, status = budget["metadata"], budget["spec"], budget.get("status") or {}
    is_current = status.get("observedGeneration", 0) >= metadata.get("generation", 0)
    is_healthy = status.get("currentHealthy", 0) >= status.get("desiredHealthy", 0) > 0
    return DisruptionBudget(
        namespace=metadata["namespace"],
        name=metadata["name"],
        selector=LabelSelector.model_validate(spec["selector"]) if "selector" in spec else None,
        allowed=status.get("disruptionsAllowed", 0) if is_current else 0,
        spares_unready=is_healthy or spec.get("unhealthyPodEvictionPolicy") == "AlwaysAllow",
    )
