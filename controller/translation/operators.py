"""Objects whose operator makes the pods, and reads the GPU limit first or has no place for a claim.

Their requests are left for the controller, which translates each pod. To check them beforehand, each is
given the shape of a pod template. Ray's are rewritten, and gain the count that it would have read.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from controller.translation import keys
from controller.translation.requests.gpu_names import is_gpu_name
from controller.translation.requests.values import is_zero
from controller.translation.workloads import Kind, Site, group_of, is_pod, kind_of, metadata_map, sites_of
from dra_driver.kube import Json


def _kinds(group: str, *names: str) -> tuple[Kind, ...]:
    return tuple(Kind(group, name, f"{name.lower()}s", ()) for name in names)


_KNATIVE, _TRAINER = "serving.knative.dev", "trainer.kubeflow.org"
# Those that the controller is asked about, and that `migrate check` lists. In a file, any kind is read.
OPERATOR_KINDS = (
    *_kinds(_KNATIVE, "Service", "Configuration"),
    *_kinds("serving.kserve.io", "InferenceService", "LLMInferenceService"),
    *_kinds("serving.kserve.io", "ServingRuntime", "ClusterServingRuntime"),
    *_kinds("argoproj.io", "Workflow", "CronWorkflow", "WorkflowTemplate", "ClusterWorkflowTemplate"),
    *_kinds(_TRAINER, "TrainJob", "TrainingRuntime", "ClusterTrainingRuntime"),
    *_kinds("kubeflow.org", "Notebook"),
    *_kinds("sparkoperator.k8s.io", "SparkApplication"),
)

_WHY_LEFT = {
    _KNATIVE: "cannot become a claim there, which Knative would refuse",
    _TRAINER: "is read by Kubeflow Trainer, which counts its processes by the GPU limit",
}
_NO_TEMPLATE = "is in no pod template"
_CONTAINER_FIELDS = ("container", "script", "model", "trainer")
_TEXT_FIELDS = ("podSpecPatch", "manifest")
_PAIR_IN_TEXT = re.compile(r"""(?<![\w./-])([\w.-]{1,253}/[\w.-]{1,63})["']?: *["']?([^\s"',}]+)""")
_PARAMETER = re.compile(r"\{\{|\$[({]")


@dataclass(frozen=True)
class _Inherited:
    """The annotations that an operator gives the pods below some field, and where each was written."""

    annotations: Mapping[str, Any]
    places: Mapping[str, str]


def every_site(manifest: Json) -> list[Site]:
    """The pod templates, and a stand-in for each request outside them."""
    sites = sites_of(manifest)
    if is_pod(manifest) or (sites and kind_of(manifest) and manifest["kind"] != "AppWrapper"):
        return sites
    own = manifest | {"metadata": {}} if sites else manifest
    implied = _implied(own, "", _Inherited({}, {}), {id(site.template) for site in sites})
    if not (why := _WHY_LEFT.get(group_of(manifest))) and str(manifest.get("kind")).startswith("Cluster"):
        why = "is in an object that has no namespace to keep a claim's template in"
    return [*(_left(site, why) if why else site for site in sites), *implied]


def left_for_the_controller(site: Site, asked: str) -> str:
    """`asked` is one of its annotations or resource names."""
    return (
        f"{asked:.320} in {site.places.get(asked, site.path)} {site.left_because}, "
        "so it is left for the controller to translate in each pod"
    )


def has_parameters(site: Site) -> bool:
    """Whether its operator has yet to fill in an amount, as Argo does."""
    containers = site.template["spec"].get("containers") if site.left_because else None
    amounts = [each.get("resources") for each in containers or () if isinstance(each, dict)]
    return bool(
        amounts and _PARAMETER.search(json.dumps([amounts, keys.fraction_annotations(site.annotations)]))
    )


def tell_ray(manifest: Json, site: Site, removed: Mapping[str, str]) -> list[str]:
    """KubeRay and Ray's autoscaler count a group's GPUs by the limit of its first container that ends in gpu.

    `removed` is what that container has just lost. Returns warnings.
    """
    group = site.parent
    if group_of(manifest) != "ray.io" or group is None or "GroupSpec" not in site.path:
        return []
    # KubeRay refuses a group that has resources in both places.
    field, key = ("resources", "GPU") if group.get("resources") else ("rayStartParams", "num-gpus")
    settings = group.get(field) or {}
    if not isinstance(settings, dict) or any(
        str(each).lower().endswith(("gpu", "num-gpus")) for each in settings
    ):
        return []
    if count := next((text for name, text in removed.items() if name.endswith("gpu")), None):
        group[field] = settings | {key: count}
    elif "enableInTreeAutoscaling" in json.dumps(manifest) and _has_claim(site):
        return [
            f"{site.path}: Ray's autoscaler does not see a claim's GPUs: set {key} in the group's {field}"
        ]
    return []


def after_rewriting(manifest: Json, site: Site, *, had_names: bool) -> Iterator[str]:
    """Warnings about what else reads a template that now has claims."""
    if not (kind_of(manifest) or is_pod(manifest) or group_of(manifest) == "kubeflow.org"):
        yield (
            f"{site.path} now has claims, which an operator may refuse or drop: check that "
            "`kubectl apply --dry-run=server -o yaml` keeps them, or leave this object to the controller"
        )
    if had_names and site.queued:
        yield "Kueue no longer charges it for the resource name: map its claim's class in deviceClassMappings"


def unread_keys(value: object, path: str = "") -> Iterator[str]:
    """Fraction annotations that a custom resource keeps outside any pod template."""
    for site in _implied(value, path, _Inherited({}, {}), set()):
        yield from (left_for_the_controller(site, key) for key in keys.fraction_annotations(site.annotations))


def _has_claim(site: Site) -> bool:
    return bool((site.template["spec"]["containers"][0].get("resources") or {}).get("claims"))


def _left(site: Site, why: str) -> Site:
    spec = site.template.get("spec")
    named = site.template | {"spec": _with_names(spec, "user-container") if isinstance(spec, dict) else {}}
    return replace(site, template=named, left_because=why)


def _with_names(spec: Json, name: str) -> Json:
    """These operators name a container that has no name."""
    if not isinstance(containers := spec.get("containers"), list):
        return spec
    named = [
        each | {"name": each.get("name") or name} if isinstance(each, dict) else each for each in containers
    ]
    return spec | {"containers": named}


def _implied(value: Any, path: str, above: _Inherited, templates: set[int]) -> list[Site]:
    if isinstance(value, list):
        return [
            site
            for index, item in enumerate(value)
            if isinstance(item, dict)
            for site in _implied(item, f"{path}[{item.get('name') or index!s:.64}]", above, templates)
        ]
    if not isinstance(value, dict) or id(value) in templates:
        return []
    own = dict(_annotations_of(value, path))
    here = _Inherited(
        {**above.annotations, **{key: text for key, (text, _) in own.items()}},
        {**above.places, **{key: place for key, (_, place) in own.items()}},
    )
    if isinstance(value.get("containers"), list) and all(isinstance(c, dict) for c in value["containers"]):
        return [_stand_in(path, value, here)]
    found = [
        _stand_in(path, {"containers": [value | {"resources": amounts}]}, here, f"{path}.{field}")
        for field, item in value.items()
        if (amounts := _amounts(field, item))
    ]
    if not found and here.annotations and path.rpartition(".")[2] in _CONTAINER_FIELDS:
        return [_stand_in(path, {"containers": [value]}, here)]
    for field, item in value.items():
        if field not in ("metadata", "status"):
            found += _implied(item, f"{path}.{field}".lstrip("."), here, templates)
    return found or ([_stand_in(path, {"containers": [{}]}, here)] if own else [])


def _annotations_of(holder: Json, path: str) -> Iterator[tuple[str, tuple[Any, str]]]:
    """Only those that may be about GPUs."""
    maps = {
        "metadata.annotations": metadata_map(holder, "annotations"),
        "podMetadata.annotations": metadata_map({"metadata": holder.get("podMetadata")}, "annotations"),
        **{field: item for field, item in holder.items() if field.lower().endswith("annotations")},
    }
    for field, found in maps.items():
        for key, text in found.items() if isinstance(found, dict) else ():
            if is_gpu_name(key) or keys.meant_key(key) or keys.is_fraction_key(key):
                yield key, (str(text), f"{path}.{field}".lstrip("."))


def _amounts(field: str, value: Any) -> Json | None:
    """A container's resources, if this field asks for a GPU in any of the ways that operators have."""
    if field in _TEXT_FIELDS and isinstance(value, str):
        value = {"limits": {name: text for name, text in _PAIR_IN_TEXT.findall(value) if is_gpu_name(name)}}
    if not isinstance(value, dict):
        return None
    if field.endswith("_limits"):  # As in JupyterHub's profiles.
        value = {"limits": value}
    if "quantity" in value and is_gpu_name(value.get("name")):
        return {"limits": {value["name"]: value["quantity"]}}
    amounts = {key: value[key] for key in ("limits", "requests") if isinstance(value.get(key), dict)}
    asks = (
        is_gpu_name(name) and not is_zero(count) for each in amounts.values() for name, count in each.items()
    )
    return amounts if any(asks) else None


def _stand_in(path: str, spec: Json, inherited: _Inherited, resources_at: str = "") -> Site:
    """An operator adds containers of its own, so any that an annotation names is taken to be there."""
    annotations = dict(inherited.annotations)
    named = [match[2] for key in annotations if (match := keys.CONTAINER_KEY.match(key))]
    named += filter(None, [annotations.get(keys.CONTAINER, "").strip()])
    spec = _with_names(spec, named[0] if named else "main")
    containers = spec["containers"] or [{"name": "main"}]
    there = {str(each["name"]) for each in containers}
    spec |= {
        "containers": [*containers, *({"name": name} for name in dict.fromkeys(named) if name not in there)]
    }
    places = dict(inherited.places)
    if resources_at:
        places |= {
            name: resources_at.lstrip(".") for each in containers[0]["resources"].values() for name in each
        }
    template = {"metadata": {"annotations": annotations}, "spec": spec}
    return Site(path, template, {}, left_because=_NO_TEMPLATE, places=places)
