"""The kinds that hold pod templates, and where in an object its templates are."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from dra_driver.kube import Json

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


class Claims(Enum):
    """When a kind's own pod templates get claims. Kueue reads them there, before any pod exists."""

    NEVER = auto()
    WHEN_QUEUED = auto()
    ALWAYS = auto()


@dataclass(frozen=True)
class Kind:
    group: str
    kind: str
    plural: str
    # For the API server's match conditions: "[]" is each item of a list and "{}" each value of a map.
    paths: tuple[str, ...]
    claims: Claims = Claims.NEVER


_TEMPLATE = ("spec.template",)
_JOBSET = ("spec.replicatedJobs.[].template.spec.template",)
_LEADER_WORKER = tuple(f"spec.leaderWorkerTemplate.{role}Template" for role in ("leader", "worker"))


def _ray(cluster: str) -> tuple[str, ...]:
    return f"{cluster}.headGroupSpec.template", f"{cluster}.workerGroupSpecs.[].template"


def _kubeflow(kind: str, specs: str) -> Kind:
    return Kind("kubeflow.org", kind, f"{kind.lower()}s", (f"spec.{specs}.{{}}.template",), Claims.ALWAYS)


JOB = Kind("batch", "Job", "jobs", _TEMPLATE, Claims.ALWAYS)
_WRAPPABLE = (
    JOB,
    Kind("batch", "CronJob", "cronjobs", ("spec.jobTemplate.spec.template",)),
    Kind("", "ReplicationController", "replicationcontrollers", _TEMPLATE),
    Kind("apps", "DaemonSet", "daemonsets", _TEMPLATE),
    Kind("apps", "Deployment", "deployments", _TEMPLATE),
    Kind("apps", "ReplicaSet", "replicasets", _TEMPLATE),
    Kind("apps", "StatefulSet", "statefulsets", _TEMPLATE, Claims.WHEN_QUEUED),
    Kind("argoproj.io", "Rollout", "rollouts", _TEMPLATE),
    Kind("batch.volcano.sh", "Job", "jobs", ("spec.tasks.[].template",)),
    Kind("jobset.x-k8s.io", "JobSet", "jobsets", _JOBSET, Claims.ALWAYS),
    Kind(
        "leaderworkerset.x-k8s.io", "LeaderWorkerSet", "leaderworkersets", _LEADER_WORKER, Claims.WHEN_QUEUED
    ),
    Kind("ray.io", "RayCluster", "rayclusters", _ray("spec"), Claims.ALWAYS),
    Kind("ray.io", "RayJob", "rayjobs", _ray("spec.rayClusterSpec"), Claims.ALWAYS),
    Kind("ray.io", "RayService", "rayservices", _ray("spec.rayClusterConfig"), Claims.ALWAYS),
    _kubeflow("JAXJob", "jaxReplicaSpecs"),
    _kubeflow("MPIJob", "mpiReplicaSpecs"),
    _kubeflow("PaddleJob", "paddleReplicaSpecs"),
    _kubeflow("PyTorchJob", "pytorchReplicaSpecs"),
    _kubeflow("TFJob", "tfReplicaSpecs"),
    _kubeflow("XGBoostJob", "xgbReplicaSpecs"),
)
_COMPONENT = "spec.components.[].template"
_WRAPPED = (_COMPONENT, *dict.fromkeys(f"{_COMPONENT}.{path}" for kind in _WRAPPABLE for path in kind.paths))
KINDS = (*_WRAPPABLE, Kind("workload.codeflare.dev", "AppWrapper", "appwrappers", _WRAPPED, Claims.ALWAYS))
_BY_NAME = {(kind.group, kind.kind): kind for kind in KINDS}


def group_of(manifest: Mapping[str, Any]) -> str:
    return str(manifest.get("apiVersion")).rpartition("/")[0]


def kind_of(manifest: Mapping[str, Any]) -> Kind | None:
    return _BY_NAME.get((group_of(manifest), str(manifest.get("kind"))))


def is_pod(manifest: Mapping[str, Any]) -> bool:
    return manifest.get("kind") == "Pod" and manifest.get("apiVersion") == "v1"


def metadata_map(holder: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    """The labels or annotations of something that may be malformed."""
    metadata = holder.get("metadata")
    found = metadata.get(field) if isinstance(metadata, dict) else None
    return found if isinstance(found, dict) else {}


@dataclass(frozen=True)
class Site:
    """One pod template inside an object, or the pod itself."""

    # List items go by name where they have one, so a path outlasts a reordering. Empty for a pod.
    path: str
    template: Json
    # What encloses it and has metadata, the object first, by path.
    holders: Mapping[str, Json]
    # What has it as a field, such as one of Ray's groups.
    parent: Json | None = None
    # Why only its pods can be translated. Then `template` is a stand-in, and no part of the object.
    left_because: str = ""
    # In a stand-in, the path at which each annotation and resource name was written.
    places: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def annotations(self) -> Mapping[str, Any]:
        return metadata_map(self.template, "annotations")

    @property
    def queued(self) -> bool:
        everything = [*self.holders.values(), self.template]
        return any(metadata_map(holder, "labels").get(QUEUE_LABEL) for holder in everything)


def sites_of(manifest: Json) -> list[Site]:
    """Pod templates are known by their shape, so that any custom resource's are found."""
    if is_pod(manifest):
        return [Site("", manifest, {})]
    return [
        site
        for key, value in manifest.items()
        if key not in ("metadata", "status")
        for site in _search(value, key, {"": manifest})
    ]


def _search(value: Any, path: str, holders: Mapping[str, Json], parent: Json | None = None) -> Iterator[Site]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict):
                name = item.get("name") or item.get("groupName")
                yield from _search(item, f"{path}[{name if isinstance(name, str) else index}]", holders)
    elif isinstance(value, dict):
        if isinstance(value.get("spec"), dict) and "containers" in value["spec"]:
            yield Site(path, value, holders, parent)
            return
        within = {**holders, path: value} if "metadata" in value else holders
        inner = [
            site for key, item in value.items() for site in _search(item, f"{path}.{key}", within, value)
        ]
        yield from inner
        # One that has lost its containers to a typo should be refused, not passed over.
        if not inner and path.lower().endswith("template") and "metadata" in value:
            yield Site(path, value, holders)
