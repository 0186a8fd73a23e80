"""Finds the pods that a person means: one pod, or those of a workload."""

from collections import defaultdict
from dataclasses import dataclass

from dra_driver.cluster.node_selectors import LabelSelector
from dra_driver.kube import EVENTS, PODS, Json, Kube, Resource, tolerating
from gpufrac.cluster.fetch import FORBIDDEN, listed
from gpufrac.explain.containers import has_crashed, statuses_of
from gpufrac.explain.fetch import not_found

# Each with its short name, as kubectl has it.
_KINDS = {
    "pod": (PODS, "po"),
    "deployment": (Resource("apps/v1", "deployments"), "deploy"),
    "statefulset": (Resource("apps/v1", "statefulsets"), "sts"),
    "job": (Resource("batch/v1", "jobs"), "job"),
    "daemonset": (Resource("apps/v1", "daemonsets"), "ds"),
    "replicaset": (Resource("apps/v1", "replicasets"), "rs"),
}
_SPELLINGS = {
    spelling: kind
    for kind, (resource, short) in _KINDS.items()
    for spelling in (kind, resource.plural, short)
}
FORMS = "POD, NAMESPACE/POD, or KIND/NAME for a deployment, statefulset, job, daemonset or replicaset"


@dataclass(frozen=True)
class Target:
    kind: str
    namespace: str
    name: str
    # Each group's pods are in the same state, and those in trouble come first.
    groups: list[list[str]]
    # Why its controller cannot create a pod.
    failure: str | None = None


def readings(words: tuple[str, ...], namespace: str) -> list[tuple[str, str, str]]:
    """The kinds, namespaces and names that `words` may stand for, the likeliest first. Empty for nonsense."""
    parts = [part.strip() for part in "/".join(words).lower().split("/")]
    if not all(parts) or len(parts) > 2:
        return []
    if len(parts) == 1:
        return [(kind, namespace, parts[0]) for kind in _KINDS]
    first, name = parts
    kind = _SPELLINGS.get(first.partition(".")[0])  # As in deployment.apps/NAME.
    # A namespace may be called "jobs".
    return [
        *([(kind, namespace, name)] if kind else []),
        *([("pod", first, name)] if len(words) == 1 else []),
    ]


def find_target(kube: Kube, candidates: list[tuple[str, str, str]]) -> Target:
    for at, (kind, namespace, name) in enumerate(candidates):
        found = None
        with tolerating(*([FORBIDDEN] if at else [])):
            found = kube.find(_KINDS[kind][0].path(namespace, name))
        if found:
            return Target(kind, namespace, name, [[name]]) if kind == "pod" else _workload(kube, kind, found)
    raise not_found(kube, *candidates[0])


def _workload(kube: Kube, kind: str, workload: Json) -> Target:
    metadata, selector = workload["metadata"], workload["spec"]["selector"]
    labels = ",".join(f"{key}={value}" for key, value in selector.get("matchLabels", {}).items())
    wanted, groups = LabelSelector.model_validate(selector), defaultdict(list)
    for pod in kube.items(PODS.path(metadata["namespace"]), labelSelector=labels):
        if wanted.matches(pod["metadata"].get("labels", {})) and _is_owned(pod, kind, metadata):
            groups[_state(pod)].append(pod["metadata"]["name"])
    ordered = [groups[state] for state in sorted(groups)]
    return Target(
        kind, metadata["namespace"], metadata["name"], ordered, _failure(kube, workload, bool(groups))
    )


def _is_owned(pod: Json, kind: str, workload: Json) -> bool:
    owners = pod["metadata"].get("ownerReferences", ())
    if kind == "deployment":
        return any(each["name"].rpartition("-")[0] == workload["name"] for each in owners)
    return any(each["uid"] == workload["uid"] for each in owners)


def _state(pod: Json) -> tuple[bool, bool, str, bool, str]:
    phase, has_node = pod["status"].get("phase", "Pending"), "nodeName" in pod["spec"]
    crashed = any(map(has_crashed, statuses_of(pod)))
    labels = pod["metadata"].get("labels", {})
    revision = labels.get("pod-template-hash") or labels.get("controller-revision-hash", "")
    return phase in ("Running", "Succeeded") and not crashed, has_node, phase, crashed, revision


def _failure(kube: Kube, workload: Json, has_pods: bool) -> str | None:
    for condition in workload.get("status", {}).get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return str(condition.get("message"))
    if has_pods:  # Other kinds tell of it only in events, which outlive their causes.
        return None
    about = f"involvedObject.uid={workload['metadata']['uid']},reason=FailedCreate"
    events = listed(kube, EVENTS.path(workload["metadata"]["namespace"]), dict, fieldSelector=about) or []
    last = max(events, key=lambda each: each.get("lastTimestamp") or "", default={})
    return last.get("message")
