"""Slices, nodes and claims as the API server stores them, for tests of `status`, `top` and `explain`."""

import itertools

import yaml
from rich.segment import Segment

from dra_driver import assets
from dra_driver.cluster.needs import PodClaim
from dra_driver.cluster.snapshot import Snapshot, assemble, read_gpu, read_node, read_shares
from dra_driver.names import CLASS_OF_MODE, CONFIG_API_VERSION, CONFIG_KIND, DRIVER, OFFER_ATTRIBUTE, Mode
from gpufrac.explain.story import PodFacts, explain

CLASSES = {
    name: yaml.safe_load((assets.folder("deviceclasses") / f"{name}.yaml").read_text())
    for name in CLASS_OF_MODE.values()
}
_serial = itertools.count()


def gpu_slice(node, index, memory="80000Mi", *, shares=48, slots=0, offers=tuple(Mode), fault=None, **given):
    """`memory` is each slot's, if it has slots. `given` replaces attributes."""
    attributes = {
        "uuid": f"GPU-{node}-{index}",
        "index": index,
        "computeMode": "idle",
        "memoryEnforcement": "cgroup",
        "burst": "all",
        "productName": "NVIDIA H100 80GB HBM3",
        "tier": "default",
        **{name: mode in offers for mode, name in OFFER_ATTRIBUTE.items()},
        **({"slots": slots, "fallback": False} if slots else {}),
        **given,
    }
    kinds = {bool: "bool", int: "int", str: "string"}
    device = {
        "attributes": {name: {kinds[type(value)]: value} for name, value in attributes.items()},
        "capacity": {"memory": {"value": memory}},
    }
    if not slots:
        device["allowMultipleAllocations"] = True
        one = {"default": "1", "validValues": ["1"]}
        device["capacity"]["shares"] = {"value": str(shares), "requestPolicy": one}
    if fault:
        device["taints"] = [{"key": f"{DRIVER}/unhealthy", "value": fault, "effect": "NoSchedule"}]
    names = [f"gpu-{index}-slot-{number}" for number in range(slots)] or [f"gpu-{index}"]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-gpu-{index}"},
        "spec": {
            "driver": DRIVER,
            "nodeName": node,
            "pool": {"name": f"{node}/gpu-{index}", "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": name, **device} for name in names],
        },
    }


def node(name, **spec):
    room = {"cpu": "8", "memory": "8Gi", "pods": "100"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "spec": spec,
        "status": {
            "conditions": [{"type": "Ready", "status": "True"}],
            "capacity": room,
            "allocatable": room,
        },
    }


def held(node, index, memory, mode="time-slicing", *, pod=None, namespace="team", **report):
    """An allocated claim; of a slot, if `memory` is None. `report` is what the node says of it."""
    name = pod or f"pod-{next(_serial)}"
    device = {"driver": DRIVER, "pool": f"{node}/gpu-{index}", "device": f"gpu-{index}"}
    result = {**device, "request": "gpu-0", **({"consumedCapacity": {"memory": memory}} if memory else {})}
    parameters = {"apiVersion": CONFIG_API_VERSION, "kind": CONFIG_KIND, "computeMode": mode}
    config = {"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": parameters}}
    return {
        "metadata": {"namespace": namespace, "name": f"{name}-claim", "uid": name},
        "status": {
            "allocation": {"devices": {"results": [result], "config": [config]}},
            "reservedFor": [{"resource": "pods", "name": name}],
            "devices": [{**device, "data": report}],
        },
    }


def snapshot(slices, claims=(), nodes=None, **sight):
    nodes = nodes or [node(name) for name in {each["spec"]["nodeName"] for each in slices}]
    shares = [share for claim in claims for share in read_shares(claim)]
    return Snapshot(assemble(map(read_node, nodes), map(read_gpu, slices), shares), **sight)


def explained(cluster, *templates, claim=None, events=(), status=None, classes=CLASSES, **spec):
    """For a pod with a claim from each template. `claim` is what the first one's was given."""
    names = [each["metadata"]["name"] for each in templates]
    container = {"name": "main", "resources": {"claims": [{"name": name} for name in names]}}
    pod = {
        "metadata": {"namespace": "team", "name": "mine", "annotations": spec.pop("annotations", {})},
        "spec": {"containers": [container], **spec},
        "status": {"phase": "Pending", **(status or {})},
    }
    entries = [
        PodClaim(name, name, name, None if at else claim, each["spec"]["spec"]["devices"])
        for at, (name, each) in enumerate(zip(names, templates, strict=True))
    ]
    told = [{"reason": reason, "message": message} for reason, message in events]
    return explain(PodFacts(pod, entries, classes, told, cluster))


def reasons(explanation):
    return [finding.reason for finding in explanation.findings]


def text(lines):
    return "\n".join("".join(each.text for each in Segment.simplify(line)) for line in lines)
