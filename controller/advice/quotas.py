"""Quotas on GPU resource names, which stop counting a pod once it has a claim in the name's place."""

import re
from collections.abc import Iterator

from controller.advice.containers import within
from controller.translation.requests import hami
from controller.translation.requests.resources import ResourceNames
from controller.translation.workloads import Kind, group_of
from dra_driver.charges import BUDGET_ANNOTATION
from dra_driver.kube import Json

_BUDGET = f"give the namespace a budget, with the annotation {BUDGET_ANNOTATION}"
_KAI = Kind("scheduling.run.ai", "Queue", "queues", ())
_CONSEQUENCES = {
    Kind(
        "", "ResourceQuota", "resourcequotas", ()
    ): f"stops counting pods that gpufrac translates: {_BUDGET}",
    Kind("", "LimitRange", "limitranges", ()): f"does not bound pods that gpufrac translates: {_BUDGET}",
    Kind("scheduling.x-k8s.io", "ElasticQuota", "elasticquotas", ()): (
        f"stops counting pods that gpufrac translates: {_BUDGET}"
    ),
    _KAI: f"stops counting pods that gpufrac translates: set {BUDGET_ANNOTATION} on the queue's namespaces",
    Kind("scheduling.volcano.sh", "Queue", "queues", ()): (
        "stops counting pods that gpufrac translates: give the queue a quota on memory.deviceclass/CLASS"
    ),
    Kind("kueue.x-k8s.io", "ClusterQueue", "clusterqueues", ()): (
        "still counts Jobs, but not the pods of Deployments, nor bare pods, that gpufrac translates: "
        "map their classes in Kueue's deviceClassMappings, and cover those too"
    ),
}
QUOTA_KINDS = tuple(_CONSEQUENCES)
_BY_NAME = {(kind.group, kind.kind): kind for kind in QUOTA_KINDS}
_NVIDIAS = re.compile(r"nvidia\.com/v?gpu.*")


def quota_warnings(manifest: Json, names: ResourceNames) -> Iterator[str]:
    if not (kind := _BY_NAME.get((group_of(manifest), str(manifest.get("kind"))))):
        return
    ours = {*hami.NAMES, *names.served, *names.renamed}
    fields = [
        path
        for path, name in _names(manifest.get("spec"), "spec")
        if (plain := re.sub(r"^(requests|limits)\.", "", name)) in ours or _NVIDIAS.fullmatch(plain)
    ]
    if kind is _KAI:
        # KAI writes -1 for no bound.
        bounds = {key: within(manifest, "spec", "resources", "gpu", key) for key in ("quota", "limit")}
        fields = [
            f"spec.resources.gpu.{key}"
            for key, bound in bounds.items()
            if isinstance(bound, int | float) and (bound > 0 or (bound == 0 and key == "limit"))
        ]
    yield from (f"{field:.320} {_CONSEQUENCES[kind]}" for field in dict.fromkeys(fields))


def _names(value: object, path: str) -> Iterator[tuple[str, str]]:
    """Each key, and each resource that Kueue's kind of list covers, with a path to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{key} in {path}", key
            yield from _names(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                [(f"{item} in {path}", item)] if isinstance(item, str) else _names(item, f"{path}[{index}]")
            )
