"""Reads a cluster's workloads, quotas and configurations, as far as the user may. It only lists."""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from controller.advice.quotas import QUOTA_KINDS
from controller.translation.files.manifests import Document
from controller.translation.live.gpu_nodes import read_fleet
from controller.translation.live.template_store import GENERATED_LABEL
from controller.translation.operators import OPERATOR_KINDS
from controller.translation.requests import hami
from controller.translation.workloads import KINDS, Kind, is_pod
from dra_driver.documents import compose_documents
from dra_driver.errors import GpufracError
from dra_driver.kube import ApiError, Json, Kube, Resource, tolerating
from dra_driver.policy.embedded import may_hold_a_config
from dra_driver.policy.values import Value
from gpufrac.migrate.configs import HAMI_FILE
from gpufrac.migrate.survey import Survey

_PODS, _NODES, _NAMESPACES = (Kind("", name, f"{name.lower()}s", ()) for name in ("Pod", "Node", "Namespace"))
_SETTINGS = (
    Kind("", "ConfigMap", "configmaps", ()),
    Kind("nvidia.com", "ClusterPolicy", "clusterpolicies", ()),
)
_OBJECTS = (
    _PODS,
    *KINDS,
    *OPERATOR_KINDS,
    *QUOTA_KINDS,
    _NAMESPACES,
    Kind("resource.k8s.io", "ResourceClaimTemplate", "resourceclaimtemplates", ()),
    Kind("resource.k8s.io", "ResourceClaim", "resourceclaims", ()),
)
# Not read, but each is owned by what is.
_STAND_INS = {("serving.knative.dev", "Revision")}
_FORBIDDEN, _UNAVAILABLE = 403, 503
_AT_ONCE = 4


def survey_cluster(kube: Kube, namespace: str | None) -> Survey:
    """With `namespace`, only its objects, and the configurations of any. Raises GpufracError."""
    survey = Survey()
    served = dict(_served(kube, (*_OBJECTS, *_SETTINGS, _NODES), survey))

    def list_kind(kind: Kind) -> list[Json] | None:
        resource, is_namespaced = served[kind]
        scoped = namespace if kind in _OBJECTS else None
        if scoped and not is_namespaced and kind is not _NAMESPACES:
            return []
        query = {"fieldSelector": f"metadata.name={scoped}"} if scoped and not is_namespaced else {}
        header = {"apiVersion": resource.api_version, "kind": kind.kind}
        with tolerating(_FORBIDDEN):
            items = kube.items(resource.path(scoped if is_namespaced else None), **query)
            return [_trimmed(each | header) for each in items if _matters(each | header)]
        return None

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        listed = dict(zip(served, pool.map(list_kind, served), strict=True))
    if listed[_PODS] is None:
        raise GpufracError("you may not list pods there, so nothing can be checked: name a namespace with -n")
    if namespace and listed[_NAMESPACES] == []:
        raise GpufracError(f"there is no namespace {namespace!r}: check the name")
    if hidden := [
        f"{kind.plural}.{kind.group}".rstrip(".") for kind, found in listed.items() if found is None
    ]:
        survey.unseen.append(f"{', '.join(hidden)} (forbidden)")

    seen = {(kind.group, kind.kind) for kind in _OBJECTS if listed.get(kind) is not None}
    objects = (each for kind in _OBJECTS for each in listed.get(kind) or ())
    survey.documents = [Document("", 0, each) for each in _outermost(objects, seen)]
    survey.nodes = listed[_NODES] or []
    # Before Kubernetes 1.34 there are no slices, and without them the nodes' labels still tell.
    with tolerating(_FORBIDDEN, 404):
        survey.published = read_fleet(kube)
    for each in (each for kind in _SETTINGS for each in listed.get(kind) or ()):
        name = "/".join(filter(None, [each["metadata"].get("namespace"), each["metadata"]["name"]]))
        survey.settings.append(Value(compose_documents(json.dumps(each), name=name)[0], name, name, 1))
    return survey


def _served(
    kube: Kube, kinds: Iterable[Kind], survey: Survey
) -> Iterator[tuple[Kind, tuple[Resource, bool]]]:
    """Each kind that the cluster has, in the first version that serves it, and whether it is namespaced."""
    versions = {
        group["name"]: [each["groupVersion"] for each in group["versions"]]
        for group in kube.get("/apis")["groups"]
    } | {"": ["v1"]}
    wanted = {(kind.group, kind.plural): kind for kind in kinds}
    for group in dict.fromkeys(group for group, _ in wanted):
        for version in versions.get(group, ()):
            try:
                resources = kube.get(f"/apis/{version}" if group else "/api/v1")["resources"]
            except ApiError as error:
                if error.status != _UNAVAILABLE:
                    raise
                survey.unseen.append(f"{version} (unavailable)")
                continue
            for each in resources:
                if kind := wanted.pop((group, each["name"]), None):
                    yield kind, (Resource(version, kind.plural), each["namespaced"])


def _matters(found: Json) -> bool:
    """What has ended will not run again, and the controller's templates are judged by their pods."""
    if GENERATED_LABEL in (found["metadata"].get("labels") or {}):
        return False
    if found["kind"] == "ConfigMap":
        data = found.get("data") or {}
        return HAMI_FILE in data or any(map(may_hold_a_config, data.values()))
    status = found.get("status") or {}
    ended = (
        each
        for each in status.get("conditions") or ()
        if each.get("type") in ("Complete", "Failed", "Succeeded")
    )
    is_over = status.get("phase") in ("Succeeded", "Failed", "Error") or any(
        each.get("status") == "True" for each in ended
    )
    return not (is_over or found["metadata"].get("deletionTimestamp"))


def _trimmed(found: Json) -> Json:
    found["metadata"].pop("managedFields", None)
    (found["metadata"].get("annotations") or {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
    status = found.pop("status", None) or {}
    if is_pod(found):
        # The scheduler has written the first, and HAMi's webhook the second, which no new pod will get.
        found["spec"].pop("nodeName", None)
        if found["spec"].get("schedulerName") == hami.SCHEDULER:
            del found["spec"]["schedulerName"]
    return found | {"status": {"allocatable": status["allocatable"]}} if "allocatable" in status else found


def _outermost(objects: Iterable[Json], seen: set[tuple[str, str]]) -> Iterator[Json]:
    """An object stands for what it owns. Where the owner is of a kind that was not read, one pod does."""
    owners = set()
    for each in objects:
        owner = next(
            (ref for ref in each["metadata"].get("ownerReferences") or () if ref.get("controller")), None
        )
        if owner and (owner["apiVersion"].rpartition("/")[0], owner["kind"]) in seen | _STAND_INS:
            continue
        if owner and is_pod(each):
            asks = json.dumps(
                [owner["uid"], [container.get("resources") for container in each["spec"]["containers"]]]
            )
            if asks in owners:
                continue
            owners.add(asks)
        yield each
