"""Objects to translate, and a reading of the result that shares no code with the translator."""

import copy
import re

from controller.translation.claims.fleet import Fleet, GpuNode
from controller.translation.translator import Settings, translate
from dra_driver.devices import GpuKind
from dra_driver.fraction_config import FractionConfig, parse_config
from dra_driver.sizes import MIB, parse_quantity

RECORD = "fractions.dra.internal/translation"
QUEUE = {"kueue.x-k8s.io/queue-name": "team"}


def long(container, field):
    return f"nvidia.com/container.{container}.gpu-{field}"


def node(name, *sizes, labels=None, **kind):
    gpus = {GpuKind(size * MIB, **kind): sizes.count(size) for size in sizes}
    return GpuNode(name, {"pool": name, **(labels or {})}, gpus)


H100, L40S = node("h100", *[80000] * 8), node("l40s", 44000, 44000)
UNIFORM, MIXED = Fleet([H100]), Fleet([H100, L40S])


def pod_template(annotations, containers=("app",), init=(), **spec):
    """An init container whose name starts with "sidecar" is one."""
    spec = {"containers": [{"name": name, "image": "x"} for name in containers], **spec}
    if init:
        spec["initContainers"] = [
            {"name": name, "image": "x"} | ({"restartPolicy": "Always"} if name.startswith("sidecar") else {})
            for name in init
        ]
    return {"metadata": {"annotations": dict(annotations)}, "spec": spec}


def pod(*args, **spec):
    return pod_from(pod_template(*args, **spec), owned=False)


def pod_from(template, owned=True):
    made = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
    made["metadata"]["generateName"] = "web-"
    if owned:
        made["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "train", "controller": True}]
    return made


def workload(kind, template, api_version="apps/v1", labels=None, **metadata):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": "train", "labels": labels or {}, **metadata},
        "spec": {"template": template},
    }


def job(template, **metadata):
    return workload("Job", template, "batch/v1", **metadata)


def of_kind(kind, path, template, version="v1"):
    """An object of one of `workloads.KINDS`, with `template` at one of its paths."""
    built = template
    for step in reversed(path.split(".")):
        built = (
            [{"name": "workers", **built}] if step == "[]" else {"Worker" if step == "{}" else step: built}
        )
    api_version = f"{kind.group}/{version}".lstrip("/")
    return {"apiVersion": api_version, "kind": kind.kind, "metadata": {"name": "train"}, **built}


def admit(manifest, fleet=UNIFORM, old=None):
    return translate(manifest, fleet, Settings(), old)


def grants(template, claim_specs, gpu_mib=80000):
    """What each container would get on GPUs of one size; None for one that would not take such a GPU."""
    spec = template["spec"]
    templates = {each["name"]: each["resourceClaimTemplateName"] for each in spec.get("resourceClaims", [])}
    found = {}
    for container in [*spec.get("initContainers", []), *spec["containers"]]:
        if claims := container.get("resources", {}).get("claims"):
            (claim,) = claims
            found[container["name"]] = _grant(claim_specs[templates[claim["name"]]]["devices"], gpu_mib * MIB)
    return found


def specs(translation):
    return {template.name: template.claim_spec for template in translation.templates}


def granted(translation, gpu_mib=80000):
    manifest = translation.manifest
    return grants(manifest["spec"].get("template", manifest), specs(translation), gpu_mib)


def _grant(devices, size):
    first, *others = ({**request, "name": ""} for request in devices["requests"])
    assert all(other == first for other in others)
    assert bool(others) == (
        devices.get("constraints") == [{"distinctAttribute": "fractions.dra.internal/uuid"}]
    )
    matching = [each for each in first.get("firstAvailable") or [first["exactly"]] if _selects(each, size)]
    if not matching:
        return None
    (chosen,) = matching
    assert chosen["count"] == 1
    request = parse_quantity(chosen["capacity"]["requests"]["memory"])
    config = (
        parse_config(devices["config"][0]["opaque"]["parameters"])
        if "config" in devices
        else FractionConfig()
    )
    return {
        "requestMiB": request // MIB,
        "limitMiB": (config.limit_on(size) or request) // MIB,
        "mode": chosen["deviceClassName"].removeprefix("fraction-"),
        "devices": len(devices["requests"]),
    } | ({"percent": config.compute_percent} if config.compute_percent else {})


def _selects(request, size):
    for selector in request.get("selectors", []):
        bounds = re.fullmatch(r'.*"(\w+)"\)\) >= 0 && .*"(\w+)"\)\) <= 0', selector["cel"]["expression"])
        if not parse_quantity(bounds[1]) <= size <= parse_quantity(bounds[2]):
            return False
    return True
