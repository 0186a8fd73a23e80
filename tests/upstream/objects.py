"""Objects of many shapes that are none of gpufrac's business."""

from controller.translation.workloads import KINDS
from tests.controller.translation.samples import of_kind, pod_template

CONTAINER = {"name": "app", "image": "x"}
AMOUNTS = {"cpu": "100m", "memory": "1Gi", "hugepages-2Mi": 0, "example.com/widget": 1}
_BUSY = CONTAINER | {
    "command": ["sh", "-c"],
    "args": ["sleep 1", ""],
    "env": [{"name": "A"}, {"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
    "resources": {"limits": AMOUNTS, "requests": AMOUNTS},
    "livenessProbe": {"httpGet": {"port": "http"}},
    "readinessProbe": {"tcpSocket": {"port": 80}},
}
_OWNER = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": True}


def _template(metadata=None, **spec):
    return {"metadata": metadata or {}, "spec": {"containers": [CONTAINER], **spec}}


POD_TEMPLATES = {
    "bare": _template(),
    "no spec": {},
    "no containers": _template(containers=[]),
    "null containers": _template(containers=None),
    "no image": _template(containers=[{"name": "app"}]),
    "empty maps": _template(
        {"annotations": {}, "labels": {}, "ownerReferences": []},
        containers=[CONTAINER | {"resources": {"limits": {}}, "args": []}],
        initContainers=[],
        resourceClaims=[],
    ),
    "null maps": _template(
        {"annotations": None, "labels": None}, containers=[CONTAINER | {"resources": {"limits": None}}]
    ),
    "annotated": _template({"annotations": {"a": "", "mps": "true", "b/c": "ü\n"}, "labels": {"app": "web"}}),
    "owned": _template({"ownerReferences": [_OWNER], "creationTimestamp": "2026-01-01T00:00:00Z"}),
    "busy": _template(containers=[_BUSY], volumes=[{"name": "v", "emptyDir": {"sizeLimit": "1Gi"}}]),
    "init containers": _template(initContainers=[_BUSY, CONTAINER | {"restartPolicy": "Always"}]),
    "ephemeral containers": _template(ephemeralContainers=[CONTAINER | {"targetContainerName": "app"}]),
    "pod resources": _template(resources={"limits": {"cpu": "1"}}),
    "no GPUs": _template(containers=[CONTAINER | {"resources": {"limits": {"nvidia.com/gpu": 0}}}]),
    "another driver's claim": _template(resourceClaims=[{"name": "nic", "resourceClaimName": "nic"}]),
    "a model server with no GPU": _template(containers=[CONTAINER | {"image": "vllm/vllm-openai"}]),
    "large": _template(
        {"annotations": {f"example.com/annotation-{number}": "x" * 200 for number in range(300)}},
        containers=[_BUSY | {"name": f"app-{number}"} for number in range(50)],
    ),
}

# Only a custom resource with no schema can hold these where a pod template belongs.
MALFORMED_TEMPLATES = {
    "scalars": {"metadata": "text", "spec": 1},
    "lists": {"metadata": {"annotations": ["a"], "labels": 1}, "spec": {"containers": {"a": 1}}},
    "odd containers": {"spec": {"containers": [None, 1, {"resources": {"limits": []}, "args": "x"}]}},
}


def as_pod(template):
    return {"apiVersion": "v1", "kind": "Pod", **template}


def workloads(template, *, custom_only=False):
    """A workload for each place where a known kind keeps a pod template, by a name for that place."""
    return {
        f"{kind.kind}.{kind.group} {path}": of_kind(kind, path, template)
        for kind in KINDS
        for path in kind.paths
        if "." in kind.group or not custom_only
    }


def claim(devices, kind="ResourceClaim"):
    spec = {} if devices is None else {"devices": devices}
    made = {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": "claim"}}
    return made | {"spec": spec if kind == "ResourceClaim" else {"spec": spec}}


def exactly(device_class):
    return {"requests": [{"name": "one", "exactly": {"deviceClassName": device_class}}]}


def first_available(*classes):
    options = [{"name": f"option-{at}", "deviceClassName": name} for at, name in enumerate(classes)]
    return {"requests": [{"name": "one", "firstAvailable": options}]}


def opaque(driver):
    return {"config": [{"opaque": {"driver": driver, "parameters": {"any": [1, None]}}}]}


OTHER_DEVICES = {
    "no devices": None,
    "no requests": {},
    "null requests": {"requests": None, "config": None},
    "empty requests": {"requests": [], "config": []},
    "a request for nothing": {"requests": [{"name": "one"}]},
    "exactly": exactly("nic.example.com"),
    "firstAvailable": first_available("nic.example.com", "fpga.example.com"),
    "config": exactly("nic.example.com") | opaque("nic.example.com"),
    "config that is not opaque": {"config": [{}]},
}

OTHER_RESULT = {"request": "one", "driver": "nic.example.com", "pool": "node-a", "device": "nic-0"}
OTHER_STATUSES = {
    "unallocated": {},
    "an empty allocation": {"allocation": {}},
    "no results": {"allocation": {"devices": {"results": []}}},
    "another driver's": {"allocation": {"devices": {"results": [OTHER_RESULT]}}},
}

FRACTION = pod_template({"gpu-memory": "4096"})
