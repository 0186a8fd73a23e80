"""Random pods that ask for GPUs in each way that there is, and the priorities and teams that they have."""

import random
from dataclasses import dataclass
from functools import cache

from benchmarks.fleet import fleet_pod, wait_until
from dra_driver.charges import GUARANTEE_ANNOTATION
from dra_driver.kube import APPLY_PATCH, CLAIM_TEMPLATES, NAMESPACES, PODS, Json, Kube, Resource, tolerating
from dra_driver.names import CLASS_OF_MODE, DRIVER, Mode

_PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses")
_SERVICE_ACCOUNTS = Resource("v1", "serviceaccounts")
# The tenants' priorities. They evict nobody, so that each eviction is for the pod that is being watched.
LOW = (0, 10, 20)
# Of the pods that may evict.
HIGH = (5, 15, 30)


@dataclass(frozen=True)
class Want:
    mode: Mode
    # Of each GPU, in Gi. A whole GPU has none.
    size: int
    gpus: int = 1
    is_annotated: bool = False

    @classmethod
    def random(cls, rng: random.Random, sizes: tuple[int, ...], *, most_gpus: int = 2) -> "Want":
        [mode] = rng.choices([Mode.TIME_SLICING, Mode.SM_SHARING, Mode.WHOLE], [6, 3, 1])
        gpus = rng.randint(2, most_gpus) if most_gpus > 1 and rng.random() < 0.2 else 1
        if mode is Mode.WHOLE:
            return cls(mode, 0, gpus)
        return cls(mode, rng.choice(sizes), gpus, rng.random() < 0.5)

    def pod(self, kube: Kube, namespace: str, name: str, priority: str, cpu: int, **spec: object) -> Json:
        """Its manifest. `priority` is a class's name. A template that it needs is created."""
        spec = {"priorityClassName": priority, "terminationGracePeriodSeconds": 30} | spec
        annotations = {}
        if self.is_annotated:
            annotations = {
                "nvidia.com/container.main.gpu-memory.request": f"{self.size}Gi",
                "nvidia.com/container.main.gpu-compute.mode": str(self.mode),
                "gpu-fraction-num-devices": str(self.gpus),
            }
        else:
            template = self._template(kube, namespace)
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": template}]
        return fleet_pod(name, annotations, labels={"app": name}, requests={"cpu": str(cpu)}, **spec)

    @cache  # noqa: B019
    def _template(self, kube: Kube, namespace: str) -> str:
        name = f"{self.mode}-{self.size}-{self.gpus}"
        capacity = {"capacity": {"requests": {"memory": f"{self.size}Gi"}}} if self.size else {}
        exactly = {"deviceClassName": CLASS_OF_MODE[self.mode]} | capacity
        devices = {
            "requests": [{"name": f"gpu-{at}", "exactly": exactly} for at in range(self.gpus)],
            "constraints": [{"distinctAttribute": f"{DRIVER}/uuid"}] if self.gpus > 1 else [],
        }
        template = {"metadata": {"name": name}, "spec": {"spec": {"devices": devices}}}
        manifest = template | {"apiVersion": CLAIM_TEMPLATES.api_version, "kind": "ResourceClaimTemplate"}
        kube.patch(CLAIM_TEMPLATES.path(namespace, name), manifest, APPLY_PATCH, fieldManager="bench")
        return name


@cache
def priority_class(kube: Kube, value: int, *, evicts: bool) -> str:
    """Its name, once the API server admits pods of it."""
    name, policy = (
        f"{'urgent' if evicts else 'patient'}-{value}",
        "PreemptLowerPriority" if evicts else "Never",
    )
    with tolerating(409):
        kube.create(
            _PRIORITY_CLASSES.path(), {"metadata": {"name": name}, "value": value, "preemptionPolicy": policy}
        )

    def is_known() -> bool:
        with tolerating(403):
            return bool(
                kube.create(PODS.path("default"), fleet_pod(name, {}, priorityClassName=name), dryRun="All")
            )
        return False

    wait_until(is_known, f"the priority class {name}")
    return name


def add_team(kube: Kube, name: str, guarantee: int | None) -> None:
    """`guarantee` is in Gi."""
    annotations = {} if guarantee is None else {GUARANTEE_ANNOTATION: f"{guarantee}Gi"}
    kube.create(NAMESPACES.path(), {"metadata": {"name": name, "annotations": annotations}})
    wait_until(lambda: kube.find(_SERVICE_ACCOUNTS.path(name, "default")), f"the service account of {name}")
